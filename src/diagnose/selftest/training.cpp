#include <unistd.h>

#include "ops/base/machine.h"
#include "src/data/array_dataset.h"
#include "src/diagnose/selftest/checks.h"
#include "src/infer/library_plans.h"
#include "src/job/together.h"
#include "src/train/stepper.h"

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
  return {inputs_file.temporary(), labels_file.temporary(), LossKind::kSoftmax};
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

ShortRun train_briefly(const World& world, const Hardware& hardware, const ArrayDataset& data,
                       const Recipe& recipe) {
  TrainSettings settings{.optimizer = {.rate = 0.05, .momentum = 0.9},
                         .batch = kSamples / 2,
                         .exchange = {recipe.codec}};
  settings.precision = recipe.precision;
  settings.optimizer.resolve();
  Model model(recipe.model, data.least_task().input, kClasses);
  model.set_precision(recipe.precision);
  const ExchangePlan plan = plan_exchange(settings.exchange, hardware, model.parameters());
  Replica replica(*hardware.device, std::move(model), data.least_task(),
                  {settings.batch, settings.batch});
  Parameters& parameters = replica.model.parameters();
  parameters.initialize(*replica.stream, settings.key(Purpose::kWeights));
  Stepper stepper(world, hardware.backend, settings, plan, replica, data);
  choose_plans(world, replica, stepper.passes());
  std::vector<double> losses;
  abort_on_lone_failure(world, [&] {
    for (TrainState position; position.step < kSteps;) {
      losses.push_back(stepper.step(position, 0.05, kNoRequest).totals.loss);
    }
    replica.stream->synchronize();
    return ExitStatus::kDone;
  });
  io::Checkpoint weights;
  parameters.save(*replica.stream, parameters.values(), "model", weights);
  return {weights.weights_digest(), losses.back() / losses.front()};
}

}  // namespace

std::vector<Finding> check_training(const World& world, const Hardware& hardware) {
  std::unique_ptr<ArrayDataset> data;
  together(world, [&] { data = std::make_unique<ArrayDataset>(made_up_data()); });
  std::vector<Finding> findings;
  constexpr const char* kPerceptron = "dense(128) relu dropout(0.1) dense(outputs)";
  constexpr const char* kMixed =
      "reshape(2x2x20) conv(16,3,pad=1) batchnorm relu reshape(4x16) residual{attention(2)} "
      "flatten "
      "dense(outputs)";
  const bool has_bf16 =
      std::ranges::min(world.gather(
          int{hardware.device->is_host() || hardware.device->multiplies(DType::kBf16)})) != 0;
  for (const Recipe& recipe : {Recipe{"fp16 run", kPerceptron, Codec::kFp16},
                               Recipe{"1bit run", kPerceptron, Codec::kOneBit},
                               Recipe{"conv and attention run", kMixed, Codec::kFp16,
                                      has_bf16 ? Precision::kBf16 : Precision::kFp16}}) {
    const ShortRun first = train_briefly(world, hardware, *data, recipe);
    const std::vector<std::string> digests =
        world.gather(train_briefly(world, hardware, *data, recipe).digest);
    const auto unequal =
        static_cast<double>(world.size() - std::ranges::count(digests, first.digest));
    findings.push_back({recipe.name + " repeats", unequal, 0});
    findings.push_back({recipe.name + " learns", first.loss_left, 0.6});
  }
  return findings;
}

}  // namespace lockstep::selftest
