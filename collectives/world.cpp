#include "collectives/world.h"

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>

#include "collectives/transports/mpi_calls.h"
#include "ops/base/machine.h"
#include "ops/base/ticker.h"

namespace lockstep {
namespace {

constexpr double kStartUpTimeout = 600;
constexpr const char* kOthers = "the other ranks";

// MPI finds its peers through these too, so without them it could only make a world of one.
bool started_by_launcher() {
  constexpr std::array kSigns{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PMI_FD",
                              "ALPS_APP_PE"};
  return std::any_of(kSigns.begin(), kSigns.end(),
                     [](const char* name) { return std::getenv(name) != nullptr; });
}

// For a world of one. The innermost launcher knows how many copies it has started.
void refuse_lone_copies() {
  for (const char* name : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const char* copies = std::getenv(name);
    if (copies == nullptr) continue;
    if (std::strtol(copies, nullptr, 10) <= 1) return;
    refuse(
        "{} says that {} tasks were started, but they cannot find each other. Use srun --mpi=pmix, "
        "or the mpirun of the MPI that Lockstep was built with.",
        name, copies);
  }
}

}  // namespace

struct World::Pending {
  MPI_Request request = MPI_REQUEST_NULL;
};

World::~World() = default;

World::World()
    : uses_mpi_(started_by_launcher()),
      group_{Topology::one_node(1), 0, {kStartUpTimeout}},
      hosts_{host_name()},
      gather_(std::make_unique<Pending>()) {
  if (!uses_mpi_) {
    refuse_lone_copies();
    return;
  }
  int provided = 0;
  mpi::check(MPI_Init_thread(nullptr, nullptr, MPI_THREAD_SERIALIZED, &provided),
             "MPI_Init_thread");
  if (provided < MPI_THREAD_SERIALIZED) fail("this MPI library does not allow threads.");
  mpi::check(MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  int ranks = 0;
  mpi::check(MPI_Comm_size(MPI_COMM_WORLD, &ranks), "MPI_Comm_size");
  mpi::check(MPI_Comm_rank(MPI_COMM_WORLD, &group_.rank), "MPI_Comm_rank");
  if (ranks == 1) refuse_lone_copies();
  group_.topology = Topology::one_node(ranks);
  if (ranks > 1) {
    heartbeat_ = std::make_unique<Heartbeat>(rank(), ranks, kStartUpTimeout);
    group_.timeout.extends = [this] { return heartbeat_->attend(); };
  }
  find_nodes();
}

void World::find_nodes() {
  MPI_Comm machine = MPI_COMM_NULL;
  mpi::check(MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
             "MPI_Comm_split_type");
  int count = 0;
  mpi::check(MPI_Comm_size(machine, &count), "MPI_Comm_size");
  neighbours_.resize(count);
  mpi::check(MPI_Allgather(&group_.rank, 1, MPI_INT, neighbours_.data(), 1, MPI_INT, machine),
             "MPI_Allgather");
  MPI_Comm_free(&machine);

  hosts_ = gather(host_name());
  const std::vector<int> first_on_machine = gather(neighbours_.front());
  // Ranks of one machine count as different nodes if they differ in this.
  const char* label = std::getenv("LOCKSTEP_NODE");
  const std::vector<std::string> labels = gather(std::string(label == nullptr ? "" : label));
  std::map<std::pair<int, std::string>, int> numbers;
  for (int other = 0; other < size(); ++other) {
    const int next = static_cast<int>(numbers.size());
    group_.topology.node_of[other] =
        numbers.try_emplace({first_on_machine[other], labels[other]}, next).first->second;
  }
}

void World::leave() {
  if (!uses_mpi_) return;
  // mpirun ends the job at the first non-zero exit, perhaps before the leader has had its say.
  std::fflush(nullptr);
  barrier();
  uses_mpi_ = false;
  MPI_Finalize();
}

void World::abort(ExitStatus status) const {
  std::fflush(nullptr);
  // MPI_Abort waits for the launcher, which may be cut off.
  const Ticker last_resort(2, [status] { std::_Exit(static_cast<int>(status)); });
  if (uses_mpi_) MPI_Abort(MPI_COMM_WORLD, static_cast<int>(status));
  std::_Exit(static_cast<int>(status));
}

void World::start_gather(ConstBytes mine, Bytes all) const {
  if (size() == 1) {
    std::copy(mine.begin(), mine.end(), all.begin());
    return;
  }
  if (std::ssize(mine) > mpi::kLargestCount) fail("{} bytes are too many to gather.", mine.size());
  const int count = static_cast<int>(mine.size());
  mpi::check(MPI_Iallgather(mine.data(), count, MPI_BYTE, all.data(), count, MPI_BYTE,
                            MPI_COMM_WORLD, &gather_->request),
             "MPI_Iallgather");
}

void World::finish_gather() const {
  if (size() > 1) mpi::wait({&gather_->request, 1}, group_.timeout, kOthers);
}

void World::gather_bytes(ConstBytes mine, Bytes all) const {
  start_gather(mine, all);
  finish_gather();
}

void World::broadcast_bytes(Bytes bytes, int root) const {
  if (size() == 1) return;
  mpi::for_each_piece(bytes, [&](std::byte* piece, int count) {
    std::array<MPI_Request, 1> request{};
    mpi::check(MPI_Ibcast(piece, count, MPI_BYTE, root, MPI_COMM_WORLD, request.data()),
               "MPI_Ibcast");
    mpi::wait(request, group_.timeout, kOthers);
  });
}

void World::barrier() const {
  if (size() == 1) return;
  std::array<MPI_Request, 1> request{};
  mpi::check(MPI_Ibarrier(MPI_COMM_WORLD, request.data()), "MPI_Ibarrier");
  mpi::wait(request, group_.timeout, kOthers);
}

void World::pass(Bytes bytes, int from, int to) const {
  if (from == to || (rank() != from && rank() != to)) return;
  mpi::for_each_piece(bytes, [&](std::byte* piece, int count) {
    std::array<MPI_Request, 1> request{};
    mpi::check(rank() == from
                   ? MPI_Isend(piece, count, MPI_BYTE, to, 0, MPI_COMM_WORLD, request.data())
                   : MPI_Irecv(piece, count, MPI_BYTE, from, 0, MPI_COMM_WORLD, request.data()),
               "MPI_Isend or MPI_Irecv");
    mpi::wait(request, group_.timeout, kOthers);
  });
}

std::string World::pass(std::string text, int from, int to) const {
  size_t length = text.size();
  pass(std::as_writable_bytes(std::span(&length, 1)), from, to);
  text.resize(length);
  pass(std::as_writable_bytes(std::span(text)), from, to);
  return text;
}

void World::progress() const {
  if (heartbeat_) heartbeat_->attend();
}

void World::while_busy(const std::function<void()>& work) const {
  constexpr double kLongest = 3600;  // A file system can hang too.
  if (!heartbeat_) return work();
  const Ticker beats(group_.timeout.seconds / 4, [this, start = now()] {
    if (now() - start < kLongest) heartbeat_->say_busy();
  });
  work();
}

std::vector<std::string> World::gather(const std::string& mine) const {
  const std::vector<size_t> lengths = gather(mine.size());
  const size_t longest = *std::max_element(lengths.begin(), lengths.end());
  std::string padded = mine;
  padded.resize(longest);
  std::string all(longest * size(), '\0');
  gather_bytes(std::as_bytes(std::span(padded)), std::as_writable_bytes(std::span(all)));
  std::vector<std::string> texts(size());
  for (size_t i = 0; i < texts.size(); ++i) texts[i] = all.substr(i * longest, lengths[i]);
  return texts;
}

void World::broadcast(std::string& text, int root) const {
  size_t length = text.size();
  broadcast(length, root);
  text.resize(length);
  broadcast_bytes(std::as_writable_bytes(std::span(text)), root);
}

}  // namespace lockstep
