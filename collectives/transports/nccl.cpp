#include "collectives/transports/nccl.h"

#include <nccl.h>

#include <thread>

#include "collectives/native.h"
#include "ops/base/deadline.h"
#include "ops/base/shared_library.h"
#include "ops/gpu.h"

namespace lockstep {
namespace {

struct NcclLibrary {
  SharedLibrary file{"libnccl.so.2", LOCKSTEP_NCCL_LIBRARIES, "NCCL_HOME"};
  LOCKSTEP_IMPORT(file, ncclAllReduce);
  LOCKSTEP_IMPORT(file, ncclCommDestroy);
  LOCKSTEP_IMPORT(file, ncclCommGetAsyncError);
  LOCKSTEP_IMPORT(file, ncclCommInitRank);
  LOCKSTEP_IMPORT(file, ncclGetErrorString);
  LOCKSTEP_IMPORT(file, ncclGetUniqueId);
  LOCKSTEP_IMPORT(file, ncclGroupEnd);
  LOCKSTEP_IMPORT(file, ncclGroupStart);
  LOCKSTEP_IMPORT(file, ncclRecv);
  LOCKSTEP_IMPORT(file, ncclSend);
};

// NCCL's communicator for a group. Calls into NCCL may block while they connect, so each runs under
// a deadline. After a failure it does not call ncclCommAbort, which is only safe on communicators
// that do not block.
class NcclComm : NcclLibrary {
 public:
  NcclComm(const ProcessGroup& group, Device& device, Stream& stream)
      : device_(device), stream_(stream), deadline_(group.timeout()) {
    ncclUniqueId id{};
    if (group.is_leader()) call("ncclGetUniqueId", [&] { return ncclGetUniqueId(&id); });
    group.broadcast(id);
    call("ncclCommInitRank",
         [&] { return ncclCommInitRank(&handle_, group.size(), id, group.rank()); });
    device.check_while_waiting(this, [this, extends = group.timeout().extends] {
      check(state(), "a transfer through NCCL");
      if (extends) extends(0);  // Lets this rank answer others that ask whether it is alive.
    });
  }

  ~NcclComm() {
    device_.check_while_waiting(this, {});
    deadline_.guard("ncclCommDestroy", [this] { return ncclCommDestroy(handle_); });
  }
  NcclComm(const NcclComm&) = delete;
  NcclComm& operator=(const NcclComm&) = delete;

  // One group, so that no send waits for a receive behind it.
  void exchange(std::span<const Message> sends, std::span<const Message> receives) {
    call("ncclGroupEnd", [&] {
      check(ncclGroupStart(), "ncclGroupStart");
      for (const auto& [peer, bytes] : sends) {
        check(ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, handle_, native()), "ncclSend");
      }
      for (const auto& [peer, bytes] : receives) {
        check(ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, handle_, native()), "ncclRecv");
      }
      return ncclGroupEnd();
    });
  }

  void sum(const void* input, void* output, size_t count, ncclDataType_t type) {
    call("ncclAllReduce",
         [&] { return ncclAllReduce(input, output, count, type, ncclSum, handle_, native()); });
  }

 private:
  cudaStream_t native() const { return static_cast<cudaStream_t>(native_handle(stream_)); }

  void check(ncclResult_t result, const char* name) const {
    if (result == ncclSuccess || result == ncclInProgress) return;
    throw NcclError(ExitStatus::kFailed, fmt::format("{} failed: {}. NCCL_DEBUG=WARN shows more.",
                                                     name, ncclGetErrorString(result)));
  }

  ncclResult_t state() const {
    ncclResult_t result = ncclSuccess;
    check(ncclCommGetAsyncError(handle_, &result), "ncclCommGetAsyncError");
    return result;
  }

  // Under NCCL_COMM_BLOCKING=0 a call may return before it has put its work on the stream.
  template <class Call>
  void call(const char* name, const Call& action) {
    deadline_.guard(name, [&] {
      ncclResult_t result = action();
      for (; result == ncclInProgress; result = state()) std::this_thread::yield();
      check(result, name);
    });
  }

  Device& device_;
  Stream& stream_;
  Deadline deadline_;
  ncclComm_t handle_ = nullptr;
};

// NCCL has no tags. It needs none: this transport never makes the executor wait, so all ranks post
// their exchanges in the same order.
class NcclTransport : public Transport {
 public:
  NcclTransport(const ProcessGroup& group, Device& device, Stream& stream)
      : device_(device),
        stream_(stream),
        transfers_(device.make_stream(Priority::kHigh)),
        ready_(device.make_event()),
        communicator_(group, device, *transfers_) {}

  void post(int lane, std::span<const Message> sends, std::span<const Message> receives) override {
    while (lane >= std::ssize(done_)) done_.push_back(device_.make_event());
    stream_.record(*ready_);
    transfers_->wait(*ready_);
    communicator_.exchange(sends, receives);
    transfers_->record(*done_[lane]);
  }

  bool complete(int lane) override {
    stream_.wait(*done_[lane]);
    return true;
  }

 private:
  Device& device_;
  Stream& stream_;
  std::unique_ptr<Stream> transfers_;  // So that they overlap the codecs' kernels.
  std::unique_ptr<Event> ready_;
  std::vector<std::unique_ptr<Event>> done_;
  NcclComm communicator_;
};

class NcclAllreduce : public NativeAllreduce {
 public:
  NcclAllreduce(const ProcessGroup& group, Device& device, Stream& stream)
      : NativeAllreduce(group.size()),
        device_(device),
        stream_(stream),
        communicator_(group, device, stream) {}

 private:
  void launch(const Reduction& reduction) override {
    const size_t count = reduction.output.size();
    if (reduction.method.codec == Codec::kFp32) {
      return communicator_.sum(reduction.input.data(), reduction.output.data(), count, ncclFloat32);
    }
    const Codec codec = reduction.method.codec == Codec::kBf16 ? Codec::kBf16 : Codec::kBareFp16;
    const Index bytes = encoded_bytes(codec, std::ssize(reduction.output));
    if (halves_.size() < bytes) {
      stream_.synchronize();
      halves_ = Buffer<std::byte>(device_, bytes);
    }
    std::byte* halves = halves_.span().data();
    stream_.run(ops::Encode{codec, reduction.input, halves_.span()});
    communicator_.sum(halves, halves, count, codec == Codec::kBf16 ? ncclBfloat16 : ncclFloat16);
    stream_.run(ops::DecodeSum{codec, {}, {{{halves}}}, 1, reduction.output});
  }

  Device& device_;
  Stream& stream_;
  Buffer<std::byte> halves_;
  NcclComm communicator_;
};

}  // namespace

std::string nccl_obstacle() {
  try {
    const NcclLibrary library;
    return "";
  } catch (const Error& error) {
    return error.what();
  }
}

std::unique_ptr<Transport> make_nccl_transport(const ProcessGroup& group, Device& device,
                                               Stream& stream) {
  return std::make_unique<NcclTransport>(group, device, stream);
}

std::unique_ptr<Allreduce> make_nccl_allreduce(const ProcessGroup& group, Device& device,
                                               Stream& stream) {
  return std::make_unique<NcclAllreduce>(group, device, stream);
}

}  // namespace lockstep
