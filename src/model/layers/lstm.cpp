#include <cmath>

#include "ops/error.h"
#include "src/model/layer.h"

namespace lockstep {
namespace {

// The weights have Keras's layout. Gradients stop at the start of a sample.
class Lstm : public Layer {
 public:
  Lstm(const LayerSetup& setup, Index units, bool last)
      : Layer(last ? Shape{units} : Shape{setup.input.front(), units}),
        times_(setup.input.front()),
        inputs_(setup.input.back()),
        units_(units),
        last_(last),
        weight_{
            setup.name + "/weight", {inputs_, 4 * units}, 1 / std::sqrt(static_cast<float>(units))},
        recurrent_{setup.name + "/recurrent", {units, 4 * units}, weight_.initial_bound},
        bias_{.name = setup.name + "/bias", .shape = {4 * units}, .ones = {units, 2 * units}} {}

  std::vector<Parameter*> parameters() override { return {&weight_, &recurrent_, &bias_}; }
  void announce_gradients(const GradientReady& ready) const override { ready(weight_); }
  Index scratch_of_a_sample() const override { return (10 * times_ + 6) * units_; }

  void allocate(Device& device, Stream& stream, const Capacity& capacity) override {
    const Index each = capacity.samples * units_;
    along_ = {device, 4 * times_ * each};
    gates_ = {device, 4 * times_ * each};
    cells_ = {device, (times_ + 1) * each};
    hiddens_ = {device, (times_ + 1) * each};
    from_next_ = {device, 2 * each};
    scoring_state_ = {device, 2 * each};
    training_state_ = {device, 2 * capacity.streams * units_};
    stream.zero(training_state_.span());
  }

  MemoryUse memory_use() const override { return {.keeps_input = true}; }
  Floats carried() const override { return training_state_.span(); }

  ConstFloats forward(const Pass& pass, ConstFloats in, Floats out) override {
    in_ = in;
    samples_ = pass.samples;
    const Floats state = pass.training ? training_state_.span() : scoring_state_.span();
    const Index begin = pass.training ? pass.first_sample * units_ : 0;
    const auto kept = [&](Index half) {
      return state.subspan(half * std::ssize(state) / 2 + begin, samples_ * units_);
    };
    for (const Index half : {0, 1}) {
      const Floats start = at(half == 0 ? hiddens_ : cells_, 0);
      pass.continues ? pass.stream.copy(kept(half), start) : pass.stream.zero(start);
    }
    multiply(
        pass,
        {{in}, {weight_.values}, all_times(along_, 4), samples_ * times_, 4 * units_, inputs_});
    for (Index time = 0; time < times_; ++time) {
      multiply(pass, {{at(hiddens_, time)},
                      {recurrent_.values},
                      at(gates_, time, 4),
                      samples_,
                      4 * units_,
                      units_});
      pass.stream.run(step(time, out, false));
    }
    if (!state.empty()) {
      pass.stream.copy(at(hiddens_, times_), kept(0));
      pass.stream.copy(at(cells_, times_), kept(1));
    }
    return out;
  }

  Floats backward(const Pass& pass, Floats gradient, Floats spare) override {
    const Index rows = samples_ * times_;
    pass.stream.zero(from_next_.span());
    for (Index time = times_; time-- > 0;) {
      pass.stream.run(step(time, gradient, true));
      if (time > 0)
        multiply(pass, {{at(gates_, time, 4)},
                        {recurrent_.values, true},
                        at(from_next_, 0),
                        samples_,
                        units_,
                        4 * units_});
    }
    const ConstFloats slopes = all_times(along_, 4);
    pass.stream.run(ops::ColumnSums{slopes, bias_.gradient, pass.accumulate});
    multiply(pass, {{all_times(hiddens_, 1), true},
                    {all_times(gates_, 4)},
                    recurrent_.gradient,
                    units_,
                    4 * units_,
                    rows,
                    pass.accumulate});
    multiply(pass,
             {{in_, true}, {slopes}, weight_.gradient, inputs_, 4 * units_, rows, pass.accumulate});
    if (pass.gradient_ready) pass.gradient_ready(weight_);
    if (!spare.empty())
      multiply(pass, {{slopes}, {weight_.values, true}, spare, rows, inputs_, 4 * units_});
    return spare;
  }

 private:
  // All buffers but along_ have time as their first axis.
  Floats at(const Buffer<float>& buffer, Index time, Index width = 1) const {
    const Index size = samples_ * units_ * width;
    return buffer.span().subspan(time * size, size);
  }
  Floats all_times(const Buffer<float>& buffer, Index width) const {
    return buffer.first(times_ * samples_ * units_ * width);
  }

  ops::LstmStep step(Index time, Floats outputs, bool backward) const {
    return {.backward = backward,
            .gates = at(gates_, time, 4),
            .along = along_.span().subspan(time * 4 * units_),
            .bias = bias_.values,
            .cell_before = at(cells_, time),
            .cell = at(cells_, time + 1),
            .hidden = backward ? at(from_next_, 0) : at(hiddens_, time + 1),
            .cell_gradient = at(from_next_, 1),
            .outputs = !last_               ? outputs.subspan(time * units_)
                       : time + 1 == times_ ? outputs
                                            : Floats(),
            .units = units_,
            .along_step = times_ * 4 * units_,
            .output_step = last_ ? units_ : times_ * units_};
  }

  Index times_;
  Index inputs_;
  Index units_;
  bool last_;
  Parameter weight_;
  Parameter recurrent_;
  Parameter bias_;
  Buffer<float> along_;
  Buffer<float> gates_;
  Buffer<float> cells_;
  Buffer<float> hiddens_;
  Buffer<float> from_next_;  // The gradients of the hidden state and of the cell.
  Buffer<float> scoring_state_;
  Buffer<float> training_state_;  // [2, streams, units]: hidden state, then cell.
  ConstFloats in_;
  Index samples_ = 0;
};

}  // namespace

std::unique_ptr<Layer> make_lstm(const LayerSetup& setup, Layer* /*previous*/) {
  if (setup.input.size() != 2)
    refuse("it takes samples of shape [time, features], not {}.", format_shape(setup.input));
  const Index units = setup.arguments.size("units");
  return std::make_unique<Lstm>(setup, units, setup.arguments.boolean("last", false));
}

}  // namespace lockstep
