#include "src/monitor/metrics_log.h"

#include <fcntl.h>
#include <unistd.h>

#include <cmath>
#include <fstream>

#include "src/checkpoint/saved_json.h"

#include "ops/base/clock.h"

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

MetricsLog::MetricsLog(const io::Path& path, Index steps_done)
    : path_(path), tensorboard_(path.parent_path(), steps_done), started_(now()) {
  const Index kept = read_kept_lines(steps_done);
  file_.emplace(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (file_->get() < 0 || ftruncate(file_->get(), kept) != 0) {
    refuse("--out: cannot write {}: {}.", path.string(), last_system_error());
  }
}

Index MetricsLog::read_kept_lines(Index steps_done) {
  Index kept = 0;
  double seconds = 0;
  std::ifstream file(path_);
  for (std::string text; std::getline(file, text);) {
    const Json line = Json::parse(text, nullptr, false);
    const double step = number_in(line, "step");
    if (kept == 0 && !file.eof() && !(step > 0 && line.contains("step_ms"))) {
      refuse("--out: {} was not written by Lockstep. Move it away, or choose another folder.",
             path_.string());
    }
    if (file.eof() || step < 1 || step > static_cast<double>(steps_done)) break;
    kept += std::ssize(text) + 1;
    seconds = number_in(line, "seconds");
    bytes_sent_ = static_cast<Index>(number_in(line, "bytes_sent"));
    remember(number_in(line, "step_ms"));
  }
  started_ -= seconds;
  return kept;
}

void MetricsLog::add(const StepReport& report) {
  const double step_ms = thousandths(1000 * report.seconds);
  remember(step_ms);
  bytes_sent_ = report.bytes_sent;
  Json line{{"step", report.step}, {"epoch", report.epoch}};
  line.update(report.train.to_json());
  line.update({{"lr", report.rate},
               {"bytes_sent", bytes_sent_},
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
