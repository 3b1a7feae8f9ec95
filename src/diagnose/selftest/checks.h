#pragma once

#include <functional>

#include "src/job/hardware.h"

namespace lockstep::selftest {

// One rank's result of one check.
struct Finding {
  std::string name;
  double error = 0;  // The worst of its cases. NaN fails.
  double allowed = 0;
  double bytes_per_second = 0;  // 0: not measured.
  std::string remark;

  void add_case(double case_error) {
    error = case_error <= error || error != error ? error : case_error;
  }
  bool holds() const { return error <= allowed; }
};

// Gets each finding as soon as its check ends, so that a later check that hangs cannot hide it.
using OnFinding = std::function<void(const Finding&)>;

// These take the checks whose names start with one of `only`, or with none all. They do not
// communicate.
using Prefixes = std::vector<std::string>;

// Runs each op on the device and on the CPU's plainest kernels. Times those that memory limits on
// arrays of `timed_values`, unless that is 0.
void check_kernels(Device& device, Index timed_values, const Prefixes& only,
                   const OnFinding& report);
// Likewise through the plans of the device's libraries. A wrong plan fails, and a missing one gets
// a remark.
void check_libraries(Device& device, const Prefixes& only, const OnFinding& report);

// Every rank calls these.
void check_collectives(const Job& job, const Hardware& hardware, Index longest,
                       const OnFinding& report);
void check_training(const Job& job, const Hardware& hardware, const OnFinding& report);

}  // namespace lockstep::selftest
