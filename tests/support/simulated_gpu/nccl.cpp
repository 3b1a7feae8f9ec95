// NCCL over MPI. A real GPU sends without the host's help, so this work cannot be put off: each
// group runs at once, with whatever it depends on.
#include <mpi.h>
#include <nccl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <set>
#include <thread>
#include <utility>
#include <vector>

#include "ops/base/clock.h"
#include "ops/half.h"
#include "tests/support/simulated_gpu/machine.h"

using namespace simulated;

struct ncclComm {  // NOLINT(readability-identifier-naming): NCCL's name.
  MPI_Comm ranks = MPI_COMM_NULL;
  int size = 0;
  long groups = 0;
  ncclResult_t state = ncclSuccess;
  long number = 0;  // Among those of the process, from 1.
  // Under NCCL_COMM_BLOCKING=0: the rest of the last call, which is done at the second poll.
  std::function<void()> unfinished;
  int polls = 0;
};

namespace {

struct Transfer {
  bool sends;
  void* pointer;
  size_t bytes;
  int peer;
  ncclComm_t communicator;
  cudaStream_t stream;
};

int depth = 0;
std::vector<Transfer> group;

size_t bytes_of(ncclDataType_t type) { return type == ncclUint8 ? 1 : type == ncclFloat32 ? 4 : 2; }

// Returns how many bytes each request received.
std::vector<int> await(std::vector<MPI_Request>& requests) {
  std::vector<MPI_Status> statuses(requests.size());
  const double limit =
      lockstep::now() + static_cast<double>(setting("SIMULATED_NCCL_PATIENCE", 120));
  for (int done = 0; done == 0; std::this_thread::yield()) {
    const int status =
        MPI_Testall(static_cast<int>(requests.size()), requests.data(), &done, statuses.data());
    require(status == MPI_SUCCESS, "NCCL counts do not match");
    require(lockstep::now() < limit, "NCCL would deadlock: its peers are not in the same group");
  }
  std::vector<int> counts(requests.size());
  for (size_t i = 0; i < counts.size(); ++i) MPI_Get_count(&statuses[i], MPI_BYTE, &counts[i]);
  return counts;
}

// What a unique id holds: the world rank that made it, and the tag under which it is found.
struct Meeting {
  int host = 0;
  int tag = 0;
};

// As in NCCL, only the members take part. A node with one rank makes no communicator of its own.
MPI_Comm meet(Meeting meeting, int rank, int size) {
  const auto [host, tag] = meeting;
  int own = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &own);
  std::vector<int> members(size, host);
  if (own == host) {
    for (int i = 1; i < size; ++i) {
      std::array<int, 2> theirs{};
      std::vector<MPI_Request> request(1);
      MPI_Irecv(theirs.data(), 2, MPI_INT, MPI_ANY_SOURCE, tag, MPI_COMM_WORLD, request.data());
      await(request);
      members.at(theirs[0]) = theirs[1];
    }
    for (const int member : members) {
      if (member != host) MPI_Send(members.data(), size, MPI_INT, member, tag, MPI_COMM_WORLD);
    }
  } else {
    const std::array both{rank, own};
    MPI_Send(both.data(), 2, MPI_INT, host, tag, MPI_COMM_WORLD);
    MPI_Recv(members.data(), size, MPI_INT, host, tag, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  }
  std::array<MPI_Group, 2> groups{};
  MPI_Comm_group(MPI_COMM_WORLD, groups.data());
  MPI_Group_incl(groups[0], size, members.data(), &groups[1]);
  MPI_Comm ranks = MPI_COMM_NULL;
  MPI_Comm_create_group(MPI_COMM_WORLD, groups[1], 0, &ranks);
  for (MPI_Group& one : groups) MPI_Group_free(&one);
  return ranks;
}

// MPI may reach into another process's memory at any time, so it gets copies.
void exchange(const std::vector<Transfer>& transfers) {
  std::vector<std::vector<char>> copies;
  std::vector<MPI_Request> requests(transfers.size());
  for (const Transfer& transfer : transfers) {
    if (!only_counts())  // No kernel has written what is sent.
      touch(transfer.pointer, transfer.bytes, transfer.sends ? Use::kRead : Use::kWrite);
    MPI_Request* request = &requests[copies.size()];
    const char* bytes = static_cast<char*>(transfer.pointer);
    std::vector<char>& copy = copies.emplace_back(bytes, bytes + transfer.bytes);
    const int count = static_cast<int>(transfer.bytes);
    if (transfer.sends) {
      MPI_Issend(copy.data(), count, MPI_BYTE, transfer.peer, 0, transfer.communicator->ranks,
                 request);
    } else {
      MPI_Irecv(copy.data(), count, MPI_BYTE, transfer.peer, 0, transfer.communicator->ranks,
                request);
    }
  }
  const std::vector<int> counts = await(requests);
  for (size_t i = 0; i < transfers.size(); ++i) {
    if (transfers[i].sends) continue;
    require(counts[i] == std::ssize(copies[i]), "NCCL counts do not match");
    std::ranges::copy(copies[i], static_cast<char*>(transfers[i].pointer));
  }
}

ncclResult_t finish(ncclComm_t communicator, std::function<void()> rest) {
  require(!communicator->unfinished, "NCCL is called while its last call is in progress");
  if (setting("NCCL_COMM_BLOCKING", 1) != 0) {
    rest();
    return ncclSuccess;
  }
  communicator->unfinished = std::move(rest);
  communicator->polls = 0;
  return ncclInProgress;
}

ncclResult_t launch_group(ncclComm_t communicator, cudaStream_t stream,
                          const std::function<void()>& work) {
  return finish(communicator, [=] {
    const long number = ++communicator->groups;
    const bool is_first = communicator->number == 1;
    while (is_first && number == setting("SIMULATED_NCCL_BLOCKS", 0)) pause();
    if (is_first && number == setting("SIMULATED_NCCL_FAILS", 0))
      communicator->state = ncclRemoteError;
    if (communicator->state != ncclSuccess ||
        (is_first && number == setting("SIMULATED_NCCL_HANGS", 0)))
      stall_for_ever(stream);
    enqueue(stream, work);
    drain(stream);
  });
}

ncclResult_t add_to_group(const Transfer& transfer) {
  if (transfer.peer < 0 || transfer.peer >= transfer.communicator->size) return ncclInvalidArgument;
  require(group.empty() || (group[0].stream == transfer.stream &&
                            group[0].communicator == transfer.communicator),
          "only one stream and communicator in a group are simulated");
  ncclGroupStart();
  group.push_back(transfer);
  return ncclGroupEnd();
}

// As NCCL's ring does, this rounds to the type after each addition.
void sum(ncclComm_t communicator, const void* input, void* output, size_t count,
         ncclDataType_t type) {
  const size_t bytes = count * bytes_of(type);
  touch(input, bytes, Use::kRead);
  touch(output, bytes, Use::kWrite);
  const std::vector<char> mine(static_cast<const char*>(input),
                               static_cast<const char*>(input) + bytes);
  std::vector<char> all(bytes * communicator->size);
  std::vector<MPI_Request> request(1);
  MPI_Iallgather(mine.data(), static_cast<int>(bytes), MPI_BYTE, all.data(),
                 static_cast<int>(bytes), MPI_BYTE, communicator->ranks, request.data());
  await(request);
  std::memcpy(output, all.data(), bytes);
  const auto widen = type == ncclFloat16 ? lockstep::from_fp16 : lockstep::from_bf16;
  const auto narrow = type == ncclFloat16 ? lockstep::to_fp16 : lockstep::to_bf16;
  for (size_t i = count; i < count * communicator->size; ++i) {
    if (type == ncclFloat32) {
      static_cast<float*>(output)[i % count] += reinterpret_cast<float*>(all.data())[i];
    } else {
      std::uint16_t& total = static_cast<std::uint16_t*>(output)[i % count];
      total = narrow(widen(total) + widen(reinterpret_cast<std::uint16_t*>(all.data())[i]));
    }
  }
}

}  // namespace

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  static int made = 0;
  Meeting meeting{.tag = 20000 + made++};
  MPI_Comm_rank(MPI_COMM_WORLD, &meeting.host);
  std::memcpy(id->internal, &meeting, sizeof meeting);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t* communicator, int size, ncclUniqueId id, int rank) {
  static long communicators = 0;
  auto* made = *communicator = new ncclComm{.number = ++communicators};
  Meeting meeting;
  std::memcpy(&meeting, id.internal, sizeof meeting);
  made->ranks = meet(meeting, rank, size);
  made->size = size;
  MPI_Comm_set_errhandler(made->ranks, MPI_ERRORS_RETURN);
  const char* host = std::getenv("NCCL_HOSTID");
  const std::string own =
      fmt::format("{}{:<48.48}", identity_of_current_gpu(), host != nullptr ? host : "");
  std::vector<std::array<char, 64>> gpus(size);
  MPI_Allgather(own.data(), 64, MPI_BYTE, gpus.data(), 64, MPI_BYTE, made->ranks);
  if (std::ssize(std::set(gpus.begin(), gpus.end())) != size) return ncclInvalidUsage;
  return finish(made, [] {});
}

