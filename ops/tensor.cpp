#include "ops/tensor.h"

#include "ops/base/error.h"

namespace lockstep {

void fail_tensor_check(const char* requirement) {
  fail("an op needs a tensor with {}. This is a fault in Lockstep; please report it.", requirement);
}

}  // namespace lockstep
