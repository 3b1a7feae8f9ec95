#include "src/commands/command.h"
#include "src/infer/int8/calibration.h"
#include "src/infer/scoring.h"
#include "src/job/together.h"

namespace lockstep {
namespace {

constexpr std::array<Named<bool>, 2> kMethods{{{"range", false}, {"entropy", true}}};

class QuantizeCommand : public Command {
 public:
  void add_flags(cli::Flags& flags) override {
    flags.add("out", cli::path(out_), "", "The int8 checkpoint to write.");
    flags.add("calibrate", cli::choice(by_entropy_, kMethods), "range",
              "Cover every value that a layer got, or cut off rare large ones.");
    flags.add("samples", cli::whole(samples_, 1), "2048",
              "How many of the samples to calibrate on.");
    add_scoring_flags(flags, settings_);
  }

  std::string_view usage() const override {
    return "lockstep quantize CHECKPOINT --data FILE --out FILE [FLAGS]\n\n"
           "Turns dense and convolution layers to int8, for eval and predict on a CPU. The "
           "samples\nneed no labels.";
  }

  std::string_view examples() const override {
    return "  lockstep quantize runs/cnn/best.h5 --data images.npy --out cnn-int8.h5\n";
  }

  ExitStatus run(Job& job, const cli::Flags& flags) override {
    by_leader(job, [&] {
      check_output_path(out_, {settings_.checkpoint, settings_.files.inputs});
    });
    const Scoring scoring(job, flags, settings_, false);
    by_leader(job, [&] { quantize(scoring); });
    return ExitStatus::kDone;
  }

 private:
  using Layers = std::map<std::string, Calibration>;

  void show_samples(const Scoring& scoring, Layers& layers,
                    void (Calibration::*take)(ConstFloats)) const {
    const Index count = std::min(samples_, scoring.data->size());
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

  void quantize(const Scoring& scoring) const {
    if (scoring.checkpoint.kind == "int8") refuse("{} is int8 already.", scoring.checkpoint.name);
    Layers layers;
    for (const Node& node : scoring.replica->model.nodes()) {
      if (is_quantizable(node)) layers[node.name] = {};
    }
    if (layers.empty())
      refuse("{} has no dense or convolution layer with weights of its own.",
             scoring.checkpoint.name);
    show_samples(scoring, layers, &Calibration::widen);
    if (by_entropy_) show_samples(scoring, layers, &Calibration::count);
    io::Checkpoint small{.kind = "int8"};
    scoring.saved.write_to(small);
    std::ranges::copy_if(
        scoring.checkpoint.arrays, std::back_inserter(small.arrays),
        [](const io::NamedArray& array) { return array.path.starts_with("model/"); });
    for (const auto& [name, calibration] : layers) {
      const ValueRange range =
          by_entropy_ ? calibration.range_by_entropy() : calibration.whole_range();
      fmt::print(stderr, "{} takes inputs from {:.4g} to {:.4g}\n", name, range.low, range.high);
      quantize_layer(small, name, range);
    }
    io::write_checkpoint(out_, small);
    fmt::print("wrote {}: {} in int8, {} against {} of fp32 weights\n", out_.string(),
               count_of(std::ssize(layers), "layer"),
               format_bytes(static_cast<double>(std::filesystem::file_size(out_))),
               format_bytes(4 * static_cast<double>(scoring.replica->model.parameters().count())));
  }

  ScoringSettings settings_;
  io::Path out_;
  bool by_entropy_ = false;
  Index samples_ = 0;
};

}  // namespace

std::unique_ptr<Command> make_quantize_command() { return std::make_unique<QuantizeCommand>(); }

}  // namespace lockstep
