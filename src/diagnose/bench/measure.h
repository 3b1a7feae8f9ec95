#pragma once

#include "src/job/hardware.h"

namespace lockstep::bench {

struct Plan {
  std::vector<Index> sizes;  // In bytes of fp32.
  std::vector<Algorithm> algorithms;
  std::vector<Codec> codecs;
  double seconds_each = 0;
};

struct Result {
  Index bytes = 0;
  std::string name;  // Of the algorithm, or of the library's call.
  Algorithm algorithm = Algorithm::kAuto;
  Codec codec = Codec::kFp32;
  double seconds = 0;        // The median, of the slowest rank.
  double speed_up = 1;       // Over the first result of its size: the library's, in fp32.
  double bus_bandwidth = 0;  // As nccl-tests has it: the rate of a link if a ring sent fp32.
  Index bytes_sent = 0;      // By the rank that sends most.
  double error = 0;
  bool is_allreduce = true;
};

// In seconds, from the leader to the farthest node and back. Every rank calls it.
double measure_round_trip(const Job& job);

// Every rank calls it, and gets the same results. Fails at a wrong sum.
void measure(const Job& job, const Hardware& hardware, const Plan& plan,
             const std::function<void(const Result&)>& report);

}  // namespace lockstep::bench
