#pragma once

#include <functional>
#include <map>
#include <string>

#include "collectives/world.h"
#include "ops/base/error.h"

// How ranks speak with one voice.
namespace lockstep {

// Thrown on all ranks at once, so that one prints it and all leave in order. Any other exception
// is one rank's alone, and aborts the job.
class SharedError : public Error {
 public:
  using Error::Error;
};

// Every rank runs `work`, which must not communicate. If it throws on any, all get a SharedError.
void together(const World& world, const std::function<void()>& work);

// As `together`, for work that the leader does for all.
void by_leader(const World& world, const std::function<void()>& work);

// Refuses values that are not the same on all ranks, by their name.
void check_same(const World& world, const std::map<std::string, std::string>& values);

// Runs `work`, and if it fails on this rank alone, says so and ends the whole job. Nothing that
// was made before the call is torn down, which could wait for ranks that will never answer.
ExitStatus abort_on_lone_failure(const World& world, const std::function<ExitStatus()>& work);

void print_error(std::string_view message);

// The exception being handled, as an Error.
Error current_error();

std::string rank_name(const World& world, int rank);  // rank 3 (node07)

// A line on standard error, printed by the leader alone.
void say(const World& world, std::string_view line);
void note(const World& world, std::string_view text);

}  // namespace lockstep
