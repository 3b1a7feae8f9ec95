#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

class DropoutLayer : public Layer {
 public:
  explicit DropoutLayer(const LayerSetup& setup)
      : Layer({.output = setup.input,
               .may_overwrite_input = true,
               .gradient_storage = GradientStorage::kAnywhere}),
        rate_(static_cast<float>(setup.arguments.number("rate", cli::kBelowOne))),
        number_(setup.number) {}

  void forward(const LayerContext& context) override {
    if (context.pass.training) return drop(context.pass, context.input, context.output);
    if (context.input.data != context.output.data)
      context.run(ops::cast(context.input, context.output));
  }

  void backward(const LayerContext& context) override {
    drop(context.pass, context.grad_output, context.grad_input);
  }

 private:
  void drop(const Pass& pass, ConstTensor in, Tensor out) const {
    for (Index sample = pass.first_sample; const Range rows : pass.segments) {
      pass.stream.run(ops::Dropout{in.row_range(rows).flat(), out.row_range(rows).flat(), rate_,
                                   pass.key.with(number_), sample++});
    }
    if (!pass.segments.empty()) return;
    const Index size = size_of(output_shape());
    pass.stream.run(ops::Dropout{in.with_columns(size), out.with_columns(size), rate_,
                                 pass.key.with(number_), pass.first_sample});
  }

  float rate_;
  Index number_;
};

}  // namespace

Layers make_dropout(const LayerSetup& setup) { return only(std::make_unique<DropoutLayer>(setup)); }

}  // namespace lockstep
