#include <cmath>

#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// The weights have Keras's layout. Backpropagation through time stops at a sample's start.
class Lstm : public Layer {
 public:
  Lstm(const LayerSetup& setup, Index units, bool last)
      : Layer({.output = last ? Shape{units} : Shape{setup.input.front(), units},
               .reach = last ? Reach::kSample : Reach::kRow,
               .keeps_input = true}),
        times_(setup.input.front()),
        units_(units),
        last_(last),
        weight_{setup.name + "/weight",
                {setup.input.back(), 4 * units},
                1 / std::sqrt(static_cast<float>(units))},
        recurrent_{setup.name + "/recurrent", {units, 4 * units}, weight_.initial_bound},
        bias_{.name = setup.name + "/bias", .shape = {4 * units}, .ones = {units, 2 * units}} {
    parameters_ = {&weight_, &recurrent_, &bias_};
    announced_ = {&weight_};  // It follows recurrent_ in the flat gradient, so it covers both.
    for (Parameter* matrix : {&weight_, &recurrent_})
      matrix->is_hidden_matrix = matrix->is_operand = true;
    traits_.multiply_adds = 4 * static_cast<double>(times_) * static_cast<double>(units) *
                            static_cast<double>(setup.input.back() + units);
    traits_.scratch = {{times_, 4 * units},
                       {times_, 4 * units},
                       {times_ + 1, units},
                       {times_ + 1, units, true},
                       {2, units, true}};
  }

  void allocate(Device& device, Stream& stream, const Capacity& capacity,
                Precision /*precision*/) override {
    scoring_state_ = {device, 2 * capacity.samples * units_};
    if (capacity.recomputed_blocks > 0) first_state_ = {device, scoring_state_.size()};
    carried_ = {device, 2 * capacity.streams * units_};
    stream.zero(carried_.span());
  }

  void forward(const LayerContext& context) override {
    const auto at = [&](Scratch which, Index time) { return time_major(context, which, time); };
    for (const Scratch which : {kHidden, kCell}) start(context, which);
    context.multiply({{context.input}, weight_.operand(), context.scratch[kFromInput]});
    for (Index time = 0; time < times_; ++time) {
      context.multiply({{at(kHidden, time)}, recurrent_.operand(), at(kGates, time)});
      context.run(ops::LstmCell{sample_major(context.scratch[kFromInput], time), bias_.values,
                                at(kGates, time), at(kCell, time), at(kCell, time + 1),
                                at(kHidden, time + 1), output_at(context.output, time)});
    }
    for (const Scratch which : {kHidden, kCell}) {
      if (const Tensor kept = state(context.pass, which); !kept.empty() && !context.recomputes)
        context.run(ops::cast(at(which, times_), kept));
    }
  }

  void backward(const LayerContext& context) override {
    const auto at = [&](Scratch which, Index time) { return time_major(context, which, time); };
    const bool accumulate = context.pass.accumulate;
    const Tensor grad_gates = context.scratch[kFromInput];
    const Tensor grad_hidden = at(kGradState, 0);
    context.run(ops::Zero{context.scratch[kGradState].bytes()});
    for (Index time = times_; time-- > 0;) {
      context.run(ops::LstmCellBackward{at(kGates, time), sample_major(grad_gates, time),
                                        at(kCell, time), at(kCell, time + 1), grad_hidden,
                                        at(kGradState, 1), output_at(context.grad_output, time)});
      if (time > 0) context.multiply({{at(kGates, time)}, recurrent_.operand(true), grad_hidden});
    }
    context.run(ops::ColumnSums{grad_gates, bias_.gradient, accumulate});
    if (recurrent_.is_trained()) {
      context.multiply({{context.scratch[kHidden].row_range({0, grad_gates.rows}), true},
                        {context.scratch[kGates]},
                        recurrent_.gradient,
                        accumulate});
    }
    if (weight_.is_trained())
      context.multiply({{context.input, true}, {grad_gates}, weight_.gradient, accumulate});
    announce_gradients(context.pass.gradient_ready);
    if (!context.grad_input.empty())
      context.multiply({{grad_gates}, weight_.operand(true), context.grad_input});
  }

 private:
  // kFromInput is (B, T, 4U), like the input. The others are time-major, so that a step's rows are
  // contiguous. kGradState has two "steps": the gradients of the hidden state and of the cell.
  enum Scratch { kFromInput, kGates, kHidden, kCell, kGradState };

  static Tensor time_major(const LayerContext& context, Scratch which, Index time) {
    const Index samples = context.pass.samples;
    return context.scratch[which].row_range({time * samples, (time + 1) * samples});
  }
  Tensor sample_major(const Tensor& all, Index time) const {
    return all.with_columns(times_ * all.columns)
        .column_range({time * all.columns, (time + 1) * all.columns});
  }
  Tensor output_at(const Tensor& outputs, Index time) const {
    return !last_ ? sample_major(outputs, time) : time + 1 == times_ ? outputs : Tensor();
  }

  // `both` holds the hidden states, and then the cells.
  Tensor rows_in(const Buffer<float>& both, Scratch which, Range samples) const {
    const Tensor rows = Tensor(both.span()).with_columns(units_);
    const Index first = which == kCell ? rows.rows / 2 : 0;
    return rows.row_range({first + samples.begin, first + samples.end});
  }

  // Returns the state that the samples continue from. In training, only streams have one.
  Tensor state(const Pass& pass, Scratch which) const {
    if (!pass.training) return rows_in(scoring_state_, which, {0, pass.samples});
    return rows_in(carried_, which, {pass.first_sample, pass.first_sample + pass.samples});
  }

  // The forward pass overwrites the carried state, so a recomputation starts from a copy.
  void start(const LayerContext& context, Scratch which) const {
    const Pass& pass = context.pass;
    const Tensor first = time_major(context, which, 0);
    if (!pass.continues) return context.run(ops::Zero{first.bytes()});
    const Tensor copy = rows_in(first_state_, which, {0, pass.samples});
    if (!copy.empty() && !context.recomputes) context.run(ops::cast(state(pass, which), copy));
    context.run(ops::cast(copy.empty() ? state(pass, which) : copy, first));
  }

  Index times_;
  Index units_;
  bool last_;
  Parameter weight_;
  Parameter recurrent_;
  Parameter bias_;
  Buffer<float> scoring_state_;
  Buffer<float> first_state_;
};

}  // namespace

Layers make_lstm(const LayerSetup& setup) {
  check_sequence(setup.input);
  const Index units = setup.arguments.size("units");
  return only(std::make_unique<Lstm>(setup, units, setup.arguments.boolean("last", false)));
}

}  // namespace lockstep
