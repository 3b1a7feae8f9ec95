#include "src/diagnose/bench/measure.h"

#include "ops/base/clock.h"
#include "src/diagnose/known_sum.h"
#include "src/job/shared_errors.h"

namespace lockstep::bench {
namespace {

struct Case {
  Result result;
  Method method;
  Communicator* communicator;
  Floats values;
  int repeats = 1;
  std::vector<double> times;
};

class Bench {
 public:
  Bench(const Job& job, const Hardware& hardware, const Plan& plan)
      : job_(job),
        hardware_(hardware),
        plan_(plan),
        stream_(hardware.device->make_stream()),
        own_(job, *hardware.device, hardware.backend),
        registered_(own_.register_buffer(std::ranges::max(plan.sizes) / 4)) {
    if (hardware.native_sum() == NativeSum::kNone) return;
    native_ = std::make_unique<Communicator>(job, *hardware.device, hardware.backend, true);
  }

  // The vectors must outlive a failure: freeing them would wait for a GPU that may be stuck.
  std::vector<Result> run(Index bytes) {
    KnownSum known(job_, *hardware_.device, *stream_, bytes / 4);
    std::vector<Result> results;
    abort_on_lone_failure(job_, [&] {
      results = check_and_time(known, bytes);
      return ExitStatus::kDone;
    });
    return results;
  }

 private:
  std::vector<Result> check_and_time(KnownSum& known, Index bytes) {
    constexpr int kRounds = 7;
    const Index length = bytes / 4;
    std::vector<Case> cases = cases_for(length, known.output());
    for (Case& one : cases) {
      one.result.error = known.error_of(*one.communicator, one.method, one.values);
      if (!(one.result.error <= known.allowed_error(one.method) * (length < 100 ? 10 : 1))) {
        throw SharedError(
            ExitStatus::kFailed,
            fmt::format("{} with {} gave a wrong sum of {} (error {:.2g}). Run lockstep selftest.",
                        one.result.name, name_in(kCodecs, one.method.codec),
                        count_of(length, "value"), one.result.error));
      }
      one.repeats =
          static_cast<int>(std::clamp(plan_.seconds_each / kRounds / time(one), 1.0, 1e5));
    }
    // In turns, so that a busy moment on the machine does not fall on one case alone.
    for (int round = 0; round < kRounds; ++round) {
      for (Case& one : cases) one.times.push_back(time(one));
    }
    std::vector<Result> results;
    for (Case& one : cases) {
      std::ranges::sort(one.times);
      Result& result = results.emplace_back(one.result);
      result.seconds = one.times[kRounds / 2];
      result.speed_up = results.front().seconds / result.seconds;
      result.bus_bandwidth = (result.is_allreduce ? 2.0 : 1.0) * (job_.size() - 1) / job_.size() *
                             static_cast<double>(bytes) / result.seconds;
      result.bytes_sent =
          std::ranges::max(job_.all_gather(one.communicator->bytes_to_send(one.method, length)));
    }
    return results;
  }

  std::vector<Case> cases_for(Index length, Floats ordinary) {
    std::vector<Case> cases;
    const auto add = [&](Algorithm asked, Codec codec) {
      Method method{asked, codec};
      if (objection_to(method, hardware_.native_sum())) return;
      method.algorithm = choose_algorithm(method, hardware_.topology, length).algorithm;
      if (asked == Algorithm::kNative) {
        const char* name = hardware_.device->is_host() ? "MPI_Allreduce" : "ncclAllReduce";
        cases.push_back({{4 * length, name, asked, codec}, method, native_.get(), ordinary});
      } else {
        cases.push_back({{4 * length, std::string(name_in(kAlgorithms, asked)), asked, codec},
                         method,
                         &own_,
                         registered_.empty() ? ordinary : registered_.first(length)});
      }
    };
    add(Algorithm::kNative, Codec::kFp32);
    for (const Codec codec : plan_.codecs) {
      if (codec != Codec::kFp32) add(Algorithm::kNative, codec);
      for (const Algorithm algorithm : plan_.algorithms) {
        if (algorithm != Algorithm::kNative &&
            !(algorithm == Algorithm::kHierarchical && is_flat()))
          add(algorithm, codec);
      }
    }
    // The two halves of a step under --partition, which stay inside a node.
    if (job_.topology().nodes() == 1 &&
        std::ranges::count(plan_.algorithms, Algorithm::kDirect) > 0 &&
        std::ranges::count(plan_.codecs, Codec::kFp32) > 0) {
      Method method = scatter_with(Codec::kFp32, job_, *hardware_.device);
      for (const char* name : {"reduce_scatter", "all_gather"}) {
        cases.push_back(
            {{.bytes = 4 * length, .name = name, .is_allreduce = false}, method, &own_, ordinary});
        method.collective = Collective::kAllGather;
      }
    }
    if (cases.empty())
      throw SharedError(ExitStatus::kBadInput, "--allreduce and --codec leave nothing to time.");
    return cases;
  }

  // Then `hierarchical` is another algorithm by another name.
  bool is_flat() const {
    return job_.topology().nodes() == 1 || job_.topology().nodes() == job_.size();
  }

  // In place, as training does it.
  double time(const Case& one) {
    stream_->synchronize();
    job_.barrier();
    const double start = now();
    for (int i = 0; i < one.repeats; ++i) {
      one.communicator->allreduce({one.method, one.values, one.values, Key(1)}, *stream_).wait();
    }
    stream_->synchronize();
    return std::ranges::max(job_.all_gather((now() - start) / one.repeats));
  }

  const Job& job_;
  const Hardware& hardware_;
  const Plan& plan_;
  std::unique_ptr<Stream> stream_;
  Communicator own_;
  std::unique_ptr<Communicator> native_;
  Floats registered_;
};

}  // namespace

double measure_round_trip(const Job& job) {
  constexpr int kTrips = 5;
  double longest = 0;
  for (int peer = 1; peer < job.size(); ++peer) {
    if (peer > 1 && job.topology().local_rank(peer) > 0) continue;
    std::array<double, kTrips> times{};
    std::array<std::byte, 1> ball{};
    for (double& time : times) {
      const double start = now();
      job.send(ball, 0, peer);
      job.send(ball, peer, 0);
      time = now() - start;
    }
    std::ranges::sort(times);
    longest = std::max(longest, times[kTrips / 2]);
  }
  job.broadcast(longest);
  return longest;
}

void measure(const Job& job, const Hardware& hardware, const Plan& plan,
             const std::function<void(const Result&)>& report) {
  run_and_share_errors(job, [&] {
    const Index sharing = hardware.device->is_host() ? std::ssize(job.neighbours()) : 1;
    const Index largest = std::ranges::max(plan.sizes);
    if (3 * largest * sharing > hardware.device->available_bytes()) {
      refuse("--sizes: three vectors of {} for each rank do not fit in memory.",
             format_bytes(static_cast<double>(largest)));
    }
  });
  Bench bench(job, hardware, plan);
  abort_on_lone_failure(job, [&] {
    for (const Index size : plan.sizes) std::ranges::for_each(bench.run(size), report);
    return ExitStatus::kDone;
  });
}

}  // namespace lockstep::bench
