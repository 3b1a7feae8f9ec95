#pragma once

#include <functional>

#include "src/diagnose/selftest/workbench.h"

namespace lockstep::selftest {

struct Trial {
  Op op;
  std::vector<ConstTensor> results;
  // That it must move, in fp32. 0 if memory is not what limits it.
  double bytes_per_value = 0;
  const double* total = nullptr;  // A further result.
  std::vector<Op> afterwards;     // Make the results readable.
};

// The types that a check runs in, each with those before it. All kernels share their loads and
// stores, so only a few need fp16.
enum class Types { kFp32, kBf16, kFp16 };

struct KernelCheck {
  std::string name;
  double tolerance;  // As a share of the largest result.
  std::function<Trial(Workbench&)> prepare;
  Types types = Types::kBf16;
  DType type = DType::kFp32;  // Of the workbench. kernel_checks sets it.
};

using Checks = std::vector<KernelCheck>;

void add_row_checks(Checks& checks);
void add_norm_checks(Checks& checks);
void add_network_checks(Checks& checks);
void add_llama_checks(Checks& checks);

// A new op needs an entry here; a test sees to that.
Checks kernel_checks();
// Ops in the shapes and types that training gives to a GPU's libraries. Each has one fixed shape.
Checks library_checks();

}  // namespace lockstep::selftest
