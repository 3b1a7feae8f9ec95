#include "src/monitor/report/history.h"

#include "src/monitor/run_files.h"

namespace lockstep::report {
namespace {

void read_metrics_line(const Json& line, History& run) {
  run.steps = count_in(line.at("step"), 1);
  run.seconds = line.at("seconds");
  run.bytes_sent += line.at("bytes_sent").get<double>();
  const auto sample = [&](const Json& value) {
    return Sample{static_cast<double>(run.steps), run.seconds, value};
  };
  if (line.at("loss").is_number()) run.training_loss.push_back(sample(line["loss"]));
  if (line.contains("lr")) run.rate.push_back(sample(line["lr"]));
  if (line.value("grad_norm", Json()).is_number())
    run.gradient_norm.push_back(sample(line["grad_norm"]));
  const Json valid = line.value("valid", Json::object());
  for (const auto& [name, score] : valid.items()) {
    if (score.is_number() && name != "samples") run.validation[name].push_back(sample(score));
  }
}

void read_starts(const Json& starts, History& run) {
  for (size_t i = 0; i < starts.size(); ++i) {
    const Json& json = starts.at(i);
    History::Start start{count_in(json.at("first_step"), 0), 0, json.at("device"),
                         json.at("hosts")};
    start.steps = count_in(json.at("last_step"), start.first_step) - start.first_step;
    start.times.resize(start.hosts.size());
    if (start.hosts.empty()) refuse("it lists no ranks.");
    for (const auto& [name, part] : kStepParts) {
      for (size_t rank = 0; rank < start.times.size(); ++rank)
        start.times[rank].*part = json.at("seconds").at(std::string(name)).at(rank);
    }
    const Index end =
        i + 1 < starts.size() ? count_in(starts.at(i + 1).at("first_step"), 0) : run.steps;
    run.bytes_saved += json.at("bytes_saved_per_step").get<double>() *
                       static_cast<double>(std::max<Index>(0, end - start.first_step));
    json.at("settings").get_to(run.settings);
    if (run.settings["allreduce"] == "auto")
      run.settings["allreduce"] += ": " + json.at("allreduce").get<std::string>();
    run.starts.push_back(std::move(start));
  }
}

void read_confusion(const Json& scores, const char* data, History& run) {
  if (!scores.contains("confusion")) return;
  History::Confusion confusion{data, {}, scores["confusion"]};
  for (const Json& own : scores.at("classes")) confusion.classes.push_back(own.at("name"));
  const auto fits = [&](const auto& list) { return list.size() == confusion.classes.size(); };
  if (!fits(confusion.counts) || !std::ranges::all_of(confusion.counts, fits))
    refuse("its confusion matrix does not fit its classes.");
  run.confusions.push_back(std::move(confusion));
}

}  // namespace

History read_history(const io::Path& folder) {
  History run{.name = folder.string(), .status = "unfinished"};
  const auto blaming = [&](const char* name, const auto& read) {
    try {
      read();
    } catch (const std::exception& error) {
      refuse("{} is damaged: {}", (folder / name).string(), printable(error.what()));
    }
  };
  const io::Path metrics = folder / "metrics.jsonl";
  if (!is_regular_file(metrics))
    refuse("{} is not the folder of a run: it has no metrics.jsonl.", run.name);
  for_each_whole_line(metrics, [&](std::string_view line) {
    blaming("metrics.jsonl", [&] { read_metrics_line(parse_json(line), run); });
    return true;
  });
  const Json starts = read_run_file(folder / "starts.json");
  blaming("starts.json", [&] { read_starts(starts, run); });
  const Json summary = read_run_file(folder / "summary.json");
  blaming("summary.json", [&] {
    if (summary.is_null()) return;
    for (const Json& site : summary.value("sites", Json::array()))
      run.sites.push_back({site.at("rounds"), site.at("samples"), site.at("samples_left_out"),
                           site.at("absent_in")});
    // A site has no metrics for the steps that it was away for.
    if (!run.sites.empty()) run.steps = std::max(run.steps, count_in(summary.at("steps"), 0));
    if (summary.at("steps") != run.steps) return;
    run.status = summary.at("status");
    run.waiting = summary.value("waiting", "");
    const Json test = summary.value("test", Json::object());
    for (const auto& [name, score] : test.items()) {
      if (score.is_number() && name != "samples") run.test[name] = score;
    }
    read_confusion(summary.value("valid", Json()), "validation", run);
    read_confusion(summary.value("test", Json()), "test", run);
  });
  return run;
}

}  // namespace lockstep::report
