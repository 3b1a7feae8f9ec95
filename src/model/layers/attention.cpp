#include "src/model/layers/attention.h"

#include "ops/base/error.h"
#include "src/model/layers/layers.h"

namespace lockstep {
namespace {

// Turns the queries, keys and values of (B, T, (H + 2 * KV) * D) into (B, T, H * D).
class AttentionLayer : public Layer {
 public:
  AttentionLayer(const Shape& shape, const AttentionArguments& arguments)
      : Layer({.output = shape,
               .reach = arguments.causal ? Reach::kRow : Reach::kSample,
               .keeps_input = true,
               .keeps_output = true,
               // So that the statistics of an example that starts at any row are aligned.
               .scratch = {{shape[0], round_up(arguments.heads, 4), true}}}),
        arguments_(arguments) {
    traits_.wants_16_bits = true;
    const auto seq_len = static_cast<double>(shape[0]);
    const double keys_of_a_query = arguments.causal ? (seq_len + 1) / 2 : seq_len;
    traits_.multiply_adds = 2 * keys_of_a_query * seq_len * static_cast<double>(shape[1]);
  }

  void allocate(Device& device, Stream& /*stream*/, const Capacity& capacity,
                Precision precision) override {
    if (capacity.cached_positions == 0) return;
    // An odd number of cache lines in a row spreads a column over the processor's cache.
    const Index length = round_up(capacity.cached_positions, 64) + 32;
    const Index features = 2 * arguments_.kv_heads * arguments_.head_size;
    const DType type = working_type(precision);
    cache_memory_ = {device, features * length * element_bytes(type)};
    cache_ = {cache_memory_.span().data(), type, features, length};
    scores_ = {device, capacity.samples * arguments_.heads * length};
  }

  void forward(const LayerContext& context) override {
    const std::optional<Index> position = context.pass.position;
    position ? attend_to_cache(context, *position) : attend(context, {}, context.output);
  }
  void backward(const LayerContext& context) override {
    attend(context, context.grad_output, context.grad_input);
  }

 private:
  void attend_to_cache(const LayerContext& context, Index position) const {
    const ConstTensor& qkv = context.input;
    const Index width = context.output.columns;
    const Index length = position + qkv.rows;
    context.run(ops::AppendToCache{qkv.column_range({width, qkv.columns}),
                                   cache_.column_range({position, length})});
    const Index padded = round_up(length, 8);
    const Tensor scores =
        Tensor(scores_.first(qkv.rows * arguments_.heads * padded)).with_columns(padded);
    context.run(ops::CachedAttention{qkv.column_range({0, width}), cache_.column_range({0, length}),
                                     scores.column_range({0, length}), context.output,
                                     arguments_.head_size, arguments_.window});
  }

  void attend(const LayerContext& context, ConstTensor grad_output, Tensor out) const {
    context.pass.for_each_run(output_shape()[0], [&](Range rows, Index length) {
      const Index heads = arguments_.heads;
      const Tensor statistics =
          context.scratch[0].row_range(rows).flat().column_range({0, rows.size() * heads});
      context.run(ops::Attention{.qkv = context.input.row_range(rows),
                                 .log_sum_exp = statistics.with_columns(heads * length),
                                 .grad_output = grad_output.row_range(rows),
                                 .out = out.row_range(rows),
                                 .seq_len = length,
                                 .heads = heads,
                                 .kv_heads = arguments_.kv_heads,
                                 .causal = arguments_.causal,
                                 .tf32 = context.tf32,
                                 .output = context.output.row_range(rows),
                                 .window = arguments_.window < length ? arguments_.window : 0});
    });
  }

  AttentionArguments arguments_;
  Buffer<std::byte> cache_memory_;
  Tensor cache_;
  Buffer<float> scores_;
};

}  // namespace

void check_sequence(const Shape& input) {
  if (input.size() != 2)
    refuse("it takes samples of shape [time, features], not {}.", format_shape(input));
}

AttentionArguments AttentionArguments::from(LayerArguments& arguments, Index width) {
  AttentionArguments own{arguments.size("heads"),
                         arguments.boolean("causal", true),
                         arguments.boolean("bias", true),
                         arguments.optional_size("kv_heads"),
                         arguments.optional_size("head_size"),
                         arguments.option("qkv_bias"),
                         Rope::from(arguments),
                         arguments.optional_size("window"),
                         arguments.optional_number("qk_norm", cli::kPositive),
                         arguments.optional_number("query_scalar", cli::kPositive)};
  if (own.window > 0 && !own.causal) refuse("window needs causal=true.");
  if (own.query_scalar > 0 && own.qk_norm == 0) refuse("query_scalar needs qk_norm.");
  own.qkv_bias |= own.bias;
  if (own.kv_heads == 0) own.kv_heads = own.heads;
  if (own.heads % own.kv_heads != 0)
    refuse("kv_heads={} does not divide its {} heads.", own.kv_heads, own.heads);
  if (own.head_size == 0 && width % own.heads != 0)
    refuse("{} heads do not divide its width of {}.", own.heads, width);
  if (own.head_size == 0) own.head_size = width / own.heads;
  check_size({own.heads, own.head_size});
  return own;
}

std::string AttentionArguments::later_arguments() const {
  const auto if_set = [](const char* name, auto value) {
    return value > 0 ? fmt::format(", {}={}", name, value) : "";
  };
  return rope.canonical_spec() + if_set("window", window) + if_set("qk_norm", qk_norm) +
         if_set("query_scalar", query_scalar);
}

// The projections are nodes of the graph like any dense layer, so graph passes apply to them.
Layers make_attention(const LayerSetup& setup) {
  check_sequence(setup.input);
  const Index width = setup.input.back();
  const AttentionArguments own = AttentionArguments::from(setup.arguments, width);
  const Shape qkv = with_last_axis(setup.input, (own.heads + 2 * own.kv_heads) * own.head_size);
  const Shape attended = with_last_axis(setup.input, own.heads * own.head_size);
  Layers layers;
  const Index keys = attended.back();  // Where they start.
  const Index values = keys + own.kv_heads * own.head_size;
  layers.push_back(
      make_projection(setup.name + "/qkv", setup.input, qkv.back(), own.qkv_bias,
                      {{"q", {0, keys}}, {"k", {keys, values}}, {"v", {values, qkv.back()}}}));
  if (own.qk_norm > 0)
    layers.push_back({make_head_norm(setup.name, qkv, own), setup.name + "/qk_norm",
                      fmt::format("rmsnorm(eps={})", own.qk_norm)});
  if (own.rope.theta > 0)
    layers.push_back({make_rotary(qkv, own.heads + own.kv_heads, own.head_size, own.rope),
                      setup.name + "/rotary"});
  layers.push_back({std::make_unique<AttentionLayer>(attended, own)});
  layers.push_back(make_projection(setup.name + "/output", attended, width, own.bias));
  return layers;
}

}  // namespace lockstep
