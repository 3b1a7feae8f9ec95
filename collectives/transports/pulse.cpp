#include "collectives/pulse.h"

#include <thread>

#include "collectives/transports/mpi_calls.h"

namespace lockstep {

struct Heartbeat::Channel {
  MPI_Comm communicator;
};

Heartbeat::Heartbeat(int rank, int ranks, double timeout)
    : rank_(rank),
      channel_(std::make_unique<Channel>(Channel{mpi::new_communicator({timeout})})),
      heard_(ranks) {}

Heartbeat::~Heartbeat() = default;

// A word is the tag of an empty message. Results go unchecked: the peer may well be gone.
void Heartbeat::send(Word word, int peer) {
  MPI_Request request = MPI_REQUEST_NULL;
  if (MPI_Isend(nullptr, 0, MPI_BYTE, peer, static_cast<int>(word), channel_->communicator,
                &request) == MPI_SUCCESS)
    MPI_Request_free(&request);
}

void Heartbeat::send_to_all(Word word) {
  const std::lock_guard lock(mutex_);
  for (int peer = 0; peer < std::ssize(heard_); ++peer) {
    if (peer != rank_) send(word, peer);
  }
}

bool Heartbeat::attend() {
  const std::lock_guard lock(mutex_);
  bool someone_is_busy = false;
  while (true) {
    int found = 0;
    MPI_Status status{};
    if (MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, channel_->communicator, &found, &status) !=
            MPI_SUCCESS ||
        found == 0)
      break;
    MPI_Recv(nullptr, 0, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, channel_->communicator,
             MPI_STATUS_IGNORE);
    heard_[status.MPI_SOURCE] = true;
    someone_is_busy |= status.MPI_TAG == static_cast<int>(Word::kBusy);
    if (status.MPI_TAG == static_cast<int>(Word::kWhoIsThere)) send(Word::kHere, status.MPI_SOURCE);
  }
  return someone_is_busy;
}

void Heartbeat::say_busy() {
  constexpr int kPolls = 20;  // A first message to a peer has to make its connection.
  send_to_all(Word::kBusy);
  for (int poll = 0; poll < kPolls; ++poll) {
    attend();
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
}

std::vector<int> Heartbeat::unresponsive_ranks() {
  constexpr double kListenSeconds = 2;
  attend();
  heard_.assign(heard_.size(), false);
  send_to_all(Word::kWhoIsThere);
  for (const double start = now(); now() - start < kListenSeconds; attend())
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  std::vector<int> silent;
  for (int peer = 0; peer < std::ssize(heard_); ++peer) {
    if (peer != rank_ && !heard_[peer]) silent.push_back(peer);
  }
  return silent;
}

}  // namespace lockstep
