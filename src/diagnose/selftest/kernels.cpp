#include <cmath>

#include "ops/base/clock.h"
#include "src/diagnose/selftest/checks.h"
#include "src/diagnose/selftest/trials.h"

namespace lockstep::selftest {
namespace {

// Around the sizes of warps and blocks, and past the 65,535 at which a grid's rows would end. Rows
// of a multiple of 8 values take the kernels with fixed types, and the others the general ones.
constexpr std::array<std::pair<Index, Index>, 9> kShapes{{{1, 1},
                                                          {31, 33},
                                                          {32, 32},
                                                          {33, 31},
                                                          {256, 1000},
                                                          {1000, 256},
                                                          {3, 20001},
                                                          {2, 16456},
                                                          {65537, 2}}};

using Results = std::vector<std::vector<float>>;

Results results_of(const Trial& trial, Stream& stream) {
  stream.run(trial.op);
  for (const Op& op : trial.afterwards) stream.run(op);
  Results results;
  for (const ConstTensor& result : trial.results) results.push_back(read_back(stream, result));
  double total = 0;
  if (trial.total != nullptr) stream.copy({trial.total, 1}, std::span(&total, 1));
  stream.synchronize();
  results.push_back({static_cast<float>(total)});
  return results;
}

Results results_on(Device& device, const KernelCheck& check, Index rows, Index columns) {
  Workbench bench(device, rows, columns, check.type);
  return results_of(check.prepare(bench), bench.stream());
}

void compare(const Results& found, const Results& expected, Finding& finding) {
  for (size_t array = 0; array < found.size(); ++array) {
    double largest = 1e-30;
    for (const double value : expected[array]) largest = std::max(largest, std::abs(value));
    for (size_t i = 0; i < found[array].size(); ++i) {
      finding.add_case(std::abs(found[array][i] - expected[array][i]) / largest);
    }
  }
}

// Where the arithmetic may differ at all, a 16-bit result may round the other way, and so may a
// value on the way to it.
double tolerance_of(const KernelCheck& check) {
  if (check.tolerance == 0 || check.type == DType::kFp32) return check.tolerance;
  return check.type == DType::kBf16 ? 0x1p-6 : 0x1p-9;
}

double bandwidth(Device& device, const KernelCheck& check, Index values) {
  constexpr Index kColumns = 1024;
  const int repeats = device.is_host() ? 2 : 20;
  if (Workbench small(device, 1, 1); check.prepare(small).bytes_per_value == 0) return 0;
  Workbench bench(device, ceil_div(values, kColumns), kColumns);
  const Trial trial = check.prepare(bench);
  bench.stream().run(trial.op);
  bench.stream().synchronize();
  const double start = now();
  for (int i = 0; i < repeats; ++i) bench.stream().run(trial.op);
  bench.stream().synchronize();
  return trial.bytes_per_value * static_cast<double>(repeats * bench.rows * kColumns) /
         (now() - start);
}

// Calls examine(check, finding) for those that are wanted and that the device can run.
void run_checks(const Checks& checks, const Device& device, const Prefixes& only,
                const OnFinding& report,
                const std::function<void(const KernelCheck&, Finding&)>& examine) {
  for (const KernelCheck& check : checks) {
    const auto starts_name = [&](const std::string& prefix) {
      return check.name.starts_with(prefix);
    };
    if (!only.empty() && std::ranges::none_of(only, starts_name)) continue;
    Finding finding{.name = check.name, .allowed = tolerance_of(check)};
    if (device.is_host() || device.multiplies(check.type)) {
      examine(check, finding);
    } else {
      finding.name += " (not here)";
    }
    report(finding);
  }
}

}  // namespace

void check_libraries(Device& device, const Prefixes& only, const OnFinding& report) {
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  run_checks(library_checks(), device, only, report,
             [&](const KernelCheck& check, Finding& finding) {
               Workbench bench(device, 1, 1, check.type);
               const Trial trial = check.prepare(bench);
               for (const PlanCheck& plan : device.adopt_plans({&trial.op, 1})) {
                 if (plan.is_wrong) finding.add_case(std::numeric_limits<double>::infinity());
                 if (!plan.fault.empty())
                   finding.remark = "the fallback path is taken: " + plan.fault;
               }
               const Results found = results_of(trial, bench.stream());
               const PlainCpuKernels plain;
               compare(found, results_on(*cpu, check, 1, 1), finding);
             });
}

void check_kernels(Device& device, Index timed_values, const Prefixes& only,
                   const OnFinding& report) {
  const std::unique_ptr<Device> cpu = make_cpu_device(1);
  run_checks(kernel_checks(), device, only, report,
             [&](const KernelCheck& check, Finding& finding) {
               for (const auto& [rows, columns] : kShapes) {
                 const Results found = results_on(device, check, rows, columns);
                 const PlainCpuKernels plain;
                 compare(found, results_on(*cpu, check, rows, columns), finding);
               }
               if (timed_values == 0) return;
               if (check.type == DType::kFp32)
                 finding.bytes_per_second = bandwidth(device, check, timed_values);
               if (device.is_host()) return;
               constexpr Index kSide = 3000;  // More than one turn of a grid-stride loop.
               compare(results_on(device, check, kSide, kSide),
                       results_on(*cpu, check, kSide, kSide), finding);
             });
}

}  // namespace lockstep::selftest
