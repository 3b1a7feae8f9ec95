#include <cmath>

#include "src/model/layers/attention.h"

namespace lockstep {
namespace {

// The heads of the queries, and then of the keys, are copied out so that each is a row of the norm.
class HeadNormLayer : public Layer {
 public:
  HeadNormLayer(const std::string& name, const Shape& shape, const AttentionArguments& own)
      : Layer({.output = shape,
               .reach = Reach::kRow,
               .may_overwrite_input = true,
               .gradient_storage = GradientStorage::kSame}),
        epsilon_(static_cast<float>(own.qk_norm)) {
    const Index size = own.head_size;
    const Index keys = own.heads * size;
    const double scale =
        own.query_scalar > 0 ? std::sqrt(static_cast<double>(size) / own.query_scalar) : 1;
    const auto gain = [&](const char* part) {
      return Parameter{.name = name + part, .shape = {size}, .ones = {0, size}};
    };
    parts_ = {{{gain("/q_norm/gain"), {0, keys}, static_cast<float>(scale)},
               {gain("/k_norm/gain"), {keys, keys + own.kv_heads * size}, 1}}};
    for (Part& part : parts_) {
      const Index heads = shape[0] * part.columns.size() / size;
      parameters_.push_back(&part.gain);
      traits_.scratch.insert(traits_.scratch.end(), {{heads, size}, {heads, 2, true}});
    }
    traits_.scratch.push_back(traits_.scratch.front());
  }

  void forward(const LayerContext& context) override {
    check_tensor(context.input.data == context.output.data, "an output over its input");
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Tensor own = context.output.column_range(parts_[i].columns);
      const auto [heads, moments, spare] = scratch_of(context, i);
      context.run(ops::cast(own, heads.with_columns(own.columns)));
      context.run(ops::LayerNorm{
          heads, parts_[i].gain.values, {}, moments, spare, epsilon_, {}, {}, false});
      context.run(ops::PiecewiseLinear{spare.with_columns(own.columns), own, parts_[i].scale});
    }
  }

  void backward(const LayerContext& context) override {
    for (size_t i = 0; i < parts_.size(); ++i) {
      const Parameter& gain = parts_[i].gain;
      const Tensor own = context.grad_output.column_range(parts_[i].columns);
      const auto [heads, moments, spare] = scratch_of(context, i);
      context.run(ops::PiecewiseLinear{own, spare.with_columns(own.columns), parts_[i].scale});
      if (!gain.is_frozen)
        context.run(ops::LayerNormParameterGradients{
            heads, moments, spare, gain.gradient, {}, context.pass.accumulate});
      context.run(ops::LayerNormBackward{heads, gain.values, moments, spare, spare, false, false});
      context.run(ops::cast(spare.with_columns(own.columns), own));
    }
  }

 private:
  struct Part {
    Parameter gain;
    Range columns;
    float scale = 1;
  };

  // A part's inputs, their moments, and room for as many values.
  static std::array<Tensor, 3> scratch_of(const LayerContext& context, size_t part) {
    const Tensor& heads = context.scratch[2 * part];
    return {heads, context.scratch[2 * part + 1],
            context.scratch.back().row_range({0, heads.rows})};
  }

  float epsilon_;
  std::array<Part, 2> parts_;
};

}  // namespace

std::unique_ptr<Layer> make_head_norm(const std::string& name, const Shape& shape,
                                      const AttentionArguments& arguments) {
  return std::make_unique<HeadNormLayer>(name, shape, arguments);
}

}  // namespace lockstep
