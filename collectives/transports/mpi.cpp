#include "collectives/transports/mpi.h"

#include <vector>

#include "collectives/native.h"
#include "collectives/transports/mpi_calls.h"
#include "ops/deadline.h"

#if __has_include(<mpi-ext.h>)
#include <mpi-ext.h>
#endif

namespace lockstep {
namespace {

class MpiTransport : public Transport {
 public:
  explicit MpiTransport(std::span<const int> members)
      : communicator_(members.size() > 1 ? mpi::communicator_of(members) : MPI_COMM_NULL) {}

  void post(int lane, std::span<const Message> sends, std::span<const Message> receives) override {
    if (lane >= std::ssize(requests_)) requests_.resize(lane + 1);
    std::vector<MPI_Request>& requests = requests_[lane];
    requests.clear();
    for (const Message& message : receives) {
      mpi::for_each_piece(message.bytes, [&](std::byte* piece, int count) {
        mpi::check(MPI_Irecv(piece, count, MPI_BYTE, message.peer, lane, communicator_,
                             &requests.emplace_back()),
                   "MPI_Irecv");
      });
    }
    for (const Message& message : sends) {
      mpi::for_each_piece(message.bytes, [&](std::byte* piece, int count) {
        mpi::check(MPI_Isend(piece, count, MPI_BYTE, message.peer, lane, communicator_,
                             &requests.emplace_back()),
                   "MPI_Isend");
      });
    }
  }

  bool complete(int lane) override { return mpi::all_complete(requests_[lane]); }

 private:
  MPI_Comm communicator_;
  std::vector<std::vector<MPI_Request>> requests_;
};

// The blocking call, since Open MPI tunes only that one.
class MpiAllreduce : public NativeAllreduce {
 public:
  MpiAllreduce(std::span<const int> members, double timeout)
      : NativeAllreduce(static_cast<int>(members.size())),
        communicator_(mpi::communicator_of(members)),
        deadline_(timeout) {}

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

std::unique_ptr<Transport> make_mpi_transport(std::span<const int> members) {
  return std::make_unique<MpiTransport>(members);
}

bool mpi_takes_device_pointers() {
#if defined(MPIX_CUDA_AWARE_SUPPORT) && MPIX_CUDA_AWARE_SUPPORT
  return MPIX_Query_cuda_support() == 1;
#else
  return false;
#endif
}

std::unique_ptr<Allreduce> make_mpi_allreduce(std::span<const int> members, double timeout) {
  return std::make_unique<MpiAllreduce>(members, timeout);
}

}  // namespace lockstep
