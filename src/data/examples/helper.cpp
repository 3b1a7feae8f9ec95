#include "src/data/examples/helper.h"

#include <sys/mman.h>

#include <fstream>

#include "io/encoding.h"
#include "src/data/tokenizer/settings.h"
#include "src/job/process.h"

namespace lockstep {
namespace {

constexpr const char* kHelperScript =
#include "src/data/examples/render.py.inc"
    ;

// A file in memory that a child inherits.
struct SharedFile {
  SharedFile() : file(memfd_create("lockstep", 0)) {
    if (file.get() < 0) fail("cannot make a file in memory: {}.", last_system_error());
  }
  std::string path() const { return fmt::format("/proc/self/fd/{}", file.get()); }
  void write(std::string_view text) const { io::write_all(file, text, "a file in memory"); }
  void write_line(const nlohmann::json& json) const {
    write(json.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace) + '\n');
  }

  io::Descriptor file;
};

nlohmann::json request_for(const Tokenizer& tokenizer, const ExampleSettings& settings) {
  const nlohmann::json own = tokenizer_settings(tokenizer.files());
  nlohmann::json tokens = nlohmann::json::object();
  for (const auto& [name, token] : own.items()) {
    if (name.ends_with("_token") && (token.is_string() || token.contains("content")))
      tokens[name] = special_token(own, name.c_str());
  }
  return {{"template", io::member(own, "chat_template")},
          {"tokens", tokens},
          {"field", settings.format.field},
          {"only_text", settings.only_text},
          {"prefers_text", settings.prefers_text},
          {"counts_all", settings.counts_all}};
}

}  // namespace

void render(const std::vector<ExampleSource>& sources, const Tokenizer& tokenizer,
            const ExampleSettings& settings, const std::function<void(const Rendered&)>& take) {
  // The helper limits each example's time. This is for one that it cannot interrupt.
  constexpr double kSecondsForAByte = 1e-4;
  double seconds = 60;
  const SharedFile request;
  const SharedFile answer;
  request.write_line(request_for(tokenizer, settings));
  for (const ExampleSource& source : sources) {
    const std::string text = source.text ? source.text() : "";
    request.write_line({{"name", source.name}, {"kind", source.kind}, {"bytes", text.size()}});
    request.write(text);
    seconds += kSecondsForAByte *
               static_cast<double>(source.text ? text.size()
                                               : 10 * std::filesystem::file_size(source.name));
  }
  const std::string python = environment("LOCKSTEP_PYTHON", "python3");
  const Answer ended = ask({python, "-c", kHelperScript, request.path(), answer.path()}, seconds);
  const std::string said = io::on_one_line(trim(ended.text));
  if (ended.status == 2) refuse("{}", said);
  if (ended.status < 0)
    refuse("{} took more than the limit of {:.0f} seconds to read.", sources.front().name, seconds);
  if (ended.status != 0)
    refuse(
        "{} needs Python 3.10 or later with Jinja2, and {} ended with status {}. Install them, or "
        "name another "
        "Python in LOCKSTEP_PYTHON. {}",
        sources.front().name, python, ended.status, said);
  std::ifstream lines(answer.path());
  for (std::string line; std::getline(lines, line);) {
    const nlohmann::json json = nlohmann::json::parse(line);
    Rendered example{
        json.at("place"), json.at("kind"), json.at("text"), {}, json.value("prompt", "")};
    for (const nlohmann::json& span : json.at("spans"))
      example.answers.push_back({span.at(0), span.at(1)});
    take(example);
  }
}

}  // namespace lockstep
