#include "src/job/shared_errors.h"

#include <algorithm>
#include <thread>

#include "collectives/transports/mpi.h"
#include "collectives/transports/nccl.h"

namespace lockstep {

std::string with_advice(const Error& error) {
  return fmt::format(
      "{}{}", error.what(),
      dynamic_cast<const TimedOut*>(&error)    ? " If that is only slow, raise --timeout."
      : dynamic_cast<const NcclError*>(&error) ? " --transport mpi does without NCCL."
                                               : "");
}

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return {error.status(), with_advice(error)};
  } catch (const std::bad_alloc&) {
    return {ExitStatus::kFailed, "out of host memory."};
  } catch (const std::exception& error) {
    return {ExitStatus::kFailed, error.what()};
  }
}

Failure current_failure() {
  try {
    throw;
  } catch (const Error& error) {
    return {with_advice(error), dynamic_cast<const TimedOut*>(&error) != nullptr ||
                                    dynamic_cast<const NcclError*>(&error) != nullptr ||
                                    dynamic_cast<const mpi::MpiError*>(&error) != nullptr};
  } catch (const std::exception&) {
    return {current_error().what()};
  }
}

std::string list_ranks(const std::vector<int>& ranks,
                       const std::function<std::string(int)>& name_of) {
  constexpr size_t kMostNamed = 8;
  std::vector<std::string> names(std::min(ranks.size(), kMostNamed));
  for (size_t i = 0; i < names.size(); ++i) names[i] = name_of(ranks[i]);
  if (ranks.size() > kMostNamed) names.push_back(fmt::format("{} more", ranks.size() - kMostNamed));
  return join(names, ", ");
}

std::string rank_name(const Job& job, int rank) {
  return fmt::format("rank {} ({})", rank, job.hosts()[rank]);
}

namespace {

void share_outcome(const Job& job, const std::function<void()>& work, bool name_rank) {
  ExitStatus status = ExitStatus::kDone;
  std::string message;
  try {
    job.while_busy(work);
  } catch (const std::exception&) {
    const Error error = current_error();
    status = error.status();
    message = error.what();
  }
  const std::vector<ExitStatus> all = job.all_gather(status);
  const auto failed = [](ExitStatus other) { return other != ExitStatus::kDone; };
  const auto first = std::find_if(all.begin(), all.end(), failed);
  if (first == all.end()) return;
  const int culprit = static_cast<int>(first - all.begin());
  job.broadcast(message, culprit);
  if (name_rank && !std::all_of(all.begin(), all.end(), failed)) {
    message = fmt::format("{}: {}", rank_name(job, culprit), message);
  }
  throw SharedError(*first, message);
}

// All that wait time out together, so the lowest rank that still answers reports for all.
void report_stall(const Job& job, const TimedOut& error) {
  const std::vector<int> silent = job.unresponsive_ranks();
  if (std::ranges::lower_bound(silent, job.rank()) - silent.begin() < job.rank())
    std::this_thread::sleep_for(std::chrono::seconds(3));
  const std::string names = list_ranks(silent, [&](int rank) { return rank_name(job, rank); });
  const std::string me = rank_name(job, job.rank());
  const std::string verdict =
      silent.empty() ? ""
      : silent.size() > 1 && std::ssize(silent) + 1 == job.size()
          ? me + " seems to be cut off: no other rank answers. "
          : fmt::format("no answer from {}: stopped, cut off or very slow. ", names);
  const Failure failure{fmt::format("{}{} {}", verdict, me, with_advice(error)), true, silent};
  print_error(failure.message);
  job.report(failure);
}

}  // namespace

void run_and_share_errors(const Job& job, const std::function<void()>& work) {
  share_outcome(job, work, true);
}

void run_on_leader(const Job& job, const std::function<void()>& work) {
  share_outcome(
      job, job.is_leader() ? work : [] {}, false);
}

void check_same(const Job& job, const std::map<std::string, std::string>& values) {
  std::vector<std::string> mine;
  mine.reserve(values.size());
  for (const auto& [name, value] : values)
    mine.push_back(fmt::format("{} is {}", name, value.empty() ? "not set" : value));
  std::string text = join(mine, std::string(1, '\0'));
  job.broadcast(text);
  const std::vector<std::string> leaders = split(text, '\0');
  run_and_share_errors(job, [&] {
    const auto [own, theirs] = std::ranges::mismatch(mine, leaders);
    if (own == mine.end() && theirs == leaders.end()) return;
    refuse("{}, but on {} {}. All ranks must have the same.",
           own == mine.end() ? "something is missing" : *own, rank_name(job, 0),
           theirs == leaders.end() ? "there is none" : *theirs);
  });
}

ExitStatus abort_on_lone_failure(const Job& job, const std::function<ExitStatus()>& work) {
  try {
    return work();
  } catch (const SharedError&) {
    throw;
  } catch (const TimedOut& error) {
    report_stall(job, error);
    Job::abort(error.status());
  } catch (const std::exception&) {
    Failure failure = current_failure();
    if (job.size() > 1) failure.message.insert(0, rank_name(job, job.rank()) + ": ");
    print_error(failure.message);
    job.report(failure);
    Job::abort(current_error().status());
  }
}

void print_error(std::string_view message) { print_err("lockstep: error: {}\n", message); }

void say(const Job& job, std::string_view line) {
  if (job.is_leader()) print_err("{}\n", line);
}

void note(const Job& job, std::string_view text) {
  say(job, fmt::format("lockstep: note: {}", text));
}

}  // namespace lockstep
