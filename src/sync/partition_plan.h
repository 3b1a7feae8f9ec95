#pragma once

#include "src/model/model.h"
#include "src/sync/worker.h"

namespace lockstep {

// Divides the model among the ranks of `rank`'s node, if they take the same steps. It needs no
// memory and does not communicate. The result is off on all ranks or on none.
Partition plan_partition(const Model& model, const Device& device, const ExchangePlan& plan,
                         const LocalStepSettings& local, const OptimizerSettings& optimizer,
                         int rank);

}  // namespace lockstep
