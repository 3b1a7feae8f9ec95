#pragma once

#include "src/checkpoint/saved_run.h"
#include "src/data/training/train_data.h"
#include "src/train/flags.h"

// The one place where a run's settings are merged. From the weakest to the strongest, they come
// from the defaults, the defaults for fine-tuning, the model of --init, the checkpoint, the run's
// last start, the config file and the command line. It takes three calls, since the flags say where
// the checkpoint and the data are.
namespace lockstep {

// Every rank calls it. Without --train, it takes the files and other local flags of the last start.
// It refuses flags that are missing or contradict each other. The settings that no checkpoint
// keeps are then final.
void resolve_local_flags(const Job& job, TrainFlags& bound);

// `saved` is the run that is resumed and `initial` the model of --init. Either may be null.
TrainSettings resolve_settings(TrainFlags& bound, const SavedRun* saved, const SavedModel* initial,
                               Notes& notes);

// Once the data is read: a batch and a number of epochs that suit it, where none are given.
TrainSettings resolve_length(TrainSettings settings, const TrainData& data, Notes& notes);

}  // namespace lockstep
