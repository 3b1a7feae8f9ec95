#pragma once

#include "src/checkpoint/saved_model.h"

namespace lockstep {

// Gives the scores of the token that follows a text. It is quickest if the text starts as the last
// did.
class Predictor {
 public:
  virtual ~Predictor() = default;
  virtual std::vector<double> scores_after(const std::vector<Index>& text) = 0;
};

// A model that came from elsewhere, or has a tokenizer, sees a text as it is. Any other sees it
// after the vocabulary's start token, as it saw its training text.
inline bool sees_bare_text(const Task& task) {
  return task.pretrained || task.vocabulary->tokenizer();
}

// `longest` is the length that the text will reach.
std::unique_ptr<Predictor> make_predictor(Device& device, const io::Checkpoint& checkpoint,
                                          SavedModel saved, Index longest);

}  // namespace lockstep
