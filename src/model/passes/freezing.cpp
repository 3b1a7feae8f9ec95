#include "src/model/passes/freezing.h"

#include <fnmatch.h>

#include <charconv>
#include <set>

#include "ops/base/text.h"

namespace lockstep {
namespace {

// To the shell, [1-16] would be the digits 1 and 6. This tries each number that the name has.
bool matches(const std::string& name, const std::string& pattern) {
  const char* end = pattern.data() + pattern.size();
  for (size_t open = pattern.find('['); open != std::string::npos;
       open = pattern.find('[', open + 1)) {
    Range numbers;
    const auto low = std::from_chars(&pattern[open + 1], end, numbers.begin);
    if (low.ec != std::errc() || *low.ptr != '-') continue;
    const auto high = std::from_chars(low.ptr + 1, end, numbers.end);
    if (high.ec != std::errc() || *high.ptr != ']' || numbers.end < 10) continue;
    for (size_t at = name.find('_'); at != std::string::npos; at = name.find('_', at + 1)) {
      Index number = -1;
      std::from_chars(&name[at + 1], name.data() + name.size(), number);
      if (number >= numbers.begin && number <= numbers.end &&
          matches(name, fmt::format("{}{}{}", pattern.substr(0, open), number, high.ptr + 1)))
        return true;
    }
    return false;
  }
  return fnmatch(pattern.c_str(), name.c_str(), 0) == 0;
}

// Folds residual_1, residual_2 and residual_3 into residual_[1-3].
std::string folded(const std::vector<std::string>& names) {
  std::vector<std::string> runs;
  for (size_t begin = 0, end = 0; begin < names.size(); begin = end) {
    const std::string kind = names[begin].substr(0, names[begin].rfind('_') + 1);
    Index first = 0;
    std::from_chars(&names[begin][kind.size()], names[begin].data() + names[begin].size(), first);
    const auto number = [&](size_t place) { return first + static_cast<Index>(place - begin); };
    for (end = begin + 1; end < names.size() && names[end] == kind + std::to_string(number(end));)
      ++end;
    runs.push_back(end == begin + 1 ? names[begin]
                                    : fmt::format("{}[{}-{}]", kind, first, number(end - 1)));
  }
  return join(runs, ", ");
}

}  // namespace

bool is_named_by(const std::string& name, const std::string& pattern) {
  std::string path;
  for (const std::string& part : split(name, '/')) {
    path += (path.empty() ? "" : "/") + part;
    if (matches(path, pattern) || part.substr(0, part.rfind('_')) == pattern) return true;
  }
  return false;
}

void freeze_parameter(Parameter& parameter, std::string_view flag) {
  if (parameter.role == Parameter::Role::kTable && !parameter.is_operand)
    refuse("{}: {} belongs to a softmax tree, which cannot be frozen.", flag, parameter.name);
  parameter.is_frozen = true;
}

void freeze_matching(const std::vector<Parameter*>& parameters, const std::string& pattern) {
  bool found = pattern == "none";
  for (Parameter* parameter : parameters) {
    if (!is_named_by(parameter->name, pattern)) continue;
    freeze_parameter(*parameter, "--freeze");
    found = true;
  }
  if (!found)
    refuse(R"(--freeze: "{}" matches no layer with weights. Their names run from {} to {}.)",
           printable(pattern), parameters.front()->name, parameters.back()->name);
}

std::string describe_frozen(const Parameters& parameters) {
  std::vector<std::string> layers;
  std::array<std::set<std::string>, 2> with;  // Parameters that train, and frozen ones.
  Index trained = 0;
  for (const Parameter* parameter : parameters.all()) {
    const std::string layer = parameter->name.substr(0, parameter->name.find('/'));
    if (layers.empty() || layers.back() != layer) layers.push_back(layer);
    with[parameter->is_frozen ? 1 : 0].insert(layer);
    trained += parameter->is_trained() ? parameter->range.size() : 0;
  }
  if (with[1].empty()) return "";
  std::string text = fmt::format("training {} of {}", with_commas(trained),
                                 count_of(parameters.count(), "parameter"));
  for (const bool in_part : {false, true}) {
    std::vector<std::string> names;
    std::ranges::copy_if(layers, std::back_inserter(names), [&](const std::string& layer) {
      return with[1].contains(layer) && with[0].contains(layer) == in_part;
    });
    if (!names.empty())
      text += fmt::format("; frozen{}: {}", in_part ? " in part" : "", folded(names));
  }
  return text;
}

}  // namespace lockstep
