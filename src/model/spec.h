#pragma once

#include <array>
#include <optional>
#include <string>
#include <vector>

#include "src/job/flag_value.h"

// The model language: layers, each a word with optional arguments, as in dense(10, bias=false).
// A block has more layers in braces.
namespace lockstep {

struct LayerSpec {
  struct Argument {
    std::string name;  // Empty if it was given by position.
    std::string value;
  };

  std::string kind;
  std::vector<Argument> arguments;
  std::string text;  // As the user wrote it, without its body.
  std::vector<LayerSpec> body;
};

using Sides = std::array<Index, 2>;  // Height and width.

Sides parse_sides(std::string_view text, Index least);  // As in 3, or 3x5.
std::string to_spec(Sides sides);

std::vector<LayerSpec> parse_model(std::string_view text);
std::string to_spec(const std::vector<LayerSpec>& layers);

// Parses a layer's arguments, which must be asked for in their positional order. It records their
// values for `finish`.
class LayerArguments {
 public:
  LayerArguments(const LayerSpec& spec, Index outputs) : spec_(spec), outputs_(outputs) {}

  Index size(const std::string& name);  // A positive number, or the word `outputs`.
  Index whole(const std::string& name, Index least, Index fallback);
  std::vector<Index> sizes(const std::string& name);  // As in 64x32. Default: none.
  double number(const std::string& name, cli::Bounds bounds);
  double number(const std::string& name, cli::Bounds bounds, double fallback);
  bool boolean(const std::string& name, bool fallback);
  // `finish` prints these three kinds only if the user gave them.
  bool option(const std::string& name);
  Index optional_size(const std::string& name);                         // Default: 0.
  double optional_number(const std::string& name, cli::Bounds bounds);  // Default: 0.
  Sides sides(const std::string& name);
  Sides sides(const std::string& name, Sides fallback);
  std::string word(const std::string& name, const std::string& fallback);

  // Refuses arguments that nothing asked for. Returns the layer with every default spelled out.
  std::string finish() const;

 private:
  std::optional<std::string> take(const std::string& name);
  std::string require(const std::string& name);

  const LayerSpec& spec_;
  Index outputs_;
  std::vector<std::string> names_;
  std::vector<std::string> canonical_spec_;
};

}  // namespace lockstep
