#include "collectives/capi/lockstep.h"

#include "collectives/capi/self_check.h"
#include "collectives/capi/status.h"
#include "collectives/communicator.h"
#include "collectives/outer/stored_run.h"
#include "collectives/tensor_codec.h"
#include "ops/codec_device.h"

struct lockstep_comm {  // NOLINT(readability-identifier-naming)
  std::unique_ptr<lockstep::CodecDevice> device;
  std::unique_ptr<lockstep::Communicator> communicator;
  bool has_failed = false;
};

namespace lockstep {
namespace {

// In the order of lockstep_codec.
constexpr std::array kApiCodecs{Codec::kFp32,    Codec::kFp16,   Codec::kBf16,
                                Codec::kFourBit, Codec::kTwoBit, Codec::kOneBit};

thread_local std::string last_api_error;

bool is_known(lockstep_codec codec) { return static_cast<size_t>(codec) < kApiCodecs.size(); }

Reduction reduction_of(const lockstep_tensor* tensor) {
  constexpr size_t kMostValues = size_t{1} << 40;
  if (tensor == nullptr || (tensor->values == nullptr && tensor->count > 0))
    refuse("a tensor or its values are null.");
  if (tensor->count > kMostValues) refuse("a tensor cannot have {} values.", tensor->count);
  const Floats values(tensor->values, tensor->count);
  // `direct` adds in the order of the ranks, wherever a value lies in its tensor or its call.
  return {{Algorithm::kDirect, codec_of(tensor->codec)}, values, values, Key(tensor->key)};
}

std::unique_ptr<Stream> enter(lockstep_comm* comm, void* stream) {
  if (comm == nullptr) refuse("the communicator is null.");
  if (comm->has_failed) fail("an earlier call of this communicator has failed.");
  return comm->device->enter(stream);
}

void check_wire(const void* wire) {
  if (wire == nullptr || reinterpret_cast<std::uintptr_t>(wire) % kWidestAccess != 0)
    refuse("the encoded bytes must start at a multiple of {}.", kWidestAccess);
}

AllToAll exchange_of(const lockstep_group& group, const CodecDevice& device) {
  return {[group, &device](ConstBytes send, std::span<const size_t> send_bytes, Bytes receive,
                           std::span<const size_t> receive_bytes, Stream& stream) {
            if (group.size == 1) return;
            call_all_to_all(group, send, send_bytes.data(), receive, receive_bytes.data(),
                            device.handle_of(stream));
          },
          group.takes_device_memory != 0 ? Memory::kDevice : Memory::kHost};
}

}  // namespace

lockstep_status status_of(const std::function<void()>& work) {
  try {
    work();
    return LOCKSTEP_OK;
  } catch (const std::exception& error) {
    last_api_error = error.what();
    if (dynamic_cast<const outer::NumberInUse*>(&error) != nullptr) return LOCKSTEP_IN_USE;
    const auto* own = dynamic_cast<const Error*>(&error);
    const ExitStatus status = own != nullptr ? own->status() : ExitStatus::kFailed;
    return status == ExitStatus::kBadInput  ? LOCKSTEP_INVALID
           : status == ExitStatus::kStopped ? LOCKSTEP_ABSENT
                                            : LOCKSTEP_FAILED;
  }
}

Codec codec_of(lockstep_codec codec) {
  if (!is_known(codec)) refuse("there is no codec {}.", static_cast<int>(codec));
  return kApiCodecs[codec];
}

void check_group(const lockstep_group& group) {
  if (group.rank < 0 || group.rank >= group.size)
    refuse("a group of {} has no rank {}.", group.size, group.rank);
  if (group.size > 1 && group.all_to_all == nullptr) refuse("the group has no all_to_all.");
}

void call_all_to_all(const lockstep_group& group, ConstBytes send, const size_t* send_bytes,
                     Bytes receive, const size_t* receive_bytes, void* stream) {
  const int code = group.all_to_all(group.context, send.data(), send_bytes, receive.data(),
                                    receive_bytes, stream);
  if (code != 0)
    fail("on rank {} of {}, the exchange failed with code {}.", group.rank, group.size, code);
}

}  // namespace lockstep

