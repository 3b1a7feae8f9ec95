#pragma once

#include <deque>

#include "collectives/all_to_all.h"
#include "collectives/process_group.h"

namespace lockstep {

// What moves the bytes: the group's network or NCCL. kAuto is the network too, or shared memory
// between CPU ranks of one machine. The choice changes no bit.
enum class Backend { kAuto, kNetwork, kNccl };

// What Algorithm::kNative can sum with these.
NativeSum native_sum(const Device& device, Backend backend, int ranks);

// Collectives on the memory of one device for each rank of a group.
//
// A call takes its input as the work so far on the caller's stream leaves it, and returns at once.
// All ranks make the same calls, and wait for them, in the same order. Until then they leave the
// memory alone. A failure throws an Error, after which the communicator must not be used.
class Communicator {
 public:
  // Stands for a call. As on a stream, it is done only once the earlier ones are, but it never
  // waits for a later one.
  struct Handle {
    // Moves the calls along without blocking. True once `wait` would cost nothing.
    bool test();
    // Returns once later work on the caller's stream may use the results.
    void wait();
    void record_once();

    Allreduce* engine;
    Index calls;  // Up to and with this one.
    Stream* own;
    Stream* caller;
    std::shared_ptr<Event> done;
    bool is_recorded = false;
  };

  // All ranks construct it together. It serves either Algorithm::kNative or all the others.
  Communicator(ProcessGroup group, Device& device, Backend backend = Backend::kAuto,
               bool native = false);
  // This one moves bytes only in `wait`, through the caller's own exchange, and cannot be split.
  Communicator(int rank, int ranks, Device& device, AllToAll exchange);

  // The device's memory that rank 0 takes to sum vectors of up to this length.
  static Index scratch_bytes(const Method& method, const Topology& topology, const Device& device,
                             Index length);

  const ProcessGroup& group() const { return group_; }
  // The communicator of the ranks that give the same color.
  Communicator split(int color) const { return {group_.split(color), *device_, backend_, native_}; }

  Handle allreduce(Reduction reduction, Stream& stream);
  // Leaves in each rank's chunks the bits that an allreduce would. The method must pass
  // can_scatter, and the chunks are those of `chunking_for`, among the ranks of a node.
  Handle reduce_scatter(Reduction reduction, Stream& stream);
  static Chunking chunking_for(const Method& method, int ranks, const Device& device);
  // These two work in place, on a contiguous tensor of any type that fills whole words of 32 bits.
  Handle all_gather(const Tensor& values, Chunking chunking, Stream& stream);
  Handle broadcast(const Tensor& values, int root, Stream& stream);

  // Moves all calls along, and returns whether anything moved. MPI sends only while it is called.
  bool progress() { return engine_->progress(); }
  // Memory in which fp32 is summed in place without a copy, or none. All ranks ask together, once.
  Floats register_buffer(Index values) { return engine_->register_buffer(values); }

  const std::string& transport() const { return transport_; }  // In words.
  // What this rank would send for one vector over all turns, and what it has sent so far.
  Index bytes_to_send(const Method& method, Index length) const {
    return engine_->bytes_to_send(method, length);
  }
  Index bytes_sent() const { return engine_->bytes_sent(); }

 private:
  void connect();

  ProcessGroup group_;
  Device* device_;
  Backend backend_;
  bool native_;
  std::unique_ptr<Stream> stream_;  // Its own, so that a call overlaps the caller's later work.
  std::unique_ptr<Event> ready_;
  std::deque<std::shared_ptr<Event>> done_;  // The oldest is used again once no handle has it.
  Index calls_ = 0;
  std::unique_ptr<Allreduce> engine_;
  std::string transport_;
};

}  // namespace lockstep
