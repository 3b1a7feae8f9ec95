#pragma once

#include <span>
#include <string>
#include <vector>

#include "src/job/flag_value.h"

namespace lockstep::cli {

using Arguments = std::span<const std::string>;

enum class Role {
  kLocal,    // Concerns this start of the program only.
  kDefines,  // Helps decide a run's result, so checkpoints keep it.
};

struct Flag {
  std::string name;
  Value value;
  std::string fallback;  // Parsed before anything else. Empty: there is none.
  std::string help;
  Role role = Role::kLocal;
  std::string topic;
  bool given = false;

  // A refusal names `origin`, or else the flag.
  void set(const std::string& text, const std::string& origin = "") const;
};

// The flags of a subcommand. All of them also take --config and --help.
class Flags {
 public:
  void topic(std::string name, Role role = Role::kLocal);
  void add(std::string name, Value value, std::string fallback, std::string help);
  // The argument that stands without a flag: one, unless it repeats.
  void operand(Value value);

  // Flags win over the config file, and a later flag over an earlier one.
  void parse(Arguments arguments);

  const std::vector<Flag>& all() const { return flags_; }
  bool given(std::string_view name) const;
  std::string help() const;

 private:
  Flag& find(const std::string& name, const std::string& complaint);
  void read_config(const io::Path& path);

  std::vector<Flag> flags_;
  std::optional<Value> operand_;
  std::string topic_ = "Flags";
  Role role_ = Role::kLocal;
};

}  // namespace lockstep::cli
