#include "src/model/passes/freezing.h"

#include <fnmatch.h>

#include "ops/base/text.h"

namespace lockstep {
namespace {

bool is_named_by(const std::string& name, const std::string& pattern) {
  std::string path;
  for (const std::string& part : split(name, '/')) {
    path += (path.empty() ? "" : "/") + part;
    if (fnmatch(pattern.c_str(), path.c_str(), 0) == 0 ||
        part.substr(0, part.rfind('_')) == pattern)
      return true;
  }
  return false;
}

}  // namespace

void freeze_matching(const std::vector<Parameter*>& parameters, const std::string& pattern) {
  bool found = pattern == "none";
  for (Parameter* parameter : parameters) {
    if (!is_named_by(parameter->name, pattern)) continue;
    if (parameter->role == Parameter::Role::kTable && !parameter->is_operand)
      refuse("--freeze: {} belongs to a softmax tree, which cannot be frozen.", parameter->name);
    found = parameter->is_frozen = true;
  }
  if (!found)
    refuse(R"(--freeze: "{}" matches no layer with weights. Their names run from {} to {}.)",
           printable(pattern), parameters.front()->name, parameters.back()->name);
}

}  // namespace lockstep
