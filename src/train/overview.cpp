#include "src/train/overview.h"

#include "src/checkpoint/saved_json.h"
#include "src/data/training/class_weights.h"
#include "src/model/layer_table.h"
#include "src/model/passes/freezing.h"

namespace lockstep {
namespace {

std::string describe_data(const TrainData& data, const TrainSettings& settings) {
  const Task& task = data.task;
  std::string text = fmt::format("data: {} to train on", count_of(data.train->size(), "sample"));
  if (data.valid) text += fmt::format(", {} to validate", with_commas(data.valid->size()));
  if (data.test) text += fmt::format(", {} to test", with_commas(data.test->size()));
  const std::string outputs = task.vocabulary
                                  ? fmt::format("a vocabulary of {} {}", with_commas(task.outputs),
                                                task.vocabulary->tokenizer()
                                                    ? "tokens"
                                                    : name_in(kTokenKinds, task.vocabulary->kind()))
                              : takes_classes(task.loss) ? with_commas(task.outputs) + " classes"
                                                         : count_of(task.outputs, "target");
  return fmt::format("{}; {}; batch {}{}", text, outputs, settings.batch,
                     task.streams ? ", as streams" : "");
}

std::string format_flops(double count) {
  size_t prefix = 0;
  constexpr std::array kPrefixes{"", "k", "M", "G", "T", "P", "E", "Z"};
  for (; count >= 999.5 && prefix + 1 < kPrefixes.size(); ++prefix) count /= 1000;
  return fmt::format("{:.3g} {}FLOP", count, kPrefixes[prefix]);
}

}  // namespace

std::string overview_of_run(const TrainSettings& settings, const TrainData& data,
                            const Model& model, const RunMemory& memory, const Trainer& trainer) {
  std::vector<std::string> lines = data.findings;
  lines.push_back(describe_data(data, settings));
  if (!data.class_weights.empty())
    lines.push_back(describe_class_weights(data.class_weights, data.task));
  if (settings.dry_run && !data.example.empty())
    lines.push_back("an example, with what the loss covers in [[brackets]]:\n" + data.example);
  lines.push_back(layer_table(model, data.task.input));
  if (std::string frozen = describe_frozen(model.parameters()); !frozen.empty()) {
    const AdapterSettings& lora = settings.lora;
    lines.push_back(
        lora.rank == 0
            ? std::move(frozen)
            : fmt::format("{}: LoRA of rank {} and alpha {} on {}; all else is frozen",
                          frozen.substr(0, frozen.find(';')), lora.rank, lora.alpha,
                          count_of(std::ssize(adapters_in(model.graph())), "projection")));
  }
  lines.insert(lines.end(), {fmt::format("precision: {}", name_in(kPrecisions, model.precision())),
                             memory.describe(), trainer.describe_exchange()});
  if (!memory.why_partition.empty())
    lines.push_back(
        fmt::format("partition: node, {}\n  {}", memory.why_partition, trainer.describe_gather()));
  return join(lines, "\n");
}

std::string cost_of_run(const Model& model, const Trainer& trainer, Remaining remaining) {
  const double flops = model.flops_per_sample() * remaining.batch;
  const auto steps = static_cast<double>(remaining.steps);
  return fmt::format(
      "a step: {} of operations on all ranks, and {} sent by rank 0\nto go: {}, with {} and {}",
      format_flops(flops), format_bytes(trainer.bytes_per_step()),
      count_of(remaining.steps, "step"), format_flops(flops * steps),
      format_bytes(trainer.bytes_per_step() * steps));
}

std::string figures_of_run(const TrainSettings& settings, const Model& model,
                           const RunMemory& memory, const Trainer* trainer, Remaining remaining) {
  const Footprint& bytes = memory.footprint;
  const auto whole = [](double value) { return std::llround(value); };
  Index trained = 0;
  for (const Parameter* parameter : model.parameters().all())
    trained += parameter->is_trained() ? parameter->range.size() : 0;
  Json figures{{"fits", memory.refusal.empty()},
               {"parameters", model.parameters().count()},
               {"trained_parameters", trained},
               {"precision", name_in(kPrecisions, model.precision())},
               {"micro_batch", memory.capacity.micro_batch.value_or(0)},
               {"blocks", memory.blocks},
               {"recomputed_blocks", memory.capacity.recomputed_blocks},
               {"partition", memory.why_partition.empty() ? "none" : "node"},
               {"saves_in_background", memory.takes_snapshot},
               {"memory",
                {{"device",
                  {{"total", whole(memory.budget.device_need(bytes))},
                   {"available", whole(memory.budget.device_supply(bytes))},
                   {"weights", whole(bytes.weights)},
                   {"gradients", whole(bytes.gradients)},
                   {"optimizer", whole(bytes.optimizer)},
                   {"activations", whole(bytes.activations)},
                   {"workspace", whole(bytes.workspace)},
                   {"exchange", whole(bytes.exchange)}}},
                 {"host",
                  {{"total", whole(memory.budget.host_need(bytes))},
                   {"available", whole(memory.budget.host_supply(bytes))},
                   {"program", whole(bytes.program)},
                   {"staging", whole(bytes.staging)},
                   {"local_steps", whole(bytes.outer_loop)},
                   {"save", whole(bytes.save)}}}}},
               {"steps_left", remaining.steps},
               {"flops_per_step", model.flops_per_sample() * remaining.batch}};
  if (trainer != nullptr) figures["bytes_per_step"] = whole(trainer->bytes_per_step());
  for (const auto& [flag, value] : settings.defining) {
    if (!value.empty())
      figures["settings"][flag] = {{"value", value},
                                   {"from", name_in(cli::kSources, settings.sources.at(flag))}};
  }
  return figures.dump(2, ' ', false, Json::error_handler_t::replace);
}

}  // namespace lockstep
