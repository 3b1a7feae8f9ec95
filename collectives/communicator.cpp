#include "collectives/communicator.h"

#include <utility>

#include "collectives/shared_allreduce.h"
#include "collectives/transports/nccl.h"
#include "collectives/transports/staged.h"

namespace lockstep {
namespace {

// A launch needs more work than a core does.
Pipeline pipeline_for(const Device& device) {
  return device.is_host() ? Pipeline() : Pipeline{Index{1} << 22, 4};
}

// Values are only copied, so their type does not matter.
Floats as_words(const Tensor& values) {
  const Bytes bytes = values.bytes();
  if (bytes.size() % sizeof(float) != 0)
    fail("a gather needs an even number of values of 16 bits.");
  return {reinterpret_cast<float*>(bytes.data()), bytes.size() / sizeof(float)};
}

}  // namespace

// The bits of `hierarchical` may depend on where it is cut, so it keeps the segments of its
// allreduce.
Chunking Communicator::chunking_for(const Method& method, int ranks, const Device& device) {
  const Index segment = pipeline_for(device).segment_for(method, ranks);
  if (method.algorithm == Algorithm::kHierarchical) return {segment, kBlock};
  constexpr Index kUnit =
      4 * kBlock;  // The messages of any codec then start at multiples of 16 bytes.
  return {device.is_host() ? longest_shared_segment(method.codec) / kUnit * kUnit : segment, kUnit};
}

Index Communicator::scratch_bytes(const Method& method, const Topology& topology,
                                  const Device& device, Index length) {
  if (length == 0) return 0;
  if (method.algorithm == Algorithm::kNative)
    return method.codec == Codec::kFp32 ? 0 : ceil_div(length, kBlock) * block_bytes(method.codec);
  const Pipeline pipeline = pipeline_for(device);
  const Index segment = std::min(length, pipeline.segment_for(method, topology.ranks()));
  return pipeline.lanes * make_schedule(method, topology, 0, segment).scratch_bytes;
}

NativeSum native_sum(const Device& device, Backend backend, int ranks) {
  if (device.is_host() || ranks == 1) return NativeSum::kFp32;
  return backend == Backend::kNccl ? NativeSum::kHalvesToo : NativeSum::kNone;
}

Communicator::Communicator(ProcessGroup group, Device& device, Backend backend, bool native)
    : group_(std::move(group)),
      device_(&device),
      backend_(backend),
      native_(native),
      stream_(device.make_stream(Priority::kHigh)),
      ready_(device.make_event()) {
  connect();
}

Communicator::Communicator(int rank, int ranks, Device& device, AllToAll exchange)
    : Communicator(ProcessGroup(), device) {
  group_ = ProcessGroup(rank, ranks);
  engine_ = make_all_to_all_engine(group_.self(), device, *stream_, std::move(exchange));
  transport_ = "the caller's exchange";
}

void Communicator::connect() {
  const bool alone = group_.size() == 1;
  const bool nccl = backend_ == Backend::kNccl && !alone;
  Network* network = group_.network();
  transport_ = nccl ? "NCCL" : network != nullptr ? network->name() : "local memory";
  if (native_ && !alone) {
    engine_ =
        nccl ? make_nccl_allreduce(group_, *device_, *stream_) : network->make_allreduce(group_);
    if (!engine_) fail("{} has no allreduce of its own.", transport_);
    return;
  }
  std::unique_ptr<Transport> transport =
      nccl ? make_nccl_transport(group_, *device_, *stream_) : group_.make_transport();
  if (!nccl && !alone && !device_->is_host()) {
    transport = make_staged_transport(std::move(transport), *device_, *stream_);
    transport_ += " through pinned host memory";
  }
  engine_ = std::make_unique<Executor>(group_.self(), *device_, *stream_, std::move(transport),
                                       pipeline_for(*device_));
  if (alone || !device_->is_host() || backend_ != Backend::kAuto || group_.topology().nodes() > 1)
    return;
  const Allreduce* executor = engine_.get();
  engine_ = make_shared_allreduce(
      group_.self(), *stream_,
      [network, group = group_](Index bytes) { return network->share_memory(group, bytes); },
      std::move(engine_));
  if (engine_.get() != executor) transport_ = "shared memory";
}

Communicator::Handle Communicator::allreduce(Reduction reduction, Stream& stream) {
  Method& method = reduction.method;
  if (method.algorithm == Algorithm::kAuto)
    method.algorithm =
        choose_algorithm(method, group_.topology(), std::ssize(reduction.output)).algorithm;
  if (native_ != (method.algorithm == Algorithm::kNative))
    fail("the native algorithm needs a native communicator, which serves nothing else.");
  if (const auto objection = objection_to(method, native_sum(*device_, backend_, group_.size())))
    fail("the {} algorithm cannot serve: {}.", name_in(kAlgorithms, method.algorithm),
         objection->reason);
  stream.record(*ready_);
  stream_->wait(*ready_);
  engine_->start(reduction);
  if (!done_.empty() && done_.front().use_count() == 1) {
    done_.push_back(std::move(done_.front()));
    done_.pop_front();
  } else {
    done_.push_back(device_->make_event());
  }
  Handle handle{engine_.get(), ++calls_, stream_.get(), &stream, done_.back()};
  if (engine_->has_done(calls_)) handle.record_once();  // Before later calls put their work there.
  return handle;
}

Communicator::Handle Communicator::reduce_scatter(Reduction reduction, Stream& stream) {
  Method& method = reduction.method;
  if (!can_scatter(method, group_.topology()))
    fail("{} has no reduce-scatter on these nodes.", name_in(kAlgorithms, method.algorithm));
  method.chunking = chunking_for(method, group_.size(), *device_);
  method.collective = Collective::kReduceScatter;
  return allreduce(reduction, stream);
}

Communicator::Handle Communicator::all_gather(const Tensor& values, Chunking chunking,
                                              Stream& stream) {
  const Index in_a_word = Index{sizeof(float)} / element_bytes(values.type);
  const Method method{.collective = Collective::kAllGather,
                      .chunking = {chunking.segment / in_a_word, chunking.unit / in_a_word}};
  return allreduce({method, as_words(values), as_words(values)}, stream);
}

Communicator::Handle Communicator::broadcast(const Tensor& values, int root, Stream& stream) {
  return allreduce(
      {{.collective = Collective::kBroadcast, .root = root}, as_words(values), as_words(values)},
      stream);
}

void Communicator::Handle::record_once() {
  if (!std::exchange(is_recorded, true)) own->record(*done);
}

bool Communicator::Handle::test() {
  while (!engine->has_done(calls) && engine->progress()) {
  }
  if (!engine->has_done(calls)) return false;
  record_once();
  return done->reached();
}

void Communicator::Handle::wait() {
  engine->finish_first(calls);
  record_once();
  caller->wait(*done);
}

}  // namespace lockstep
