#include "src/monitor/trace_report.h"

#include <fstream>
#include <limits>

#include "src/checkpoint/saved_json.h"

#include "ops/base/clock.h"
#include "src/job/shared_errors.h"

namespace lockstep {
namespace {

constexpr std::array<Named<Activity>, 6> kActivities{{{"compute", Activity::kCompute},
                                                      {"codec", Activity::kCodec},
                                                      {"waiting", Activity::kWaiting},
                                                      {"data", Activity::kData},
                                                      {"checkpoint", Activity::kCheckpoint},
                                                      {"other", Activity::kOther}}};

// What to add to this rank's clock to get the leader's. Each round trip bounds it from both sides.
// Ranks on one host share a clock, so it is zero wherever the bounds allow that.
double clock_offset(const Job& job) {
  constexpr int kTrips = 10;
  double least = std::numeric_limits<double>::lowest();
  double most = std::numeric_limits<double>::max();
  for (int rank = 1; rank < job.size(); ++rank) {
    for (int trip = 0; trip < kTrips; ++trip) {
      double time = 0;
      const Bytes bytes = std::as_writable_bytes(std::span(&time, 1));
      const double sent = now();
      job.send(bytes, rank, 0);
      time = now();
      job.send(bytes, 0, rank);
      if (job.rank() != rank) continue;
      least = std::max(least, time - now());
      most = std::min(most, time - sent);
    }
  }
  return least <= 0 && most >= 0 ? 0 : (least + most) / 2;
}

std::string events_of(const Job& job, const Trace& trace, double offset) {
  std::string text = Json{{"name", "process_name"},
                          {"ph", "M"},
                          {"pid", job.rank()},
                          {"args", {{"name", rank_name(job, job.rank())}}}}
                         .dump();
  for (const Trace::Span& span : trace.spans()) {
    const Trace::Total& total = trace.totals()[span.total];
    text += fmt::format(
        ",\n"
        R"({{"name":"{}","cat":"{}","ph":"X","pid":{},"tid":{},"ts":{:.3f},"dur":{:.3f}}})",
        total.name, name_in(kActivities, total.activity), job.rank(), span.track,
        1e6 * (span.begin + offset), 1e6 * span.seconds);
  }
  return text;
}

std::string table_of(const std::vector<Trace::Total>& totals) {
  std::string table = fmt::format("{:<26}{:>9}{:>12}{:>12}{:>12}\n", "rank 0, in ms", "count",
                                  "total", "least", "most");
  for (const Trace::Total& total : totals) {
    table += fmt::format("{:<26}{:>9}{:>12.1f}{:>12.3f}{:>12.3f}\n", total.name, total.count,
                         1e3 * total.seconds, 1e3 * total.least, 1e3 * total.most);
  }
  return table;
}

using Split = std::array<double, kActivities.size()>;

Split split_of_a_step(const Trace& trace) {
  const auto steps = std::ranges::find(trace.totals(), "step", &Trace::Total::name);
  Split split{};
  for (const Trace::Total& total : trace.totals()) {
    if (steps == trace.totals().end() || total.name == "validation") continue;
    split[static_cast<int>(total.activity)] +=
        1e3 * total.seconds / static_cast<double>(steps->count);
  }
  return split;
}

std::string describe(const Split& split) {
  std::vector<std::string> parts;
  parts.reserve(kActivities.size());
  for (const auto& [name, activity] : kActivities)
    parts.push_back(fmt::format("{} {:.2f}", name, split[static_cast<int>(activity)]));
  return join(parts, ", ");
}

}  // namespace

void report_trace(const Job& job, Trace& trace, const io::Path& path) {
  trace.settle();
  double origin =
      trace.spans().empty() ? 0 : std::ranges::min(trace.spans(), {}, &Trace::Span::begin).begin;
  const double offset = clock_offset(job);
  origin = std::ranges::min(job.all_gather(origin + offset));
  const std::string mine = events_of(job, trace, offset - origin);

  std::optional<io::PendingFile> pending;
  std::ofstream file;
  run_on_leader(job, [&] { file.open(pending.emplace(path).temporary()); });
  file << "{\"traceEvents\":[\n" << mine;
  for (int rank = 1; rank < job.size(); ++rank) file << ",\n" << job.send(mine, rank, 0);
  file << "\n]}\n";
  run_on_leader(job, [&] {
    file.close();
    if (!file) fail("--trace: cannot write {}: {}.", path.string(), last_system_error());
    pending->commit();
  });

  const std::vector<Split> splits = job.all_gather(split_of_a_step(trace));
  // All ranks take equally long. The one that holds the others up is the one that waits least.
  const auto slowest = std::ranges::min_element(
      splits, {}, [](const Split& split) { return split[static_cast<int>(Activity::kWaiting)]; });
  if (!job.is_leader()) return;
  print_out("\n{}\na step of rank 0, in ms: {}\n", table_of(trace.totals()), describe(splits[0]));
  if (job.size() > 1)
    print_out("slowest is {}: {}\n", rank_name(job, static_cast<int>(slowest - splits.begin())),
              describe(*slowest));
  if (trace.spans().size() == Trace::kMostSpans)
    print_out("{} holds only the first {} of each rank.\n", path.string(),
              count_of(Trace::kMostSpans, "span"));
}

}  // namespace lockstep
