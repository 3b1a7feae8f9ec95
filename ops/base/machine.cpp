#include "ops/base/machine.h"

#include <sched.h>
#include <sys/resource.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <fstream>
#include <limits>
#include <vector>

#include "ops/base/text.h"

namespace lockstep {
namespace {

// The rest of the first line of a file that starts with `prefix`.
std::string line_after(const std::string& path, std::string_view prefix) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (line.starts_with(prefix)) return line.substr(prefix.size());
  }
  return {};
}

Index number_after(const std::string& path, std::string_view prefix) {
  return std::strtoll(line_after(path, prefix).c_str(), nullptr, 10);
}

// The folders of this process's control groups and of their parents, whose limits hold too.
std::vector<std::string> control_groups() {
  std::vector<std::string> folders;
  std::ifstream file("/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = split(line, ':');
    if (fields.size() < 3) continue;
    std::string folder = "/sys/fs/cgroup/" + fields[1];
    for (const std::string& part : split(fields[2], '/')) {
      folders.push_back(folder.append(part).append("/"));
    }
  }
  return folders;
}

}  // namespace

CoreSet allowed_cores() {
  cpu_set_t mask;
  CoreSet cores;
  if (sched_getaffinity(0, sizeof(mask), &mask) != 0) return cores.set(0);
  for (size_t core = 0; core < cores.size(); ++core) cores[core] = CPU_ISSET(core, &mask);
  return cores;
}

int thread_share(const CoreSet& mine, std::span<const CoreSet> on_node) {
  const Index sharing = std::count_if(on_node.begin(), on_node.end(),
                                      [&](const CoreSet& other) { return (mine & other).any(); });
  return std::max(1, static_cast<int>(mine.count() / std::max<Index>(1, sharing)));
}

int core_quota() {
  Index cores = std::numeric_limits<int>::max();
  for (const std::string& group : control_groups()) {
    Index quota = number_after(group + "cpu.cfs_quota_us", "");
    Index period = number_after(group + "cpu.cfs_period_us", "");
    if (period == 0) std::ifstream(group + "cpu.max") >> quota >> period;
    if (quota > 0 && period > 0) cores = std::min(cores, ceil_div(quota, period));
  }
  return static_cast<int>(cores);
}

HostMemory available_host_memory() {
  Index shared = 1024 * number_after("/proc/meminfo", "MemAvailable:");
  if (shared == 0) shared = sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const std::string& group : control_groups()) {
    // The group's cache of files does not count, since the kernel drops it on demand.
    Index used = 0;
    for (const char* kind : {"anon ", "shmem ", "total_rss "})
      used += number_after(group + "memory.stat", kind);
    for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
      const Index limit = number_after(group + file, "");
      if (limit > 0) shared = std::min(shared, limit - used);
    }
  }
  Index own = std::numeric_limits<Index>::max();
  for (const auto& [resource, taken] :
       {std::pair(RLIMIT_AS, "VmSize:"), {RLIMIT_DATA, "VmData:"}}) {
    if (rlimit limit{}; getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
      own = std::min(own, static_cast<Index>(limit.rlim_cur) -
                              1024 * number_after("/proc/self/status", taken));
  }
  return {std::max<Index>(shared, 0), std::max<Index>(own, 0)};
}

Index available_host_bytes() {
  const HostMemory memory = available_host_memory();
  return std::min(memory.shared, memory.own);
}

Index resident_bytes() { return 1024 * number_after("/proc/self/status", "VmRSS:"); }

std::string host_name() {
  std::array<char, 256> name{};
  return gethostname(name.data(), name.size() - 1) == 0 ? name.data() : "unknown";
}

std::string processor_name() {
  const std::string line = line_after("/proc/cpuinfo", "model name");
  return line.empty() ? "CPU" : std::string(trim(line.substr(line.find(':') + 1)));
}

}  // namespace lockstep
