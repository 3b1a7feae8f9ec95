#include "src/monitor/report/page.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>
#include <set>

#include "src/monitor/report/chart.h"

namespace lockstep::report {
namespace {

using Runs = std::vector<History>;
using Cells = std::vector<std::string>;  // Each cell is HTML.

constexpr std::string_view kHead = R"(
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark }
body { font: 15px/1.4 system-ui, sans-serif; max-width: 1100px; margin: 2em auto; padding: 0 1em }
h2 { margin: 1.6em 0 .4em }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums }
th, td { text-align: left; vertical-align: top; padding: .25em 1em .25em 0 }
td { border-top: 1px solid #8884 }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(440px, 100%), 1fr)); gap: 1em }
figure { margin: 0 }
figcaption { font-weight: 600 }
svg text { font-size: 12px; fill: currentColor }
svg g { fill: none; stroke-width: 1.7 }
svg g:hover { stroke-width: 3.5 }
.grid { stroke: #8884 }
.restart { stroke-width: 1; stroke-dasharray: 3 4 }
.key { margin-right: 1em; display: inline-block; max-width: 24em; overflow-wrap: break-word }
.key i { display: inline-block; width: .8em; height: .8em; margin-right: .4em }
.matrix th, .matrix td { text-align: right; padding: .25em .6em; border: 0; max-width: 9em; overflow-wrap: break-word }
.bar { display: flex; width: 300px; height: 1.2em }
</style></head><body><h1>Lockstep report</h1>
)";

std::string table(const Cells& header, const std::vector<Cells>& rows) {
  std::string html =
      R"(<div class="wide"><table><tr><th>)" + join(header, "</th><th>") + "</th></tr>\n";
  for (const Cells& row : rows) html += "<tr><td>" + join(row, "</td><td>") + "</td></tr>\n";
  return html + "</table></div>\n";
}

std::string score_line(const std::string& name, double score) {
  return fmt::format("{}&nbsp;{}", escaped(name), format_score(score));
}

std::string validation_at(const History& run, double step) {
  Cells lines;
  for (const auto& [name, samples] : run.validation) {
    const auto found = std::ranges::find(samples, step, &Sample::step);
    if (found != samples.end()) lines.push_back(score_line(name, found->value));
  }
  lines.push_back("at step " + with_commas(std::llround(step)));
  return join(lines, "<br>");
}

std::string overview(const Runs& runs) {
  std::vector<Cells> rows;
  for (const History& run : runs) {
    Cells test;
    for (const auto& [name, score] : run.test) test.push_back(score_line(name, score));
    const auto losses = run.validation.find("loss");
    const bool is_validated = losses != run.validation.end();
    const double in_fp32 = run.bytes_sent + run.bytes_saved;
    rows.push_back(
        {swatch(rows.size(), run.name),
         escaped(run.waiting.empty() ? run.status : run.status + ": " + run.waiting),
         with_commas(run.steps), format_duration(run.seconds),
         is_validated ? validation_at(run, losses->second.back().step) : "",
         is_validated
             ? validation_at(run, std::ranges::min(losses->second, {}, &Sample::value).step)
             : "",
         join(test, "<br>"), format_bytes(run.bytes_sent),
         run.bytes_saved > 0 ? fmt::format("{} ({:.0f}%)", format_bytes(run.bytes_saved),
                                           100 * run.bytes_saved / in_fp32)
                             : "none"});
  }
  return table({"Run", "Status", "Steps", "Time", "Last validation", "Best validation",
                "Test of best.h5", "Sent by rank 0", "Saved against fp32"},
               rows);
}

// Charts a score by step and by time. An empty `score` stands for the training loss.
std::string curves(const Runs& runs, const std::string& score) {
  const double longest = std::ranges::max(runs, {}, &History::seconds).seconds;
  const Named<double> unit = longest > 3 * 3600 ? Named<double>{"hours", 3600}
                             : longest > 180    ? Named<double>{"minutes", 60}
                                                : Named<double>{"seconds", 1};
  std::string html;
  for (const bool by_time : {false, true}) {
    const auto x = [&](const Sample& sample) {
      return by_time ? sample.seconds / unit.value : sample.step;
    };
    std::vector<Line> lines;
    for (const History& run : runs) {
      Line& line = lines.emplace_back(Line{lines.size(), run.name});
      if (!score.empty() && !run.validation.contains(score)) continue;
      for (const Sample& sample : score.empty() ? run.training_loss : run.validation.at(score))
        line.points.emplace_back(x(sample), sample.value);
      for (const History::Start& start : run.starts) {
        const auto first = std::ranges::lower_bound(
            run.training_loss, static_cast<double>(start.first_step), {}, &Sample::step);
        if (score.empty() && start.first_step > 0 && first != run.training_loss.end())
          line.marks.push_back(x(*first));
      }
    }
    html +=
        line_chart(fmt::format("{} by {}", score.empty() ? "Training loss" : "Validation " + score,
                               by_time ? "wall time" : "step"),
                   by_time ? unit.name : "step", std::move(lines));
  }
  return html;
}

std::string curve_by_step(const Runs& runs, std::string_view title,
                          std::vector<Sample> History::*samples) {
  std::vector<Line> lines;
  for (const History& run : runs) {
    Line& line = lines.emplace_back(Line{lines.size(), run.name});
    for (const Sample& sample : run.*samples) line.points.emplace_back(sample.step, sample.value);
  }
  return line_chart(title, "step", std::move(lines), samples != &History::rate);
}

// A cell is shaded by its share of its row.
std::string confusion_matrix(const History::Confusion& confusion) {
  std::string html = R"(<div class="wide"><table class="matrix"><tr><th></th>)";
  for (const std::string& name : confusion.classes)
    html += fmt::format("<th>{}</th>", escaped(name));
  for (size_t row = 0; row < confusion.classes.size(); ++row) {
    const std::vector<Index>& counts = confusion.counts[row];
    const double all = std::max(1.0, std::accumulate(counts.begin(), counts.end(), 0.0));
    html += fmt::format("</tr>\n<tr><th>{}</th>", escaped(confusion.classes[row]));
    for (size_t column = 0; column < counts.size(); ++column)
      html += fmt::format(
          R"(<td style="background:{}{:02x}">{}</td>)", colour_of(row == column ? 0 : 1),
          std::lround(150 *
                      std::sqrt(std::clamp(static_cast<double>(counts[column]) / all, 0.0, 1.0))),
          with_commas(counts[column]));
  }
  return html + "</tr></table></div>\n";
}

std::string confusion_matrices(const Runs& runs) {
  std::string html;
  for (size_t number = 0; number < runs.size(); ++number) {
    for (const History::Confusion& confusion : runs[number].confusions)
      html += fmt::format("<p>{}on the {} samples</p>{}", swatch(number, runs[number].name),
                          confusion.data, confusion_matrix(confusion));
  }
  return html.empty() ? ""
                      : "<h2>Confusion matrix</h2><p>A row for each true class, and a column for "
                        "each prediction. Validation is with the last weights, and the test with "
                        "best.h5.</p>" +
                            html;
}

std::string all_curves(const Runs& runs) {
  std::set<std::string> scores;
  std::string html = "<h2>Learning</h2><p>";
  for (size_t i = 0; i < runs.size(); ++i) {
    html += swatch(i, runs[i].name);
    for (const auto& entry : runs[i].validation) scores.insert(entry.first);
  }
  scores.erase("loss");
  html +=
      R"(</p><p>Dashed lines are restarts. Wall time leaves out the time between starts.</p><div class="charts">)" +
      curves(runs, "") + curves(runs, "loss");
  for (const std::string& score : scores) html += curves(runs, score);
  return html + curve_by_step(runs, "Learning rate", &History::rate) +
         curve_by_step(runs, "Gradient norm, before clipping", &History::gradient_norm) +
         "</div>\n";
}

double milliseconds(const History::Start& start, size_t rank, double StepTimes::*part) {
  return 1000 * start.times[rank].*part / static_cast<double>(std::max<Index>(1, start.steps));
}

double step_milliseconds(const History::Start& start, size_t rank) {
  double total = 0;
  for (const auto& part : kStepParts) total += milliseconds(start, rank, part.value);
  return total;
}

std::string step_split(const Runs& runs) {
  double longest = 0;
  for (const History& run : runs) {
    for (size_t rank = 0; !run.starts.empty() && rank < run.starts.back().hosts.size(); ++rank)
      longest = std::max(longest, step_milliseconds(run.starts.back(), rank));
  }
  Cells header{"Run", "Rank", "Host", ""};
  for (const auto& part : kStepParts) header.push_back(swatch(header.size() - 4, part.name));
  std::vector<Cells> rows;
  for (size_t number = 0; number < runs.size(); ++number) {
    if (runs[number].starts.empty()) continue;
    const History::Start& start = runs[number].starts.back();
    for (size_t rank = 0; rank < start.hosts.size(); ++rank) {
      Cells& row = rows.emplace_back(Cells{rank == 0 ? escaped(runs[number].name) : "",
                                           std::to_string(rank), escaped(start.hosts[rank]), ""});
      std::vector<std::pair<std::string_view, double>> parts;
      for (const auto& part : kStepParts) {
        parts.emplace_back(colour_of(parts.size()), milliseconds(start, rank, part.value));
        row.push_back(fmt::format("{:.2f}", parts.back().second));
      }
      row[3] = bar(parts, longest);
    }
  }
  return "<h2>Where a step's time goes</h2><p>The mean in milliseconds since the latest start. The "
         "rank that waits least holds the others up.</p>" +
         table(header, rows);
}

std::string restarts(const Runs& runs) {
  std::vector<Cells> rows;
  for (size_t number = 0; number < runs.size(); ++number) {
    int count = 0;
    for (const History::Start& start : runs[number].starts) {
      rows.push_back({count == 0 ? swatch(number, runs[number].name) : "",
                      count == 0 ? "first start" : fmt::format("restart {}", count),
                      with_commas(start.first_step), with_commas(start.steps),
                      std::to_string(start.hosts.size()), escaped(start.device),
                      fmt::format("{:.2f}", step_milliseconds(start, 0))});
      ++count;
    }
  }
  return "<h2>Starts and restarts</h2>" +
         table({"Run", "", "From step", "Steps saved", "Ranks", "Device", "ms a step"}, rows);
}

std::string sites(const Runs& runs) {
  std::vector<Cells> rows;
  for (size_t number = 0; number < runs.size(); ++number) {
    for (int count = 0; const History::Site& site : runs[number].sites) {
      Cells absences;
      for (const auto& [first, last] : site.absences)
        absences.push_back(first == last ? std::to_string(first)
                                         : fmt::format("{} to {}", first, last));
      rows.push_back({count == 0 ? swatch(number, runs[number].name) : "", std::to_string(count),
                      with_commas(site.rounds), with_commas(site.samples),
                      with_commas(site.samples_left_out),
                      absences.empty() ? "none" : join(absences, ", ")});
      ++count;
    }
  }
  return rows.empty() ? ""
                      : "<h2>Sites</h2>" + table({"As seen by", "Site", "Rounds", "Samples",
                                                  "Samples left out", "Rounds missed"},
                                                 rows);
}

std::string settings(const Runs& runs) {
  std::set<std::string> flags;
  Cells header{"Differing"};
  for (const History& run : runs) {
    header.push_back(swatch(header.size() - 1, run.name));
    for (const auto& [flag, value] : run.settings) {
      if (!value.empty() && value != "0") flags.insert(flag);
    }
  }
  std::vector<Cells> differing;
  std::vector<Cells> shared;
  for (const std::string& flag : flags) {
    Cells row{escaped(flag)};
    for (const History& run : runs)
      row.push_back(run.settings.contains(flag) ? escaped(run.settings.at(flag)) : "");
    const bool differs = std::count(row.begin() + 1, row.end(), row[1]) < std::ssize(runs);
    (differs ? differing : shared).push_back(differs ? row : Cells{row[0], row[1]});
  }
  return "<h2>Settings</h2>" + (differing.empty() ? "" : table(header, differing) + "<br>") +
         table({runs.size() > 1 ? "Shared" : "Flag", "Value"}, shared);
}

}  // namespace

std::string page_of(const Runs& runs) {
  return std::string(kPageStart).append(kHead) + overview(runs) + all_curves(runs) +
         confusion_matrices(runs) + sites(runs) + step_split(runs) + restarts(runs) +
         settings(runs) + "</body></html>\n";
}

}  // namespace lockstep::report
