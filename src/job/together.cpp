#include "src/job/together.h"

#include <algorithm>
#include <thread>

namespace lockstep {

Error current_error() {
  try {
    throw;
  } catch (const Error& error) {
    return error;
  } catch (const std::bad_alloc&) {
    return {ExitStatus::kFailed, "out of host memory."};
  } catch (const std::exception& error) {
    return {ExitStatus::kFailed, error.what()};
  }
}

std::string rank_name(const World& world, int rank) {
  return fmt::format("rank {} ({})", rank, world.host(rank));
}

namespace {

void share_outcome(const World& world, const std::function<void()>& work, bool name_rank) {
  ExitStatus status = ExitStatus::kDone;
  std::string message;
  try {
    world.while_busy(work);
  } catch (const std::exception&) {
    const Error error = current_error();
    status = error.status();
    message = error.what();
  }
  const std::vector<ExitStatus> all = world.gather(status);
  const auto failed = [](ExitStatus other) { return other != ExitStatus::kDone; };
  const auto first = std::find_if(all.begin(), all.end(), failed);
  if (first == all.end()) return;
  const int culprit = static_cast<int>(first - all.begin());
  world.broadcast(message, culprit);
  if (name_rank && !std::all_of(all.begin(), all.end(), failed)) {
    message = fmt::format("{}: {}", rank_name(world, culprit), message);
  }
  throw SharedError(*first, message);
}

// All that wait time out together, so the first of those that answer speaks for them.
void report_stall(const World& world, const TimedOut& error) {
  constexpr size_t kMostNamed = 8;
  const std::vector<int> silent = world.unresponsive_ranks();
  if (std::ranges::lower_bound(silent, world.rank()) - silent.begin() < world.rank())
    std::this_thread::sleep_for(std::chrono::seconds(3));
  std::vector<std::string> names;
  for (size_t i = 0; i < std::min(silent.size(), kMostNamed); ++i)
    names.push_back(rank_name(world, silent[i]));
  if (silent.size() > kMostNamed)
    names.push_back(fmt::format("{} more", silent.size() - kMostNamed));
  const std::string me = rank_name(world, world.rank());
  const std::string verdict =
      silent.empty() ? ""
      : silent.size() > 1 && std::ssize(silent) + 1 == world.size()
          ? me + " seems to be cut off: no other rank answers. "
          : fmt::format("no answer from {}: stopped, cut off or very slow. ", join(names, ", "));
  print_error(fmt::format("{}{} {}", verdict, me, error.what()));
}

}  // namespace

void together(const World& world, const std::function<void()>& work) {
  share_outcome(world, work, true);
}

void by_leader(const World& world, const std::function<void()>& work) {
  share_outcome(
      world, world.is_leader() ? work : [] {}, false);
}

void check_same(const World& world, const std::map<std::string, std::string>& values) {
  std::vector<std::string> mine;
  mine.reserve(values.size());
  for (const auto& [name, value] : values)
    mine.push_back(fmt::format("{} is {}", name, value.empty() ? "not set" : value));
  std::string text = join(mine, std::string(1, '\0'));
  world.broadcast(text);
  const std::vector<std::string> leaders = split(text, '\0');
  together(world, [&] {
    const auto [own, theirs] = std::ranges::mismatch(mine, leaders);
    if (own == mine.end() && theirs == leaders.end()) return;
    refuse("{}, but on {} {}. All ranks must have the same.",
           own == mine.end() ? "something is missing" : *own, rank_name(world, 0),
           theirs == leaders.end() ? "there is none" : *theirs);
  });
}

ExitStatus abort_on_lone_failure(const World& world, const std::function<ExitStatus()>& work) {
  try {
    return work();
  } catch (const SharedError&) {
    throw;
  } catch (const TimedOut& error) {
    report_stall(world, error);
    world.abort(error.status());
  } catch (const std::exception&) {
    const Error error = current_error();
    print_error((world.size() > 1 ? rank_name(world, world.rank()) + ": " : "") + error.what());
    world.abort(error.status());
  }
}

void print_error(std::string_view message) {
  std::fputs(fmt::format("lockstep: error: {}\n", message).c_str(), stderr);
}

void say(const World& world, std::string_view line) {
  if (world.is_leader()) std::fputs(fmt::format("{}\n", line).c_str(), stderr);
}

void note(const World& world, std::string_view text) {
  say(world, fmt::format("lockstep: note: {}", text));
}

}  // namespace lockstep
