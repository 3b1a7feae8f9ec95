#include "collectives/transports/mpi.h"

#include <vector>

#include "collectives/native.h"
#include "collectives/transports/mpi_calls.h"
#include "ops/base/deadline.h"

namespace lockstep {
namespace {

class MpiTransport : public Transport {
 public:
  explicit MpiTransport(const Group& group)
      : group_(group),
        communicator_(group.topology.ranks() > 1 ? mpi::new_communicator(group.timeout)
                                                 : MPI_COMM_NULL) {}

  void post(int lane, std::span<const Message> sends, std::span<const Message> receives) override {
    if (lane >= std::ssize(requests_)) requests_.resize(lane + 1);
    std::vector<MPI_Request>& requests = requests_[lane];
    requests.clear();
    const auto post_all = [&](std::span<const Message> messages, const auto& call,
                              const char* name) {
      for (const Message& message : messages) {
        const auto post_piece = [&](std::byte* piece, int count) {
          mpi::check(call(piece, count, MPI_BYTE, message.peer, lane, communicator_,
                          &requests.emplace_back()),
                     name);
        };
        mpi::for_each_piece(message.bytes, post_piece, piece_for(message));
      }
    };
    post_all(receives, MPI_Irecv, "MPI_Irecv");
    post_all(sends, MPI_Isend, "MPI_Isend");
  }

  bool complete(int lane) override { return mpi::all_complete(requests_[lane]); }

 private:
  // Over TCP, Open MPI sends a message of 64 KiB or more only once the receiver has answered. That
  // answer waits for the receiver's next poll, and then behind its own data, so that the two
  // directions of a link take turns.
  Index piece_for(const Message& message) const {
    constexpr Index kSentAtOnce = Index{63} << 10;
    const std::vector<int>& node_of = group_.topology.node_of;
    return node_of[message.peer] == node_of[group_.rank] ? mpi::kLargestCount : kSentAtOnce;
  }

  Group group_;
  MPI_Comm communicator_;
  std::vector<std::vector<MPI_Request>> requests_;
};

// The blocking call, since Open MPI tunes only that one.
class MpiAllreduce : public NativeAllreduce {
 public:
  explicit MpiAllreduce(const Group& group)
      : NativeAllreduce(group.topology.ranks()),
        communicator_(mpi::new_communicator(group.timeout)),
        deadline_(group.timeout.seconds) {}

  bool progress() override { return false; }
  void finish() override {}

 private:
  void launch(const Reduction& reduction) override {
    const bool in_place = reduction.input.data() == reduction.output.data();
    mpi::for_each_piece(reduction.output, [&](float* piece, int count) {
      const void* input =
          in_place ? MPI_IN_PLACE : &reduction.input[piece - reduction.output.data()];
      mpi::check(deadline_.guard("MPI_Allreduce",
                                 [&] {
                                   return MPI_Allreduce(input, piece, count, MPI_FLOAT, MPI_SUM,
                                                        communicator_);
                                 }),
                 "MPI_Allreduce");
    });
  }

  MPI_Comm communicator_;
  Deadline deadline_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(const Group& group) {
  return std::make_unique<MpiTransport>(group);
}

std::unique_ptr<Allreduce> make_mpi_allreduce(const Group& group) {
  return std::make_unique<MpiAllreduce>(group);
}

}  // namespace lockstep
