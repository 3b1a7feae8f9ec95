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

// The least of the free memory and what the control group and the resource limits leave.
Index available_host_bytes();

std::string host_name();
std::string processor_name();

}  // namespace lockstep
