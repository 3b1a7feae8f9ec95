#pragma once

#include <bitset>
#include <span>
#include <string>

#include "ops/base/types.h"

// What the operating system lets this process use.
namespace lockstep {

using CoreSet = std::bitset<1024>;

CoreSet allowed_cores();

// A fair share of `mine` when the ranks of this node, this one included, may use `on_node`.
int thread_share(const CoreSet& mine, std::span<const CoreSet> on_node);

// The number of cores' worth of time that the control group grants, rounded up.
int core_quota();

// The bytes that are left to this process.
struct HostMemory {
  Index shared;  // By the machine and the control group, which other ranks draw on too.
  Index own;     // By its resource limits.
};

HostMemory available_host_memory();
Index available_host_bytes();  // The lesser of the two.
Index resident_bytes();

std::string host_name();
std::string processor_name();

}  // namespace lockstep
