#include "src/commands/command.h"
#include "src/infer/scoring.h"
#include "src/job/together.h"
#include "src/monitor/report/page.h"

namespace lockstep {
namespace {

class ReportCommand : public Command {
 public:
  void add_flags(cli::Flags& flags) override {
    flags.operand({.placeholder = "RUN",
                   .parse = [this](const std::string& text) { folders_.emplace_back(text); },
                   .repeats = true});
    flags.add("out", cli::path(out_), "report.html", "The page to write.");
  }

  std::string_view usage() const override {
    return "lockstep report RUN... [--out FILE]\n\nWrites one HTML page on the folders of one or "
           "more runs. It needs no network.";
  }

  std::string_view examples() const override {
    return "  lockstep report runs/fp16 runs/1bit --out codecs.html\n";
  }

  ExitStatus run(Job& job, const cli::Flags& /*flags*/) override {
    by_leader(job, [&] {
      check_output_path(out_, {});
      if (out_.extension() != ".html" && out_.extension() != ".htm")
        refuse("--out: {} must end in .html.", out_.string());
      std::vector<report::History> runs;
      std::ranges::transform(folders_, std::back_inserter(runs), report::read_history);
      io::replace_file(out_, report::page_of(runs));
      fmt::print("wrote {}\n", out_.string());
    });
    return ExitStatus::kDone;
  }

 private:
  std::vector<io::Path> folders_;
  io::Path out_;
};

}  // namespace

std::unique_ptr<Command> make_report_command() { return std::make_unique<ReportCommand>(); }

}  // namespace lockstep
