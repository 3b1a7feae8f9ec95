#pragma once

#include <array>

#include "src/model/memory_plan.h"

namespace lockstep {

inline constexpr std::array<Named<ops::Precision>, 4> kPrecisions{
    {{"fp32", ops::Precision::kFp32},
     {"tf32", ops::Precision::kTf32},
     {"bf16", ops::Precision::kBf16},
     {"fp16", ops::Precision::kFp16}}};

class Model {
 public:
  // Works out shapes and takes no memory. `outputs` is what that word stands for.
  // `counts` are those of a vocabulary, and `prefix` goes before each layer's name.
  Model(std::string_view text, const Shape& input, Index outputs, ConstIndices counts = {},
        const std::string& prefix = "");

  const std::vector<Stage>& stages() const { return stages_; }
  const Shape& output_shape() const { return stages_.back().layer->output_shape(); }
  const std::string& spelled_out() const { return spelled_; }
  bool has(std::string_view kind) const;
  const Parameters& parameters() const { return parameters_; }
  Parameters& parameters() { return parameters_; }

  void set_precision(ops::Precision precision);

  double activation_bytes(Index samples, bool training, bool shared = true) const;
  void allocate(Device& device, Stream& stream, const Capacity& capacity);
  // For a model inside a layer, whose parameters are that layer's.
  void allocate_as_part(Device& device, Stream& stream, const Capacity& capacity,
                        bool training = true);

  ConstFloats forward(const Pass& pass, ConstFloats inputs);
  // Where the loss leaves the gradient of the outputs for `backward`.
  Floats output_gradient(Index samples) const { return room(plan_.output_gradient, samples); }
  // Returns the gradient of the inputs, if it is given memory for it.
  ConstFloats backward(const Pass& pass, Floats of_inputs = {});
  void announce_gradients(const GradientReady& ready) const;

 private:
  MemoryPlan plan_memory(bool training) const;
  Floats room(Range place, Index samples) const;

  std::vector<Stage> stages_;
  size_t first_trained_ = 0;  // No gradient is needed before this stage.
  Parameters parameters_;
  std::string spelled_;
  MemoryPlan plan_;
  Index most_samples_ = 0;
  Buffer<float> activations_;
  std::vector<ConstFloats> values_aside_;
  std::vector<Floats> gradients_aside_;
};

}  // namespace lockstep
