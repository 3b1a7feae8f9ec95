#pragma once

#include "src/data/subset.h"
#include "src/data/training/train_data.h"

// A hash of each sample's inputs gives it a score from 0 to 1, and --valid-split holds out those
// that score below the share. So a sample is on the same side under any seed, in any order and
// beside any other samples, and its copies are there too. A text is split by documents, but a long
// document gives that share of its end.
//
// These functions add to `data` what was held out and what is trained on.
namespace lockstep {

constexpr Index kLongDocument = 8192;  // In tokens.

// Takes samples out of `train`, if the settings ask for that, and returns those to validate on.
std::optional<Subset> hold_out(const DataRequest& request, SampleFile& train, TrainData& data);
// The same for a text. Returns the parts to train on, and those to validate on.
std::pair<std::vector<Range>, std::vector<Range>> hold_out(const DataRequest& request,
                                                           const Corpus& text, TrainData& data);

// Says so if the file of --valid or --test shares samples with training.
void find_trained_samples(const DataRequest& request, const SampleFile& scored,
                          std::string_view flag, TrainData& data);

// Cuts a file of --valid down to --valid-size.
void limit_size(const DataRequest& request, SampleFile& valid);

}  // namespace lockstep
