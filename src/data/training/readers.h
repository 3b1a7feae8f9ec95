#pragma once

#include "src/data/training/hold_out.h"

// A reader for each kind of training data, and what they share.
namespace lockstep {

Model read_data(const DataRequest& request, const ArraySettings& own, TrainData& data);
Model read_data(const DataRequest& request, const PictureSettings& own, TrainData& data);
Model read_data(const DataRequest& request, const TableSettings& own, TrainData& data);
Model read_data(const DataRequest& request, const CorpusSettings& own, TrainData& data);

constexpr std::string_view kOnAmounts = "Give --loss mse for a regression, or --loss softmax.";

// Returns how many outputs the model has.
Index check_output(const Model& model, const Task& task, const std::string& labels);
std::string_view advice_on_outputs(const DataRequest& request);

// Gives `data` its training samples, and those of `valid` or the ones that were `held` out.
template <class Samples>
void hand_over(const DataRequest& request, const Samples& train, std::optional<Samples> valid,
               const std::optional<Subset>& held, TrainData& data) {
  if (valid) {
    std::ranges::copy(valid->findings, std::back_inserter(data.findings));
    limit_size(request, *valid);
    find_trained_samples(request, *valid, "valid", data);
  } else if (held) {
    valid.emplace(train).subset = *held;
  }
  data.findings.insert(data.findings.begin(), train.findings.begin(), train.findings.end());
  data.train = std::make_unique<Samples>(train);
  if (valid) data.valid = std::make_unique<Samples>(std::move(*valid));
}

}  // namespace lockstep
