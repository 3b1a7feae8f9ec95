#include "src/model/spec.h"

#include <algorithm>
#include <cctype>

#include "ops/error.h"

namespace lockstep {
namespace {

constexpr Index kLargestSize = Index{1} << 31;

std::vector<LayerSpec::Argument> parse_arguments(std::string_view list, const std::string& layer) {
  std::vector<LayerSpec::Argument> arguments;
  if (trim(list).empty()) return arguments;
  for (const std::string& item : split(list, ',')) {
    const size_t equals = item.find('=');
    const bool named = equals != std::string::npos;
    if (!named && !arguments.empty() && !arguments.back().name.empty()) {
      refuse("--model: in {}, an argument without a name follows one with a name.",
             printable(layer));
    }
    arguments.push_back({named ? std::string(trim(item.substr(0, equals))) : "",
                         std::string(trim(named ? item.substr(equals + 1) : item))});
  }
  return arguments;
}

}  // namespace

std::vector<LayerSpec> parse_model(std::string_view text) {
  std::vector<LayerSpec> layers;
  for (text = trim(text); !text.empty(); text = trim(text)) {
    const auto is_letter = [](unsigned char c) { return std::isalnum(c) != 0 || c == '_'; };
    size_t length = std::find_if_not(text.begin(), text.end(), is_letter) - text.begin();
    if (length == 0) refuse(R"(--model: expected the name of a layer at "{}".)", printable(text));
    LayerSpec layer{.kind = std::string(text.substr(0, length))};
    std::string_view list;
    if (trim(text.substr(length)).starts_with('(')) {
      const size_t open = text.find('(');
      const size_t close = text.find_first_of("()", open + 1);
      if (close == std::string_view::npos || text[close] != ')') {
        refuse(R"(--model: the bracket is not closed in "{}".)", printable(text.substr(0, close)));
      }
      list = text.substr(open + 1, close - open - 1);
      length = close + 1;
    }
    layer.text = text.substr(0, length);
    layer.arguments = parse_arguments(list, layer.text);
    layers.push_back(std::move(layer));
    text = trim(text.substr(length));
    if (text.starts_with(',')) text.remove_prefix(1);
  }
  if (layers.empty()) refuse("--model has no layers.");
  return layers;
}

std::optional<std::string> LayerArguments::take(const std::string& name) {
  std::optional<std::string> found;
  for (size_t i = 0; i < spec_.arguments.size(); ++i) {
    const LayerSpec::Argument& argument = spec_.arguments[i];
    if (argument.name.empty() ? i != names_.size() : argument.name != name) continue;
    if (found) refuse("{} is given twice.", name);
    found = argument.value;
  }
  names_.push_back(name);
  return found;
}

std::string LayerArguments::require(const std::string& name) {
  const std::optional<std::string> value = take(name);
  if (!value) refuse("the argument {} is missing.", name);
  return *value;
}

Index LayerArguments::size(const std::string& name) {
  const std::string text = require(name);
  const Index value = text == "outputs" ? outputs_ : cli::parse_whole(text, 1, kLargestSize);
  spelled_.push_back(std::to_string(value));
  return value;
}

double LayerArguments::number(const std::string& name, cli::Bounds bounds) {
  const double value = cli::parse_number(require(name), bounds);
  spelled_.push_back(fmt::format("{}", value));
  return value;
}

double LayerArguments::number(const std::string& name, cli::Bounds bounds, double fallback) {
  const std::optional<std::string> text = take(name);
  const double value = text ? cli::parse_number(*text, bounds) : fallback;
  spelled_.push_back(fmt::format("{}={}", name, value));
  return value;
}

Index LayerArguments::whole(const std::string& name, Index least, Index fallback) {
  constexpr Index kMost = Index{1} << 16;
  const std::optional<std::string> text = take(name);
  const Index value = text ? cli::parse_whole(*text, least, kMost) : fallback;
  spelled_.push_back(fmt::format("{}={}", name, value));
  return value;
}

std::vector<Index> LayerArguments::sizes(const std::string& name) {
  const std::string text = take(name).value_or("none");
  std::vector<Index> values;
  for (const std::string& part : split(text, 'x')) {
    if (text != "none") values.push_back(cli::parse_whole(part, 1, kLargestSize));
  }
  spelled_.push_back(fmt::format("{}={}", name, text));
  return values;
}

bool LayerArguments::boolean(const std::string& name, bool fallback) {
  const std::optional<std::string> text = take(name);
  const bool value = text ? cli::parse_boolean(*text) : fallback;
  spelled_.push_back(fmt::format("{}={}", name, value));
  return value;
}

std::string LayerArguments::finish() const {
  if (names_.empty() && !spec_.arguments.empty()) refuse("it takes no arguments.");
  for (const LayerSpec::Argument& argument : spec_.arguments) {
    if (!argument.name.empty() && std::count(names_.begin(), names_.end(), argument.name) == 0) {
      refuse_name(argument.name, names_);
    }
  }
  if (spec_.arguments.size() > names_.size()) refuse("it takes only {}.", join(names_, ", "));
  return spelled_.empty() ? spec_.kind : fmt::format("{}({})", spec_.kind, join(spelled_, ", "));
}

}  // namespace lockstep
