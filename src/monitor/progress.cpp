#include "src/monitor/progress.h"

#include <sys/ioctl.h>
#include <unistd.h>

#include <cmath>
#include <cstdlib>
#include <utility>

#include "ops/base/clock.h"
#include "src/job/terminal.h"

namespace lockstep {
namespace {

constexpr size_t kColumns = 80;
constexpr double kBarSeconds = 0.1;
constexpr double kMostLogSilence = 30;
constexpr double kLeastEpochGap = 1;  // Tiny epochs would flood the log.

// Open MPI gives each rank a pipe for standard error, so ask what its launcher writes to.
std::string shown_on() {
  const char* local = std::getenv("OMPI_COMM_WORLD_LOCAL_RANK");
  std::error_code ignored;
  return std::filesystem::read_symlink(
      fmt::format("/proc/{}/fd/2", local != nullptr ? getppid() : getpid()), ignored);
}

bool on_terminal() {
  const char* kind = std::getenv("TERM");
  if (kind != nullptr && std::string_view(kind) == "dumb") return false;
  const std::string target = shown_on();
  return target.starts_with("/dev/pts/") || target.starts_with("/dev/tty");
}

size_t terminal_width() {
  winsize size{};
  return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0 ? size.ws_col : 80;
}

std::string format_flop_rate(double rate) {
  const int steps = rate >= 999.5e12 ? 3 : rate >= 999.5e9 ? 2 : rate >= 999.5e6 ? 1 : 0;
  return fmt::format("{:.3g} {}FLOP/s", rate / 1e6 / std::pow(1000, steps), "MGTP"[steps]);
}

// Breaks a line between its figures, which two spaces part.
std::string wrapped(std::string_view line) {
  std::string text;
  for (std::string_view indent; indent.size() + line.size() > kColumns; indent = "  ") {
    size_t end = line.rfind("  ", kColumns - indent.size());
    if (end == std::string_view::npos) end = line.find("  ");
    if (end == std::string_view::npos) break;
    text.append(line.substr(0, end)).append("\n  ");
    line.remove_prefix(end + 2);
  }
  return text.append(line);
}

}  // namespace

Progress::Progress(Index total_steps)
    : on_terminal_(on_terminal()),
      total_steps_(total_steps),
      started_(now()),
      line_printed_(started_) {}

std::string Progress::loss_text(const StepReport& report) const {
  const double loss = samples_ > 0 ? loss_ / samples_ : NAN;
  return fmt::format("loss {}{}", format_score(loss),
                     report.train.metric == Metric::kPerplexity
                         ? "  perplexity " + format_score(std::exp(loss))
                         : "");
}

std::string Progress::rates_text(const StepReport& report) const {
  const double per_step = (now() - started_) / static_cast<double>(steps_taken_);
  return fmt::format("{} left  {} {}/s  {}",
                     format_duration(per_step * static_cast<double>(total_steps_ - report.step)),
                     with_commas(std::llround(samples_ / seconds_)),
                     report.train.metric == Metric::kPerplexity ? "tokens" : "samples",
                     format_flop_rate(flops_ / seconds_));
}

void Progress::add(const StepReport& report, bool ends_epoch) {
  ++steps_taken_;
  seconds_ += report.seconds;
  flops_ += report.flops;
  if (!report.skipped) {
    loss_ += report.train.loss * static_cast<double>(report.train.samples);
    samples_ += static_cast<double>(report.train.samples);
  }
  const double silence = now() - line_printed_;
  if (report.valid || report.step == total_steps_ || (ends_epoch && silence > kLeastEpochGap) ||
      (!on_terminal_ && silence > kMostLogSilence)) {
    erase_bar();
    const std::string scores =
        fmt::format("epoch {}  step {}/{}  {}{}", report.epoch, report.step, total_steps_,
                    loss_text(report), report.valid ? "  | valid " + report.valid->describe() : "");
    const std::string rates = rates_text(report);
    print_err("{}{}  {}\n", wrapped(scores),
              scores.size() + 2 + rates.size() > kColumns ? "\n" : "", rates);
    line_printed_ = now();
    loss_ = samples_ = seconds_ = flops_ = 0;
  } else if (on_terminal_ && now() - bar_drawn_ > kBarSeconds) {
    draw_bar(report);
  }
}

void Progress::draw_bar(const StepReport& report) {
  constexpr Index kCells = 10;
  const std::string bar =
      fmt::format("[{:<{}}] {:3}%  {}  {}", std::string(kCells * report.step / total_steps_, '#'),
                  kCells, 100 * report.step / total_steps_, loss_text(report), rates_text(report));
  std::fputs(fmt::format("\r{}\x1b[K", bar.substr(0, terminal_width() - 1)).c_str(), stderr);
  bar_shown_ = true;
  bar_drawn_ = now();
}

void Progress::erase_bar() {
  if (std::exchange(bar_shown_, false)) std::fputs("\r\x1b[K", stderr);
}

}  // namespace lockstep
