#include "src/infer/int8/quantize.h"

#include "src/infer/int8/calibration.h"
#include "src/job/terminal.h"

namespace lockstep {
namespace {

using Calibrations = std::map<std::string, Calibration>;

void show_samples(const Scoring& scoring, Index samples, Calibrations& layers,
                  void (Calibration::*take)(ConstFloats)) {
  const Index count = std::min(samples, scoring.data->size());
  for (Index first = 0; first < count; first += scoring.saved.evaluation_block) {
    scoring.forward({scoring.data.get(),
                     Key(0),
                     {first, std::min(count, first + scoring.saved.evaluation_block)}},
                    [&](const std::string& name, ConstTensor values) {
                      if (layers.contains(name))
                        (layers[name].*take)(read_back(*scoring.replica->stream, values));
                    });
  }
}

}  // namespace

void quantize(const Scoring& scoring, Index samples, bool by_entropy, const io::Path& out) {
  if (scoring.checkpoint.kind == "int8") refuse("{} is int8 already.", scoring.checkpoint.name);
  if (scoring.saved.adapters().rank > 0)
    refuse(
        "{} has an adapter. Export it as a Hugging Face folder, which merges that, and import the "
        "folder.",
        scoring.checkpoint.name);
  Calibrations layers;
  for (const Node& node : scoring.replica->model.nodes()) {
    if (is_quantizable(node)) layers[node.name] = {};
  }
  if (layers.empty())
    refuse("{} has no dense or convolution layer with weights of its own.",
           scoring.checkpoint.name);
  show_samples(scoring, samples, layers, &Calibration::widen);
  if (by_entropy) show_samples(scoring, samples, layers, &Calibration::count);
  io::Checkpoint small{.kind = "int8", .arrays = scoring.checkpoint.arrays};
  scoring.saved.write_to(small);
  for (const auto& [name, calibration] : layers) {
    const ValueRange range =
        by_entropy ? calibration.range_by_entropy() : calibration.whole_range();
    print_err("{} takes inputs from {:.4g} to {:.4g}\n", name, range.low, range.high);
    quantize_layer(small, name, range);
  }
  for (const io::Array* array : scoring.data->arrays()) array->check_unchanged();
  io::write_checkpoint(out, small);
  print_out("wrote {}: {} in int8, {} against {} of fp32 weights\n", out.string(),
            count_of(std::ssize(layers), "layer"),
            format_bytes(static_cast<double>(std::filesystem::file_size(out))),
            format_bytes(4 * static_cast<double>(scoring.replica->model.parameters().count())));
}

}  // namespace lockstep
