#include "src/job/flags.h"

#include <algorithm>
#include <boost/program_options.hpp>
#include <sstream>

#include "io/text_file.h"
#include "ops/base/error.h"
#include "src/job/flag_aliases.h"

namespace lockstep::cli {
namespace {

namespace po = boost::program_options;

std::vector<po::option> split_command_line(const std::vector<Flag>& flags, Arguments arguments) {
  po::options_description known;
  known.add_options()("config", po::value<std::string>());
  for (const Flag& flag : flags) {
    if (flag.value.placeholder.empty()) {
      known.add_options()(flag.name.c_str(), "");
    } else {
      known.add_options()(flag.name.c_str(), po::value<std::string>());
    }
  }
  namespace style = po::command_line_style;
  try {
    return po::command_line_parser({arguments.begin(), arguments.end()})
        .options(known)
        .style(style::allow_long | style::long_allow_adjacent | style::long_allow_next)
        .allow_unregistered()
        .run()
        .options;
  } catch (const po::error& error) {
    refuse("{}.", error.what());
  }
}

std::vector<po::option> split_config(const io::Path& path) {
  constexpr Index kLargestConfigFile = Index{8} << 20;
  const std::string text = io::read_whole_text(path, kLargestConfigFile);
  // Boost knows only # for comments, and makes a section part of each key.
  std::stringstream lines;
  for (const std::string& line : split(text, '\n')) {
    const std::string_view bare = trim(line);
    if (bare.empty() || bare.starts_with(';') || (bare.starts_with('[') && bare.ends_with(']')))
      continue;
    const bool goes_on = bare.ends_with(" \\") && bare.find('#') == std::string_view::npos;
    lines << bare.substr(0, bare.size() - (goes_on ? 1 : 0)) << (goes_on ? "" : "\n");
  }
  try {
    return po::parse_config_file(lines, po::options_description(), true).options;
  } catch (const po::invalid_config_file_syntax& error) {
    refuse(R"({}: the line "{}" is not of the form key = value.)", path.string(),
           printable(error.tokens()));
  }
}

std::string unquoted(const std::string& text) {
  const bool quoted =
      text.size() >= 2 && text.front() == text.back() && (text[0] == '"' || text[0] == '\'');
  return quoted ? text.substr(1, text.size() - 2) : text;
}

std::string wrapped(const std::string& start, const std::string& text) {
  constexpr size_t kIndent = 30;
  constexpr size_t kWidth = 100;
  std::string done;
  std::string line = start;
  for (const std::string& word : split(text, ' ')) {
    if (line.size() + 1 + word.size() > kWidth ||
        (done.empty() && line == start && line.size() >= kIndent)) {
      done += std::exchange(line, "") + '\n';
    }
    line.resize(std::max(line.size(), kIndent), ' ');
    line += ' ' + word;
  }
  return done + line + '\n';
}

}  // namespace

void Flag::set(const std::string& text, const std::string& origin) const {
  try {
    value.parse(text);
  } catch (const Error& error) {
    refuse("{}: {}", origin.empty() ? "--" + name : origin, error.what());
  }
}

void Flags::topic(std::string name, Role role) {
  topic_ = std::move(name);
  role_ = role;
}

void Flags::add(std::string name, Value value, std::string fallback, std::string help) {
  flags_.push_back(
      {std::move(name), std::move(value), std::move(fallback), std::move(help), role_, topic_});
  if (const Flag& flag = flags_.back(); !flag.fallback.empty()) flag.set(flag.fallback);
}

void Flags::operand(Value value) { operand_ = std::move(value); }

void Flags::mutually_exclusive(const std::string& one, const std::string& other) {
  exclusive_.insert({{one, other}, {other, one}});
}

bool Flags::offer(const std::string& name, const std::string& text, Source source) {
  Flag& flag = find(name, "");
  if (flag.source >= source) return false;
  flag.set(text, fmt::format("--{}, from the {}", name, name_in(kSources, source)));
  flag.source = source;
  return true;
}

Flag& Flags::find(const std::string& name, const std::string& complaint) {
  std::vector<std::string> names{"config", "help"};
  for (Flag& flag : flags_) {
    if (flag.name == name) return flag;
    names.push_back(flag.name);
  }
  std::string dashed = name;
  std::ranges::replace(dashed, '_', '-');
  for (const auto& [ours, theirs] : kOtherNames) {
    if (std::ranges::count(names, ours) > 0 && std::ranges::count(split(theirs, ' '), dashed) > 0)
      refuse("{}{}?", complaint, ours);
  }
  const std::string nearest = nearest_name(dashed, names);
  // A name that shares little with the word would only mislead.
  const bool is_near = nearest.starts_with(dashed) ||
                       2 * edit_distance(dashed.substr(0, 64), nearest) <= nearest.size();
  refuse("{}{}", is_near ? complaint : complaint.substr(0, complaint.rfind("Did you mean")),
         is_near ? nearest + "?" : "See --help.");
}

bool Flags::given(std::string_view name) const {
  return std::any_of(flags_.begin(), flags_.end(),
                     [&](const Flag& flag) { return flag.given() && flag.name == name; });
}

std::set<std::string> Flags::stated() const {
  std::set<std::string> names;
  for (const Flag& flag : flags_) {
    if (flag.source >= Source::kConfig) names.insert(flag.name);
  }
  return names;
}

void Flags::parse(Arguments arguments) {
  const std::vector<po::option> options = split_command_line(flags_, arguments);
  std::set<std::string> overridden;
  for (const po::option& option : options) {
    for (auto [other, end] = exclusive_.equal_range(option.string_key); other != end; ++other)
      overridden.insert(other->second);
  }
  for (const po::option& option : options) {
    if (option.string_key == "config") read_config(option.value.front(), overridden);
  }
  bool has_operand = false;
  for (const po::option& option : options) {
    const std::string text = option.value.empty() ? "true" : option.value.front();
    if (option.position_key >= 0 && text.starts_with('-')) {
      const std::string complaint =
          fmt::format("unknown flag {}. Did you mean --", printable(text));
      refuse("{}{}?", complaint, find(text.substr(1), complaint).name);
    } else if (option.position_key >= 0) {
      if (!operand_ || (std::exchange(has_operand, true) && !operand_->repeats)) {
        refuse(R"(unexpected argument "{}". A value with spaces needs quotes.)", printable(text));
      }
      operand_->parse(text);
    } else if (option.string_key != "config") {
      Flag& flag = find(option.string_key, fmt::format("unknown flag --{}. Did you mean --",
                                                       printable(option.string_key)));
      if (text.starts_with("--")) refuse("--{} needs a value.", flag.name);
      if (flag.value.is_single && flag.source == Source::kCommandLine && flag.value.show() != text)
        refuse("--{} is given twice, and takes only one value.", flag.name);
      flag.set(text);
      flag.source = Source::kCommandLine;
    }
  }
  if (operand_ && !has_operand) refuse("a {} is needed. See --help.", operand_->placeholder);
}

void Flags::read_config(const io::Path& path, const std::set<std::string>& overridden) {
  has_config_ = true;
  std::set<std::string> seen;
  for (const po::option& option : split_config(path)) {
    const std::string& key = option.string_key;
    if (key == "config" || key == "help")
      refuse("{}: {} cannot stand in a config file.", path.string(), key);
    Flag& flag = find(
        key, fmt::format(R"({}: unknown key "{}". Did you mean )", path.string(), printable(key)));
    if (!seen.insert(key).second && !flag.value.repeats)
      refuse("{}: {} is set twice.", path.string(), key);
    if (overridden.contains(key)) continue;
    std::string text = unquoted(option.value.front());
    if (flag.value.is_local_path(text) && !text.empty()) text = path.parent_path() / text;
    flag.set(text, fmt::format("{}: {}", path.string(), key));
    flag.source = Source::kConfig;
  }
}

std::string Flags::help() const {
  std::string text;
  std::string_view topic;
  for (const Flag& flag : flags_) {
    if (flag.topic != topic) text += fmt::format("\n{}:\n", topic = flag.topic);
    text +=
        wrapped(fmt::format("  --{} {}", flag.name, flag.value.placeholder),
                flag.fallback.empty() ? flag.help
                                      : fmt::format("{} Default: {}.", flag.help, flag.fallback));
  }
  return text + "\n" +
         wrapped("  --config FILE",
                 "An INI file whose keys are these flags. Flags win over it, and its paths are "
                 "relative to it.") +
         wrapped("  --help", "Print this text.");
}

}  // namespace lockstep::cli
