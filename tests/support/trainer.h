#pragma once

#include "src/train/trainer.h"
#include "tests/support/numbers.h"
#include "tests/support/thread_ranks.h"

namespace lockstep::test {

// Enough features for the weights of a single dense layer to go through the codec.
constexpr Index kFeatures = 1100;
constexpr Index kClasses = 4;

struct RandomSamples : Dataset {
  Index size() const override { return 23; }
  void read(Index sample, const SampleBuffers& buffers, Index slot) const override {
    std::ranges::copy(features_of(sample), buffers.inputs.begin() + slot * kFeatures);
    buffers.labels[slot] = sample % kClasses;
  }
  Vector features_of(Index sample) const {
    return is_poisoned ? Vector(kFeatures, NAN) : normal_values(kFeatures, sample + 1, 0.1F);
  }

  bool is_poisoned = false;
};

inline TrainSettings settings_for(Codec codec, ops::UpdateRule rule, Index shards = 0) {
  TrainSettings settings{.model = "dense(outputs)",
                         .optimizer = {.rule = rule, .rate = 0.01, .momentum = 0.5},
                         .batch = 10,
                         .exchange = {.codec = codec, .shards = shards}};
  settings.optimizer.resolve();
  return settings;
}

inline Model with_loss(Model model, LossKind kind = LossKind::kSoftmax) {
  model.add_loss({kind});
  return model;
}

// One rank of a run on the CPU.
struct TestRank {
  TestRank(const ProcessGroup& group, TrainSettings given)
      : job(group), settings(std::move(given)) {
    parameters.initialize(stream, Key(1));
  }

  StepResult step(unsigned requests = kNoRequest) {
    return trainer.step(state, settings.optimizer.rate.value_or(0), requests);
  }

  StateDict state_dict() { return trainer.state_dict(state); }

  // This rank's values of the tensors whose paths start so.
  Vector values_under(std::string_view prefix) {
    Vector values;
    for (const StateTensor& tensor : state_dict()) {
      if (tensor.path.starts_with(prefix) && tensor.worker == StateTensor::kAll)
        std::ranges::copy(tensor.values, std::back_inserter(values));
    }
    return values;
  }

  Job job;
  TrainSettings settings;
  Hardware hardware{.device = make_cpu_device(1), .topology = job.topology()};
  RandomSamples data;
  Task task{LossKind::kSoftmax, {kFeatures}, kClasses};
  Replica replica{*hardware.device,
                  with_loss({settings.model, task.input, kClasses}),
                  task,
                  {settings.batch, settings.batch}};
  Stream& stream = *replica.stream;
  Parameters& parameters = replica.model.parameters();
  ExchangePlan plan = plan_exchange(settings.exchange, hardware, parameters);
  Sampler sampler{data, task, settings, plan.shards()};
  Trainer trainer{job, hardware.backend, plan, settings, sampler, replica};
  TrainState state;
};

// A sum and a vote. Three shards make the bits the same on one to three ranks.
inline std::vector<TrainSettings> every_reduction() {
  std::vector all{settings_for(Codec::kOneBit, ops::UpdateRule::kAdamW, 3),
                  settings_for(Codec::kVote, ops::UpdateRule::kSignum, 3)};
  for (TrainSettings& settings : all) {
    settings.model = "dense(16) batchnorm relu dropout(0.1) dense(outputs)";
    settings.optimizer.clip_norm = 1;
  }
  return all;
}

}  // namespace lockstep::test
