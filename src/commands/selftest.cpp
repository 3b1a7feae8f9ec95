#include "src/commands/command.h"
#include "src/diagnose/selftest/checks.h"

namespace lockstep {
namespace {

using selftest::Finding;

// Prints the worst that any rank found, and returns the number of checks that failed.
int print_findings(const Job& job, std::string_view title, const std::vector<Finding>& findings) {
  if (findings.empty()) return 0;
  const bool timed = findings.front().bytes_per_second > 0;
  std::string table =
      fmt::format("\n{:<32}{:>9}{:>9}{}\n", title, "error", "allowed",
                  timed ? fmt::format("     GB/s{:>11}",
                                      findings.front().name == "copy" ? "of a copy" : "of first")
                        : "");
  int failed = 0;
  for (const Finding& mine : findings) {
    Finding worst = mine;
    std::string verdict = "ok";
    const std::vector<double> errors = job.gather(mine.error);
    for (int rank = job.size() - 1; rank >= 0; --rank) {
      worst.add_case(errors[rank]);
      if (!(errors[rank] <= mine.allowed)) verdict = "FAILED on " + rank_name(job, rank);
    }
    const std::vector<std::string> remarks = job.gather(mine.remark);
    if (const std::string remark = std::ranges::max(remarks); !remark.empty())
      verdict += "; " + remark;
    const std::vector<double> rates = job.gather(mine.bytes_per_second);
    const std::string speed =
        mine.bytes_per_second == 0
            ? ""
            : fmt::format("{:>9.1f}{:>10.0f}%", std::ranges::min(rates) / 1e9,
                          100 * mine.bytes_per_second / findings.front().bytes_per_second);
    table += fmt::format("{:<32}{:>9.2g}{:>9.2g}{:<{}}  {}\n", mine.name, worst.error, mine.allowed,
                         speed, timed ? 20 : 0, verdict);
    failed += worst.holds() ? 0 : 1;
  }
  if (job.is_leader()) fmt::print("{}", table);
  std::fflush(stdout);
  return failed;
}

}  // namespace

ExitStatus run_selftest(Job& job, CommandLine& flags) {
  HardwareSettings settings;
  Index timed_mib = -1;
  selftest::Prefixes only;
  flags.add("timed-mib", cli::whole(timed_mib, 0, 4096), "",
            "The size of the arrays on which kernels are timed; 0 times none. Default: 256 on a "
            "GPU, 32 on a CPU.");
  flags.add("only", cli::list(only, "NAMES"), "",
            "Check only the kernels and library plans whose names start with one of these. "
            "The names allreduce and training choose those parts.");
  add_hardware_flags(flags, settings);
  flags.parse(
      "lockstep selftest [FLAGS]\n\n"
      "Checks every kernel against the CPU's plainest one, every collective, and that a short "
      "run\n"
      "repeats. Run it first on a new cluster, with the ranks that you will train on.",
      "  mpirun -np 4 lockstep selftest\n  srun --mpi=pmix lockstep selftest --device cuda\n");

  const Hardware hardware = open_hardware(job, settings);
  print_ranks(job, hardware);
  if (timed_mib < 0) timed_mib = hardware.device->is_host() ? 32 : 256;
  // Unless it is told to be quick, long enough for several segments to be under way at once.
  const Index longest = timed_mib == 0 ? 70001 : (timed_mib << 18) / 7 + 1;
  return abort_on_lone_failure(job, [&] {
    const auto kernels = selftest::check_kernels(*hardware.device, timed_mib << 18, only);
    int failed = print_findings(job, "kernel", kernels);
    const auto libraries = selftest::check_libraries(*hardware.device, only);
    failed += print_findings(job, "library", libraries);
    const auto wants = [&](const char* part) {
      return only.empty() || std::ranges::count(only, part) > 0;
    };
    if (kernels.empty() && libraries.empty() && !wants("allreduce") && !wants("training"))
      throw SharedError(ExitStatus::kBadInput, "--only: no check has such a name.");
    if (wants("allreduce"))
      failed +=
          print_findings(job, "allreduce", selftest::check_collectives(job, hardware, longest));
    if (wants("training"))
      failed += print_findings(job, "training", selftest::check_training(job, hardware));
    if (failed > 0) throw SharedError(ExitStatus::kFailed, count_of(failed, "check") + " failed.");
    if (job.is_leader()) fmt::print("\nAll checks hold.\n");
    return ExitStatus::kDone;
  });
}

}  // namespace lockstep
