#pragma once

#include "src/convert/huggingface/family.h"
#include "src/model/layers/attention.h"
#include "src/model/model.h"

namespace lockstep::huggingface {

// One of their tensors, which is some columns of one of our parameters.
struct TensorPlace {
  std::string name;
  std::string parameter;
  Index rows = 0;  // Of the parameter. 0 for a vector.
  Range columns;
  bool is_transposed = false;
  float offset = 0;  // Our values are theirs plus this.

  Shape shape() const;
  // Calls visit(their index, our index) for each value, given how wide the parameter is.
  template <class Visit>
  void for_each_value(Index all_columns, const Visit& visit) const;
};

// A decoder that both Lockstep and transformers can express.
struct Architecture {
  Family family;
  Index vocabulary = 0;
  Index context = 0;
  Index width = 0;
  Index mlp_width = 0;
  std::vector<AttentionArguments> blocks;
  double epsilon = 0;
  std::string activation;  // GPT-2's, in our words.
  bool mlp_bias = false;
  bool is_tied = false;

  // Takes the sizes from a model's first layers, and the family that is nearest.
  static Architecture guess(const Model& model, Index context);
  // Refuses another model, and says where it departs from this one.
  void check_describes(const Model& model) const;

  std::string canonical_spec() const;  // In the model language.
  // `prefix` goes before all names but the head's, as in "transformer.".
  std::vector<TensorPlace> tensors(const std::string& prefix) const;
  std::string usual_prefix() const { return family.is_gpt2 ? "transformer." : "model."; }
};

constexpr const char* kHeadName = "lm_head.weight";

template <class Visit>
void TensorPlace::for_each_value(Index all_columns, const Visit& visit) const {
  constexpr Index kBand = 16;  // Rows at a time, so that a transposition stays in the cache.
  const Index all_rows = std::max<Index>(rows, 1);
  for_each_piece(all_rows, is_transposed ? kBand : 1, [&](Range band) {
    for (Index column = 0; column < columns.size(); ++column) {
      for (Index row = band.begin; row < band.end; ++row)
        visit(is_transposed ? column * all_rows + row : row * columns.size() + column,
              row * all_columns + columns.begin + column);
    }
  });
}

}  // namespace lockstep::huggingface
