#include "io/output_guard.h"
#include "src/commands/command.h"
#include "src/monitor/report/page.h"

namespace lockstep {

ExitStatus run_report(Job& job, CommandLine& flags) {
  std::vector<io::Path> folders;
  io::Path out;
  flags.operand({.placeholder = "RUN",
                 .parse = [&](const std::string& text) { folders.emplace_back(text); },
                 .repeats = true});
  flags.add("out", cli::path(out), "report.html", "The page to write.");
  flags.parse(
      "lockstep report RUN... [--out FILE]\n\nWrites one HTML page on the folders of one or "
      "more runs. It needs no network.",
      "  lockstep report runs/fp16 runs/1bit --out codecs.html\n");

  run_on_leader(job, [&] {
    io::check_output("--out", out, io::OutputKind::starting_with("a report", report::kPageStart));
    if (out.extension() != ".html" && out.extension() != ".htm")
      refuse("--out: {} must end in .html.", out.string());
    std::vector<report::History> runs;
    std::ranges::transform(folders, std::back_inserter(runs), report::read_history);
    io::replace_file(out, report::page_of(runs));
    print_out("wrote {}\n", out.string());
  });
  return ExitStatus::kDone;
}

}  // namespace lockstep
