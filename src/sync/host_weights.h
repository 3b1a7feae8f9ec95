#pragma once

#include "collectives/outer/layout.h"
#include "src/sync/worker.h"

namespace lockstep {

// The tensors that local steps average: all but the frozen ones, in the model's order.
std::vector<outer::TensorInfo> averaged_tensors(const Parameters& parameters);

// Moves those between a worker's devices and one array in the host memory of its first rank, a
// piece at a time. All ranks of the worker call each function, and only the first one's arrays
// count.
class HostWeights {
 public:
  // The context is that of the job.
  HostWeights(const SyncContext& context, ProcessGroup worker);

  void read(Floats all);
  void write(ConstFloats all);
  // Lets `visit` change the values, which start at index `first` of the array.
  using Visit = std::function<void(Index first, Floats values)>;
  void change(const Visit& visit) { walk(true, true, visit); }

  // Lists such an array as FOLDER/dense_1/weight and so on.
  void add_to(StateDict& state, const std::string& folder, Floats all) const;

 private:
  void walk(bool reads, bool writes, const Visit& visit);
  void gather(const StateTensor& tensor, Range piece, Floats out) const;

  const SyncContext& context_;
  ProcessGroup worker_;
  int first_rank_;  // Of the job.
  StateDict tensors_;
  HostBuffer<float> piece_;
};

}  // namespace lockstep