ncclResult_t ncclCommDestroy(ncclComm_t communicator) {
  MPI_Comm_free(&communicator->ranks);
  delete communicator;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t communicator, ncclResult_t* state) {
  if (communicator->unfinished && ++communicator->polls == 2)
    std::exchange(communicator->unfinished, {})();
  *state = communicator->unfinished ? ncclInProgress : communicator->state;
  return ncclSuccess;
}

const char* ncclGetErrorString(ncclResult_t result) {
  return result == ncclRemoteError ? "remote process exited or there was a network error"
                                   : "invalid usage";
}

ncclResult_t ncclGroupStart() {
  ++depth;
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd() {
  if (depth == 0) return ncclInvalidUsage;
  if (--depth > 0 || group.empty()) return ncclSuccess;
  const std::vector<Transfer> transfers = std::exchange(group, {});
  return launch_group(transfers[0].communicator, transfers[0].stream,
                      [transfers] { exchange(transfers); });
}

ncclResult_t ncclSend(const void* pointer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return add_to_group(
      {true, const_cast<void*>(pointer), count * bytes_of(type), peer, communicator, stream});
}

ncclResult_t ncclRecv(void* pointer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t communicator, cudaStream_t stream) {
  return add_to_group({false, pointer, count * bytes_of(type), peer, communicator, stream});
}

ncclResult_t ncclAllReduce(const void* input, void* output, size_t count, ncclDataType_t type,
                           ncclRedOp_t operation, ncclComm_t communicator, cudaStream_t stream) {
  require(operation == ncclSum && bytes_of(type) > 1 && depth == 0,
          "only lone sums of floats are simulated");
  return count == 0 ? ncclSuccess : launch_group(communicator, stream, [=] {
    sum(communicator, input, output, count, type);
  });
}
