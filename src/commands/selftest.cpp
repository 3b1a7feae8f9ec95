#include "src/commands/command.h"
#include "src/diagnose/selftest/checks.h"

namespace lockstep {
namespace {

using selftest::Finding;

// Prints a row for each check as it ends, with the worst that any rank found.
class FindingsTable {
 public:
  explicit FindingsTable(const Job& job) : job_(job) {}

  // The heading waits for the first row, which decides whether there are columns for speed.
  selftest::OnFinding section(std::string_view title) {
    first_.reset();
    return [this, title](const Finding& mine) {
      if (!first_) print(heading(title, first_.emplace(mine)));
      add_row(mine, first_->bytes_per_second);
    };
  }
  int rows() const { return rows_; }
  int failed() const { return failed_; }

 private:
  static std::string heading(std::string_view title, const Finding& first) {
    const std::string speed =
        fmt::format("     GB/s{:>11}", first.name == "copy" ? "of a copy" : "of first");
    return fmt::format("\n{:<32}{:>9}{:>9}{}\n", title, "error", "allowed",
                       first.bytes_per_second > 0 ? speed : "");
  }

  void add_row(const Finding& mine, double first_rate) {
    Finding worst = mine;
    std::string verdict = "ok";
    const std::vector<double> errors = job_.all_gather(mine.error);
    for (int rank = job_.size() - 1; rank >= 0; --rank) {
      worst.add_case(errors[rank]);
      if (!(errors[rank] <= mine.allowed)) verdict = "FAILED on " + rank_name(job_, rank);
    }
    const std::vector<std::string> remarks = job_.all_gather(mine.remark);
    if (const std::string remark = std::ranges::max(remarks); !remark.empty())
      verdict += "; " + remark;
    const std::vector<double> rates = job_.all_gather(mine.bytes_per_second);
    const std::string speed = mine.bytes_per_second == 0
                                  ? ""
                                  : fmt::format("{:>9.1f}{:>10.0f}%", std::ranges::min(rates) / 1e9,
                                                100 * mine.bytes_per_second / first_rate);
    print(fmt::format("{:<32}{:>9.2g}{:>9.2g}{:<{}}  {}\n", mine.name, worst.error, mine.allowed,
                      speed, first_rate > 0 ? 20 : 0, verdict));
    ++rows_;
    failed_ += worst.holds() ? 0 : 1;
  }

  void print(const std::string& text) const {
    if (job_.is_leader()) print_out("{}", text);
    std::fflush(stdout);  // Output to a pipe or a file would otherwise wait in the buffer.
  }

  const Job& job_;
  std::optional<Finding> first_;  // Of the current section.
  int rows_ = 0;
  int failed_ = 0;
};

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
    FindingsTable table(job);
    selftest::check_kernels(*hardware.device, timed_mib << 18, only, table.section("kernel"));
    selftest::check_libraries(*hardware.device, only, table.section("library"));
    const auto wants = [&](const char* part) {
      return only.empty() || std::ranges::count(only, part) > 0;
    };
    if (table.rows() == 0 && !wants("allreduce") && !wants("training"))
      throw SharedError(ExitStatus::kBadInput, "--only: no check has such a name.");
    if (wants("allreduce"))
      selftest::check_collectives(job, hardware, longest, table.section("allreduce"));
    if (wants("training")) selftest::check_training(job, hardware, table.section("training"));
    if (table.failed() > 0)
      throw SharedError(ExitStatus::kFailed, count_of(table.failed(), "check") + " failed.");
    if (job.is_leader()) print_out("\nAll checks hold.\n");
    return ExitStatus::kDone;
  });
}

}  // namespace lockstep
