#pragma once

#include <set>

#include "ops/base/machine.h"
#include "ops/meta_device.h"
#include "src/data/task.h"
#include "src/job/job.h"

namespace lockstep {

// The bytes that a rank needs.
struct Footprint {
  // On its device.
  double weights = 0;
  double gradients = 0;
  double optimizer = 0;
  double activations = 0;  // With the batches, and what layers hold.
  double workspace = 0;    // With the padded copies of matrices.
  double exchange = 0;
  // On the host.
  double program = 0;  // What the process already holds: its code, and the data that it has read.
  double staging = 0;  // The buffers through which batches and messages reach the device.
  double outer_loop = 0;
  double save = 0;  // Only on the leader.

  double state() const { return weights + gradients + optimizer; }
  double on_device() const { return state() + activations + workspace + exchange; }
  double on_host() const { return program + staging + outer_loop + save; }
};

// Takes a model through passes on a meta device, to learn its memory and its ops at no cost.
struct MetaRun {
  MetaRun(Device& device, Model built, const Task& task, const Capacity& capacity,
          const std::set<PassShape>& passes);
  MetaRun(const MetaRun&) = delete;
  MetaRun& operator=(const MetaRun&) = delete;

  MetaDevice meta;
  std::unique_ptr<Stream> stream;
  Model model;
  Footprint footprint;  // It knows nothing of optimizers, exchanges and saves.
};

// The memory that the ranks of a job have left.
class MemoryBudget {
 public:
  // Every rank constructs it at the same time.
  MemoryBudget(const Job& job, const Device& device);

  // On a CPU the two are the same memory, and both give all of it.
  double device_need(const Footprint& footprint) const;
  double host_need(const Footprint& footprint) const;
  // The least that any rank has, which on the host includes what the process already holds.
  double device_supply(const Footprint& footprint) const;
  double host_supply(const Footprint& footprint) const;

  bool host_holds(const Footprint& footprint) const {
    return host_need(footprint) <= host_supply(footprint);
  }
  bool holds(const Footprint& footprint) const {
    return device_need(footprint) <= device_supply(footprint) && host_holds(footprint);
  }
  // Lines with the total of each kind of memory, and its parts.
  std::string describe(const Footprint& footprint, const std::string& of_activations) const;
  // The start of a refusal, for a footprint that it does not hold.
  std::string shortfall(const Footprint& footprint, const std::string& of_activations) const;

 private:
  struct OfRank {
    Index device;
    HostMemory host;
    Index neighbours;  // The ranks of its machine, itself included.
    bool is_near_leader;
  };

  bool is_host_;
  std::vector<OfRank> ranks_;
};

}  // namespace lockstep
