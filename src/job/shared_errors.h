#pragma once

#include <functional>
#include <map>
#include <string>

#include "ops/base/error.h"
#include "src/job/job.h"
#include "src/job/terminal.h"

// How ranks fail and print together, so that the user sees each message once.
namespace lockstep {

// Thrown on all ranks at once, so that one prints it and all leave in order. Any other exception
// is one rank's alone, and aborts the job.
class SharedError : public Error {
 public:
  using Error::Error;
};

// Every rank runs `work`, which must not communicate. If it throws on any, all get a SharedError.
void run_and_share_errors(const Job& job, const std::function<void()>& work);

// Like `run_and_share_errors`, for work that returns a value.
template <class Work>
auto get_and_share_errors(const Job& job, const Work& work) {
  std::optional<decltype(work())> result;
  run_and_share_errors(job, [&] { result.emplace(work()); });
  return std::move(*result);
}

// Like `run_and_share_errors`, but only the leader (rank 0) runs `work`.
void run_on_leader(const Job& job, const std::function<void()>& work);

// Refuses values that are not the same on all ranks, by their name.
void check_same(const Job& job, const std::map<std::string, std::string>& values);

// Runs `work`, and if it fails on this rank alone, says so and ends the whole job. Nothing that
// was made before the call is torn down, which could wait for ranks that will never answer.
ExitStatus abort_on_lone_failure(const Job& job, const std::function<ExitStatus()>& work);

void print_error(std::string_view message);

// The libraries know nothing of flags, so this adds the flag that may help to their messages.
std::string with_advice(const Error& error);

// The exception being handled, as an Error with that advice.
Error current_error();

// The same, for the record. A time-out or an error of the network counts as a lost rank.
Failure current_failure();

std::string rank_name(const Job& job, int rank);  // rank 3 (node07)
std::string list_ranks(const std::vector<int>& ranks,
                       const std::function<std::string(int)>& name_of);

// A line on standard error, printed by the leader alone.
void say(const Job& job, std::string_view line);
void note(const Job& job, std::string_view text);

}  // namespace lockstep
