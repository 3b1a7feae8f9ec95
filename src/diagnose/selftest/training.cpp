#include <unistd.h>

#include "ops/base/machine.h"
#include "src/checkpoint/replica_check.h"
#include "src/data/array_dataset.h"
#include "src/diagnose/selftest/checks.h"
#include "src/infer/footprint.h"
#include "src/infer/library_plans.h"
#include "src/job/shared_errors.h"
#include "src/train/trainer.h"

namespace lockstep::selftest {
namespace {

constexpr int kSamples = 250;
constexpr int kFeatures = 80;
constexpr int kClasses = 4;
constexpr int kSteps = 12;

// Noise, with brighter features where the class says. The files go as soon as they are mapped.
ArrayDataset made_up_data() {
  using namespace std::string_literals;
  std::string inputs = "\0\0\x08\x02\0\0\0"s + static_cast<char>(kSamples) + "\0\0\0"s +
                       static_cast<char>(kFeatures);
  std::string labels = "\0\0\x08\x01\0\0\0"s + static_cast<char>(kSamples);
  for (int i = 0; i < kSamples * kFeatures; ++i) {
    inputs += static_cast<char>(Key(3).bits(i) % 128 +
                                (i % kClasses == i / kFeatures % kClasses ? 127 : 0));
    if (i < kSamples) labels += static_cast<char>(i % kClasses);
  }
  const io::Path stem =
      std::filesystem::temp_directory_path() / fmt::format("lockstep-{}-{}", host_name(), getpid());
  const io::PendingFile inputs_file(stem.string() + "-inputs");
  const io::PendingFile labels_file(stem.string() + "-labels");
  io::replace_file(inputs_file.temporary(), inputs);
  io::replace_file(labels_file.temporary(), labels);
  ArrayDataset data(inputs_file.temporary(), labels_file.temporary(), LossKind::kSoftmax);
  data.serve(Task(data.least_task()));
  return data;
}

struct Recipe {
  std::string name;
  const char* model;
  Codec codec;
  Precision precision = Precision::kFp32;
};

struct ShortRun {
  std::string digest;
  double loss_left = 0;  // As a share of the first step's.
};

ShortRun train_briefly(const Job& job, const Hardware& hardware, const ArrayDataset& data,
                       const Recipe& recipe) {
  TrainSettings settings{.optimizer = {.rate = 0.05, .momentum = 0.9},
                         .batch = kSamples / 2,
                         .exchange = {recipe.codec}};
  settings.optimizer.resolve();
  const Task& task = data.least_task();
  const auto build = [&] {
    Model model(recipe.model, task.input, kClasses);
    model.set_precision(recipe.precision);
    model.add_loss({});
    return model;
  };
  const Capacity capacity{.samples = settings.batch, .batch = settings.batch};
  const ExchangePlan plan = plan_exchange(settings.exchange, hardware, build().parameters());
  const Sampler sampler(data, task, settings, plan.shards());
  const MetaRun meta_run(*hardware.device, build(), task, capacity, sampler.passes());
  choose_plans(job, *hardware.device, meta_run.meta.library_ops());
  Replica replica(*hardware.device, build(), task, capacity);
  Parameters& parameters = replica.model.parameters();
  parameters.initialize(*replica.stream, settings.key(Purpose::kWeights));
  Trainer trainer(job, hardware.backend, plan, settings, sampler, replica);
  std::vector<double> losses;
  abort_on_lone_failure(job, [&] {
    for (TrainState state; state.step < kSteps;) {
      losses.push_back(trainer.step(state, 0.05, kNoRequest).totals.loss);
    }
    replica.stream->synchronize();
    return ExitStatus::kDone;
  });
  return {replica_digest(parameters.state_dict(), *replica.stream), losses.back() / losses.front()};
}

}  // namespace

void check_training(const Job& job, const Hardware& hardware, const OnFinding& report) {
  std::unique_ptr<ArrayDataset> data;
  run_and_share_errors(job, [&] { data = std::make_unique<ArrayDataset>(made_up_data()); });
  constexpr const char* kPerceptron = "dense(128) relu dropout(0.1) dense(outputs)";
  constexpr const char* kMixed =
      "reshape(2x2x20) conv(16,3,pad=1) batchnorm relu reshape(4x16) residual{attention(2)} "
      "flatten "
      "dense(outputs)";
  const bool has_bf16 =
      std::ranges::min(job.all_gather(
          int{hardware.device->is_host() || hardware.device->multiplies(DType::kBf16)})) != 0;
  for (const Recipe& recipe : {Recipe{"fp16 run", kPerceptron, Codec::kFp16},
                               Recipe{"1bit run", kPerceptron, Codec::kOneBit},
                               Recipe{"conv and attention run", kMixed, Codec::kFp16,
                                      has_bf16 ? Precision::kBf16 : Precision::kFp16}}) {
    const ShortRun first = train_briefly(job, hardware, *data, recipe);
    const std::vector<std::string> digests =
        job.all_gather(train_briefly(job, hardware, *data, recipe).digest);
    const auto unequal =
        static_cast<double>(job.size() - std::ranges::count(digests, first.digest));
    report({recipe.name + " repeats", unequal, 0});
    report({recipe.name + " learns", first.loss_left, 0.6});
  }
}

}  // namespace lockstep::selftest
