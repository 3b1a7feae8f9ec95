#include "src/model/spec.h"

#include <algorithm>
#include <cctype>

#include "ops/base/error.h"

namespace lockstep {
namespace {

constexpr Index kLargestSize = Index{1} << 31;
constexpr size_t kLongestText = size_t{1} << 20;
constexpr int kDeepest = 16;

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

// Takes layers off the text, up to its end or a closing brace.
std::vector<LayerSpec> parse_layers(std::string_view& text, int depth) {
  std::vector<LayerSpec> layers;
  for (text = trim(text); !text.empty() && !text.starts_with('}'); text = trim(text)) {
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
    text = trim(text.substr(length));
    if (text.starts_with('{')) {
      if (depth == kDeepest)
        refuse("--model: {} is nested beyond the limit of {} blocks.", printable(layer.text),
               kDeepest);
      text.remove_prefix(1);
      layer.body = parse_layers(text, depth + 1);
      if (text.empty()) refuse("--model: the brace after {} is not closed.", printable(layer.text));
      if (layer.body.empty())
        refuse("--model: the braces after {} hold no layers.", printable(layer.text));
      text = trim(text.substr(1));
    }
    layers.push_back(std::move(layer));
    if (text.starts_with(',')) text.remove_prefix(1);
  }
  return layers;
}

}  // namespace

std::vector<LayerSpec> parse_model(std::string_view text) {
  if (text.size() > kLongestText)
    refuse("--model is longer than the limit of {} characters.", with_commas(kLongestText));
  std::vector<LayerSpec> layers = parse_layers(text, 0);
  if (!text.empty()) refuse(R"(--model: no brace is open at "{}".)", printable(text));
  if (layers.empty()) refuse("--model has no layers.");
  return layers;
}

std::string to_spec(const std::vector<LayerSpec>& layers) {
  std::vector<std::string> canonical_spec;
  for (const LayerSpec& layer : layers) {
    std::vector<std::string> arguments;
    arguments.reserve(layer.arguments.size());
    for (const auto& [name, value] : layer.arguments)
      arguments.push_back(name.empty() ? value : fmt::format("{}={}", name, value));
    canonical_spec.push_back(layer.kind +
                             (arguments.empty() ? "" : "(" + join(arguments, ", ") + ")") +
                             (layer.body.empty() ? "" : "{" + to_spec(layer.body) + "}"));
  }
  return join(canonical_spec, " ");
}

std::string to_spec(Sides sides) {
  return sides[0] == sides[1] ? std::to_string(sides[0]) : fmt::format("{}x{}", sides[0], sides[1]);
}

Sides parse_sides(std::string_view text, Index least) {
  constexpr Index kLongestSide = 1 << 10;
  const size_t cross = text.find('x');
  return {cli::parse_whole(text.substr(0, cross), least, kLongestSide),
          cli::parse_whole(cross == std::string_view::npos ? text : text.substr(cross + 1), least,
                           kLongestSide)};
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
  canonical_spec_.push_back(std::to_string(value));
  return value;
}

double LayerArguments::number(const std::string& name, cli::Bounds bounds) {
  const double value = cli::parse_number(require(name), bounds);
  canonical_spec_.push_back(fmt::format("{}", value));
  return value;
}

double LayerArguments::number(const std::string& name, cli::Bounds bounds, double fallback) {
  const std::optional<std::string> text = take(name);
  const double value = text ? cli::parse_number(*text, bounds) : fallback;
  canonical_spec_.push_back(fmt::format("{}={}", name, value));
  return value;
}

Index LayerArguments::whole(const std::string& name, Index least, Index fallback) {
  constexpr Index kMost = Index{1} << 16;
  const std::optional<std::string> text = take(name);
  const Index value = text ? cli::parse_whole(*text, least, kMost) : fallback;
  canonical_spec_.push_back(fmt::format("{}={}", name, value));
  return value;
}

std::vector<Index> LayerArguments::sizes(const std::string& name) {
  const std::string text = take(name).value_or("none");
  std::vector<Index> values;
  for (const std::string& part : split(text, 'x')) {
    if (text != "none") values.push_back(cli::parse_whole(part, 1, kLargestSize));
  }
  canonical_spec_.push_back(fmt::format("{}={}", name, text));
  return values;
}

bool LayerArguments::boolean(const std::string& name, bool fallback) {
  const std::optional<std::string> text = take(name);
  const bool value = text ? cli::parse_boolean(*text) : fallback;
  canonical_spec_.push_back(fmt::format("{}={}", name, value));
  return value;
}

bool LayerArguments::option(const std::string& name) {
  const bool value = cli::parse_boolean(take(name).value_or("false"));
  if (value) canonical_spec_.push_back(name + "=true");
  return value;
}

Index LayerArguments::optional_size(const std::string& name) {
  const std::optional<std::string> text = take(name);
  const Index value = text ? cli::parse_whole(*text, 1, kLargestSize) : 0;
  if (text) canonical_spec_.push_back(fmt::format("{}={}", name, value));
  return value;
}

double LayerArguments::optional_number(const std::string& name, cli::Bounds bounds) {
  const std::optional<std::string> text = take(name);
  const double value = text ? cli::parse_number(*text, bounds) : 0;
  if (text) canonical_spec_.push_back(fmt::format("{}={}", name, value));
  return value;
}

Sides LayerArguments::sides(const std::string& name) {
  const Sides value = parse_sides(require(name), 1);
  canonical_spec_.push_back(to_spec(value));
  return value;
}

Sides LayerArguments::sides(const std::string& name, Sides fallback) {
  const Sides value = parse_sides(take(name).value_or(to_spec(fallback)), 1);
  canonical_spec_.push_back(fmt::format("{}={}", name, to_spec(value)));
  return value;
}

std::string LayerArguments::word(const std::string& name, const std::string& fallback) {
  std::string value = take(name).value_or(fallback);
  canonical_spec_.push_back(fmt::format("{}={}", name, value));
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
  return canonical_spec_.empty() ? spec_.kind
                                 : fmt::format("{}({})", spec_.kind, join(canonical_spec_, ", "));
}

}  // namespace lockstep
