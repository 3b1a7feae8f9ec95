#pragma once

#include <array>
#include <map>
#include <set>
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

// Where a flag's value comes from. Each overrides those before it.
enum class Source {
  kDefault,
  kImplied,
  kFineTuning,
  kInit,
  kCheckpoint,
  kLastStart,
  kConfig,
  kCommandLine
};

inline constexpr std::array<Named<Source>, 8> kSources{{{"default", Source::kDefault},
                                                        {"other flags", Source::kImplied},
                                                        {"fine-tuning", Source::kFineTuning},
                                                        {"init", Source::kInit},
                                                        {"checkpoint", Source::kCheckpoint},
                                                        {"last start", Source::kLastStart},
                                                        {"config", Source::kConfig},
                                                        {"command line", Source::kCommandLine}}};

struct Flag {
  std::string name;
  Value value;
  std::string fallback;  // Parsed before anything else. Empty: there is none.
  std::string help;
  Role role = Role::kLocal;
  std::string topic;
  Source source = Source::kDefault;

  bool given() const { return source >= Source::kLastStart; }  // By the user, now or then.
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

  // These two exclude each other, so either one on the command line overrides the other in a file.
  void mutually_exclusive(const std::string& one, const std::string& other);

  // Flags win over the config file, and a later flag over an earlier one.
  void parse(Arguments arguments);
  // Sets a flag, unless its value has a stronger source. Returns whether it did.
  bool offer(const std::string& name, const std::string& text, Source source);

  const std::vector<Flag>& all() const { return flags_; }
  const std::optional<Value>& operand() const { return operand_; }
  bool given(std::string_view name) const;
  std::set<std::string> stated() const;  // The names of those on the command line or in its file.
  bool has_config() const { return has_config_; }
  std::string help() const;

 private:
  Flag& find(const std::string& name, const std::string& complaint);
  void read_config(const io::Path& path, const std::set<std::string>& overridden);

  std::vector<Flag> flags_;
  std::multimap<std::string, std::string> exclusive_;
  std::optional<Value> operand_;
  std::string topic_ = "Flags";
  Role role_ = Role::kLocal;
  bool has_config_ = false;
};

}  // namespace lockstep::cli