int lockstep_api_version() { return LOCKSTEP_API_VERSION; }

const char* lockstep_last_error() { return lockstep::last_api_error.c_str(); }

lockstep_status lockstep_create(const lockstep_group* group, int device, lockstep_comm** comm) {
  using namespace lockstep;
  return status_of([&] {
    if (group == nullptr || comm == nullptr)
      refuse("the group or the place for the communicator is null.");
    *comm = nullptr;
    check_group(*group);
    auto made = std::make_unique<lockstep_comm>();
    made->device =
        device == LOCKSTEP_HOST ? make_cpu_codec_device() : make_cuda_codec_device(device);
    if (device != LOCKSTEP_HOST) check_codecs(*made->device);
    made->communicator = std::make_unique<Communicator>(group->rank, group->size, *made->device,
                                                        exchange_of(*group, *made->device));
    *comm = made.release();
  });
}

void lockstep_destroy(lockstep_comm* comm) { delete comm; }

lockstep_status lockstep_allreduce(lockstep_comm* comm, const lockstep_tensor* tensors,
                                   size_t count, void* stream) {
  using namespace lockstep;
  return status_of([&] {
    const std::unique_ptr<Stream> caller = enter(comm, stream);
    std::vector<Reduction> reductions(count);
    for (size_t i = 0; i < count; ++i)
      reductions[i] = reduction_of(tensors == nullptr ? nullptr : &tensors[i]);
    if (comm->communicator->group().size() == 1) return;  // Encoding would only add noise.
    comm->has_failed = true;
    std::optional<Communicator::Handle> last;
    for (const Reduction& reduction : reductions)
      last = comm->communicator->allreduce(reduction, *caller);
    if (last) last->wait();
    comm->has_failed = false;
  });
}

lockstep_codec lockstep_codec_for(lockstep_codec asked, size_t axes, size_t count,
                                  int is_embedding) {
  using namespace lockstep;
  if (!is_known(asked)) return asked;  // The allreduce refuses it.
  const Codec codec = codec_for(
      compression_for(static_cast<Index>(axes), static_cast<Index>(count), is_embedding != 0),
      kApiCodecs[asked]);
  return static_cast<lockstep_codec>(std::ranges::find(kApiCodecs, codec) - kApiCodecs.begin());
}

uint64_t lockstep_key(uint64_t seed, uint64_t step, uint64_t tensor) {
  using namespace lockstep;
  return key_for(seed, Purpose::kCodec).with(static_cast<Index>(step)).bits(tensor);
}

uint64_t lockstep_bytes_sent(const lockstep_comm* comm) {
  return comm == nullptr ? 0 : comm->communicator->bytes_sent();
}

size_t lockstep_encoded_bytes(lockstep_codec codec, size_t count) {
  using namespace lockstep;
  return is_known(codec) ? encoded_bytes(kApiCodecs[codec], static_cast<Index>(count)) : 0;
}

lockstep_status lockstep_encode(lockstep_comm* comm, const lockstep_tensor* tensor, void* wire,
                                void* stream) {
  using namespace lockstep;
  return status_of([&] {
    const Reduction one = reduction_of(tensor);
    check_wire(wire);
    const Bytes bytes(static_cast<std::byte*>(wire),
                      lockstep_encoded_bytes(tensor->codec, tensor->count));
    enter(comm, stream)->run(ops::Encode{one.method.codec, one.input, bytes, one.key});
  });
}

lockstep_status lockstep_decode(lockstep_comm* comm, const void* wire,
                                const lockstep_tensor* tensor, void* stream) {
  using namespace lockstep;
  return status_of([&] {
    const Reduction one = reduction_of(tensor);
    check_wire(wire);
    const ops::Encoded term{static_cast<const std::byte*>(wire), one.key};
    enter(comm, stream)->run(ops::DecodeSum{one.method.codec, {}, {term}, 1, one.output});
  });
}
