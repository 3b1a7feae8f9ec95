#include "collectives/transports/mpi.h"

#include <sys/statvfs.h>

#include <cstring>
#include <mutex>

#include "collectives/native.h"
#include "ops/base/deadline.h"

namespace lockstep::mpi {
namespace {

// MPI_Request is a pointer in Open MPI, and an int in MPICH.
using RequestBits = std::conditional_t<std::is_pointer_v<MPI_Request>, std::uintptr_t, unsigned>;

bool is_complete(MPI_Request request) {
  int done = 0;
  check(MPI_Test(&request, &done, MPI_STATUS_IGNORE), "MPI_Test");
  return done != 0;
}

// A copy of a communicator that reports errors instead of aborting. MPI_Finalize frees it.
MPI_Comm duplicate(MPI_Comm communicator, const Timeout& timeout) {
  MPI_Comm copy = MPI_COMM_NULL;
  MPI_Request request = MPI_REQUEST_NULL;
  check(MPI_Comm_idup(communicator, &copy, &request), "MPI_Comm_idup");
  for (Watchdog watchdog(timeout); !is_complete(request);)
    watchdog.idle([] { return "the other ranks"; });
  check(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return copy;
}

// This takes the blocking call, since Open MPI tunes only that one.
class MpiAllreduce : public NativeAllreduce {
 public:
  MpiAllreduce(const ProcessGroup& group, MPI_Comm communicator)
      : NativeAllreduce(group.size()), communicator_(communicator), deadline_(group.timeout()) {}

 private:
  void launch(const Reduction& reduction) override {
    constexpr Index kLargestCount = Index{1} << 28;
    const bool in_place = reduction.input.data() == reduction.output.data();
    for_each_piece(std::ssize(reduction.output), kLargestCount, [&](Range piece) {
      deadline_.guard("MPI_Allreduce", [&] {
        check(MPI_Allreduce(in_place ? MPI_IN_PLACE : &reduction.input[piece.begin],
                            &reduction.output[piece.begin], static_cast<int>(piece.size()),
                            MPI_FLOAT, MPI_SUM, communicator_),
              "MPI_Allreduce");
      });
    });
  }

  MPI_Comm communicator_;
  Deadline deadline_;
};

class MpiNetwork : public Network {
 public:
  explicit MpiNetwork(MPI_Comm communicator) : communicator_(communicator) {
    MPI_Comm machine = MPI_COMM_NULL;
    check(MPI_Comm_split_type(communicator, MPI_COMM_TYPE_SHARED, 0, MPI_INFO_NULL, &machine),
          "MPI_Comm_split_type");
    check(MPI_Comm_rank(communicator, &first_on_machine_), "MPI_Comm_rank");
    check(MPI_Bcast(&first_on_machine_, 1, MPI_INT, 0, machine), "MPI_Bcast");
    MPI_Comm_free(&machine);
  }

  std::string name() const override { return "MPI"; }
  std::string machine() const override { return std::to_string(first_on_machine_); }

  Request send(int peer, int tag, ConstBytes bytes) override {
    return post(MPI_Isend, "MPI_Isend", peer, tag, bytes);
  }
  Request receive(int peer, int tag, Bytes bytes) override {
    return post(MPI_Irecv, "MPI_Irecv", peer, tag, bytes);
  }
  bool test(Request request) override {
    const std::lock_guard lock(mutex_);
    return is_complete(std::bit_cast<MPI_Request>(static_cast<RequestBits>(request)));
  }

  // Over TCP, Open MPI sends a message of 64 KiB or more only once the receiver has answered. That
  // answer waits for the receiver's next poll, and then behind its own data, so that the two
  // directions of a link take turns.
  Index eager_limit() const override { return Index{63} << 10; }

  std::unique_ptr<Allreduce> make_allreduce(const ProcessGroup& group) override {
    return std::make_unique<MpiAllreduce>(group, communicator_of(group));
  }

  // The memory lasts until MPI_Finalize.
  std::vector<Bytes> share_memory(const ProcessGroup& group, Index bytes_each) override {
    constexpr Index kPage = 4096;
    // MPI would leave the other ranks waiting if the first found no room, so ask beforehand.
    struct statvfs shm {};
    bool fits = statvfs("/dev/shm", &shm) == 0 &&
                static_cast<Index>(shm.f_bavail * shm.f_frsize) > 2 * bytes_each * group.size();
    group.broadcast(fits);
    if (!fits) return {};
    MPI_Comm communicator = communicator_of(group);
    MPI_Win window = MPI_WIN_NULL;
    void* base = nullptr;
    Deadline(group.timeout()).guard("MPI_Win_allocate_shared", [&] {
      check(MPI_Win_allocate_shared(round_up(bytes_each, kPage) + kPage, 1, MPI_INFO_NULL,
                                    communicator, &base, &window),
            "MPI_Win_allocate_shared");
    });
    std::vector<Bytes> parts;
    for (int rank = 0; rank < group.size(); ++rank) {
      MPI_Aint size = 0;
      int unit = 0;
      check(MPI_Win_shared_query(window, rank, &size, &unit, &base), "MPI_Win_shared_query");
      auto available = static_cast<size_t>(size);
      parts.emplace_back(static_cast<std::byte*>(std::align(kPage, bytes_each, base, available)),
                         bytes_each);
    }
    std::memset(parts[group.rank()].data(), 0, bytes_each);  // Also puts the pages near this rank.
    group.barrier();
    return parts;
  }

 private:
  template <class Call, class Span>
  Request post(const Call& call, const char* name, int peer, int tag, Span bytes) {
    const std::lock_guard lock(mutex_);
    MPI_Request request = MPI_REQUEST_NULL;
    check(call(bytes.data(), static_cast<int>(bytes.size()), MPI_BYTE, peer, tag, communicator_,
               &request),
          name);
    return std::bit_cast<RequestBits>(request);
  }

  MPI_Comm communicator_of(const ProcessGroup& group) const {
    MPI_Group all = MPI_GROUP_NULL;
    MPI_Group some = MPI_GROUP_NULL;
    MPI_Comm made = MPI_COMM_NULL;
    check(MPI_Comm_group(communicator_, &all), "MPI_Comm_group");
    check(MPI_Group_incl(all, group.size(), group.members().data(), &some), "MPI_Group_incl");
    constexpr int kTag = 15;  // No message has it: the first channel uses only two of its tags.
    group.barrier();          // Unlike the call below, it names a rank that does not come.
    Deadline(group.timeout()).guard("MPI_Comm_create_group", [&] {
      check(MPI_Comm_create_group(communicator_, some, kTag, &made), "MPI_Comm_create_group");
    });
    MPI_Group_free(&all);
    MPI_Group_free(&some);
    return made;
  }

  MPI_Comm communicator_;
  int first_on_machine_ = 0;
  std::mutex mutex_;  // MPI was only asked for MPI_THREAD_SERIALIZED.
};

}  // namespace

void check(int status, const char* call) {
  if (status == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text{};
  int length = 0;
  MPI_Error_string(status, text.data(), &length);
  throw MpiError(ExitStatus::kFailed, fmt::format("{} failed: {}", call, text.data()));
}

ProcessGroup make_group(MPI_Comm communicator, const Timeout& timeout, std::string node_label) {
  int rank = 0;
  int size = 0;
  check(MPI_Comm_rank(communicator, &rank), "MPI_Comm_rank");
  check(MPI_Comm_size(communicator, &size), "MPI_Comm_size");
  return {std::make_shared<MpiNetwork>(duplicate(communicator, timeout)), rank, size, timeout,
          std::move(node_label)};
}

}  // namespace lockstep::mpi
