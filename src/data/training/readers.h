#pragma once

#include "src/data/training/train_data.h"

// A reader for each kind of training data, and what they share.
namespace lockstep {

Model read_data(const DataRequest& request, const ArraySettings& own, TrainData& data);
Model read_data(const DataRequest& request, const PictureSettings& own, TrainData& data);
Model read_data(const DataRequest& request, const TableSettings& own, TrainData& data);
Model read_data(const DataRequest& request, const CorpusSettings& own, TrainData& data);

// How many of the training samples or tokens go to validation.
Index held_out(const DataSettings& data, Index size, const std::string& name);
Index capped(const DataSettings& data, Index size);  // By --valid-size.

// Returns how many outputs the model has.
Index check_output(const Model& model, const Task& task, const std::string& labels);
std::string_view advice_on_outputs(const DataRequest& request);

// Moves samples to validation, if the settings ask for that.
template <class Samples>
std::optional<Samples> hold_out(const DataRequest& request, Samples& train,
                                const std::string& name) {
  const Index count = held_out(request.files, train.size(), name);
  if (count == 0) return {};
  Samples valid = train;
  std::tie(valid.subset, train.subset) = train.subset.split(request.split_key, count);
  return valid;
}

template <class Samples>
void validate_on(const DataRequest& request, Samples valid, TrainData& data) {
  if (const Index size = capped(request.files, valid.size()); size < valid.size())
    valid.subset = valid.subset.split(request.split_key, size).first;
  data.valid = std::make_unique<Samples>(std::move(valid));
}

}  // namespace lockstep
