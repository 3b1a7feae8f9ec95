#include "src/job/stall_probe.h"

#include <thread>

namespace lockstep {

StallProbe::StallProbe(MPI_Comm communicator) : communicator_(communicator) {
  int ranks = 0;
  mpi::check(MPI_Comm_rank(communicator, &rank_), "MPI_Comm_rank");
  mpi::check(MPI_Comm_size(communicator, &ranks), "MPI_Comm_size");
  heard_.resize(ranks);
}

// A signal is the tag of an empty message. Results go unchecked: the peer may well be gone.
void StallProbe::send(Signal signal, int peer) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (MPI_Isend(nullptr, 0, MPI_BYTE, peer, static_cast<int>(signal), communicator_, &request) ==
      MPI_SUCCESS)
    MPI_Request_free(&request);
}

void StallProbe::send_to_all(Signal signal) {
  const std::lock_guard lock(mutex_);
  for (int peer = 0; peer < std::ssize(heard_); ++peer) {
    if (peer != rank_) send(signal, peer);
  }
}

bool StallProbe::poll() {
  const std::lock_guard lock(mutex_);
  bool someone_is_busy = false;
  while (true) {
    int found = 0;
    MPI_Status status{};
    if (MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, communicator_, &found, &status) != MPI_SUCCESS ||
        found == 0)
      break;
    MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, communicator_,
             MPI_STATUS_IGNORE);
    heard_[status.MPI_SOURCE] = true;
    someone_is_busy |= status.MPI_TAG == static_cast<int>(Signal::kBusy);
    if (status.MPI_TAG == static_cast<int>(Signal::kPing)) send(Signal::kPong, status.MPI_SOURCE);
  }
  return someone_is_busy;
}

void StallProbe::say_busy() {
  constexpr int kPolls = 20;  // A first message to a peer has to make its connection.
  send_to_all(Signal::kBusy);
  for (int i = 0; i < kPolls; ++i) {
    poll();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::vector<int> StallProbe::unresponsive_ranks() {
  constexpr double kListenSeconds = 2;
  poll();
  heard_.assign(heard_.size(), false);
  send_to_all(Signal::kPing);
  for (const double start = now(); now() - start < kListenSeconds; poll())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::vector<int> silent;
  for (int peer = 0; peer < std::ssize(heard_); ++peer) {
    if (peer != rank_ && !heard_[peer]) silent.push_back(peer);
  }
  return silent;
}

}  // namespace lockstep
