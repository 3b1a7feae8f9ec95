#include "src/monitor/metrics_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <cmath>

#include "ops/base/clock.h"
#include "src/monitor/run_files.h"

namespace lockstep {
namespace {

constexpr size_t kRememberedSteps = 4096;
constexpr double kFlushSeconds = 1;

double number_in(const Json& line, const char* key) {
  return line.is_object() && line.contains(key) && line[key].is_number() ? line[key].get<double>()
                                                                         : 0;
}

double thousandths(double value) { return std::round(value * 1000) / 1000; }

}  // namespace

MetricsLog::MetricsLog(const io::Path& path, Index steps_done, io::Check may_write)
    : path_(path),
      may_write_(std::move(may_write)),
      tensorboard_(path.parent_path(), steps_done),
      started_(now()) {
  const Index kept = read_kept_lines(steps_done);
  may_write_();
  file_.emplace(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file_->get() < 0 || ftruncate(file_->get(), kept) != 0) {
    refuse("--out: cannot write {}: {}.", path.string(), last_system_error());
  }
}

Index MetricsLog::read_kept_lines(Index steps_done) {
  Index kept = 0;
  double seconds = 0;
  const auto take = [&](std::string_view text) {
    const Json line = parse_json(text);
    const double step = number_in(line, "step");
    if (step < 1 || step > static_cast<double>(steps_done)) return false;
    kept += std::ssize(text) + 1;
    seconds = number_in(line, "seconds");
    remember(number_in(line, "step_ms"));
    return true;
  };
  constexpr std::string_view kLineStart = R"({"step":)";
  // A crash of the machine may leave zeros in place of what was written.
  if (const std::string start = io::start_of(path_, kLineStart.size());
      !kLineStart.starts_with(start.c_str()))
    refuse("--out: {} was not written by Lockstep. Move it away, or choose another folder.",
           path_.string());
  try {
    for_each_whole_line(path_, take);
  } catch (const std::exception&) {  // The lines from a damaged one on are kept apart.
    io::replace_with_copy(path_.string() + ".damaged", path_, may_write_);
  }
  started_ -= seconds;
  return kept;
}

void MetricsLog::add(const StepReport& report) {
  const double step_ms = thousandths(1000 * report.seconds);
  remember(step_ms);
  Json line{{"step", report.step}, {"epoch", report.epoch}};
  line.update(report.train.to_json());
  line.update({{"lr", report.rate},
               {"bytes_sent", report.bytes_sent},
               {"step_ms", step_ms},
               {"seconds", thousandths(seconds())}});
  if (report.gradient_norm) line["grad_norm"] = *report.gradient_norm;
  if (report.skipped) line["skipped"] = true;
  if (report.valid) line["valid"] = report.valid->to_json();
  pending_.append(line.dump()).append("\n");
  const auto add_scalars = [&](const std::string& prefix, const Json& scalars) {
    for (const auto& [name, value] : scalars.items()) {
      if (value.is_number_float() && name != "seconds")
        tensorboard_.add(report.step, prefix + name, value.get<double>());
    }
  };
  add_scalars("train/", line);
  if (report.valid) add_scalars("valid/", line["valid"]);
  if (now() - flushed_ > kFlushSeconds) flush();
}

void MetricsLog::flush() {
  may_write_();
  io::write_all(*file_, pending_, path_);
  pending_.clear();
  tensorboard_.flush();
  flushed_ = now();
}

void MetricsLog::sync() const {
  if (fdatasync(file_->get()) != 0)
    fail("cannot write {}: {}.", path_.string(), last_system_error());
}

void MetricsLog::remember(double step_ms) {
  if (recent_ms_.size() < kRememberedSteps) recent_ms_.emplace_back();
  recent_ms_[remembered_++ % kRememberedSteps] = step_ms;
}

double MetricsLog::seconds() const { return now() - started_; }

double MetricsLog::median_step_ms() const {
  if (recent_ms_.empty()) return 0;
  std::vector<double> sorted = recent_ms_;
  std::sort(sorted.begin(), sorted.end());
  return sorted[sorted.size() / 2];
}

}  // namespace lockstep
