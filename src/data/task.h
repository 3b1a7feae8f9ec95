#pragma once

#include <memory>

#include "src/data/vocabulary.h"
#include "src/model/model.h"

namespace lockstep {

struct Column {
  std::string name;
  bool is_text = false;
  std::vector<std::string> categories;  // Of a text.
  double mean = 0;                      // The model sees (number - mean) / deviation.
  double deviation = 1;

  Index width() const { return is_text ? std::ssize(categories) : 1; }
};

// How the rows of a table become samples.
struct Schema {
  std::vector<Column> features;
  std::vector<Column> targets;

  Index inputs() const;
  Index outputs(LossKind loss) const;
};

// For each channel of an image, or each value of a row. Empty: nothing is normalised.
struct Normalization {
  std::vector<float> mean;
  std::vector<float> deviation;
};

// What a model takes and gives. With it a checkpoint can read new data.
struct Task {
  LossKind loss = LossKind::kSoftmax;
  Shape input;
  Index outputs = 0;
  std::shared_ptr<const Vocabulary> vocabulary;  // Null unless the samples are text.
  std::shared_ptr<const Schema> schema;          // Null unless they are rows of a table.
  Normalization normalization;
  bool crops = false;  // Larger images are cut to the input's size.

  // build_model sets the rest.
  Index ids = 0;                // How many different ones a sample may hold. 0: it holds values.
  bool every_position = false;  // The model predicts a token at each place of a sample.
  // A text is read as streams, one for each sample of a batch, and each batch goes on where the
  // last one ended.
  bool streams = false;

  Model build_model(const std::string& text);
  // Refuses a model that reads what it is to predict, and returns notes on lesser leaks. One that a
  // checkpoint holds only gets a note, since every checkpoint must go on opening.
  std::vector<std::string> check_causality(const Model& model, bool was_trained) const;

  Index labels_in_sample() const {
    return !takes_classes(loss) ? 0 : every_position ? input.front() : 1;
  }
  Metric metric() const {
    return vocabulary            ? Metric::kPerplexity
           : is_regression(loss) ? Metric::kRmse
                                 : Metric::kAccuracy;
  }
  bool has_many_classes() const {
    return !vocabulary && loss == LossKind::kSoftmax && outputs > 10;
  }
};

}  // namespace lockstep
