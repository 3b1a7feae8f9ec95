#include "src/together.h"

#include <algorithm>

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
    work();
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

}  // namespace

void together(const World& world, const std::function<void()>& work) {
  share_outcome(world, work, true);
}

void by_leader(const World& world, const std::function<void()>& work) {
  share_outcome(
      world, world.is_leader() ? work : [] {}, false);
}

ExitStatus abort_on_lone_failure(const World& world, const std::function<ExitStatus()>& work) {
  try {
    return work();
  } catch (const SharedError&) {
    throw;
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
