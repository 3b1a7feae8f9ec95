#include "src/monitor/report/history.h"

#include <fstream>

#include "src/checkpoint/saved_json.h"

namespace lockstep::report {
namespace {

void read_metrics(std::istream& file, History& run) {
  for (std::string text;
       std::getline(file, text) && !file.eof();) {  // A last line may be half written.
    const Json line = parse_json(text);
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

Json whole_json(std::istream& file) {
  return parse_json(std::string(std::istreambuf_iterator<char>(file), {}));
}

}  // namespace

History read_history(const io::Path& folder) {
  History run{.name = folder.string(), .status = "unfinished"};
  const auto read = [&](const char* name, const auto& take) {
    std::ifstream file(folder / name);
    try {
      if (file) take(file);
    } catch (const std::exception& error) {
      refuse("{} is damaged: {}", (folder / name).string(), printable(error.what()));
    }
    return file.is_open();
  };
  if (!read("metrics.jsonl", [&](std::istream& file) { read_metrics(file, run); }))
    refuse("{} is not the folder of a run: it has no metrics.jsonl that can be read.", run.name);
  read("starts.json", [&](std::istream& file) { read_starts(whole_json(file), run); });
  read("summary.json", [&](std::istream& file) {
    const Json summary = whole_json(file);
    if (summary.at("steps") != run.steps) return;
    run.status = summary.at("status");
    read_confusion(summary.value("valid", Json()), "validation", run);
    read_confusion(summary.value("test", Json()), "test", run);
  });
  return run;
}

}  // namespace lockstep::report
