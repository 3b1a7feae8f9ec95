#include "ops/op.h"

#include <fmt/format.h>

#include <array>
#include <boost/core/demangle.hpp>

namespace lockstep {
namespace {

// Describes stride and alignment. Empty for a contiguous matrix that is aligned to 16 bytes.
std::string layout_of(const ConstTensor& tensor) {
  std::string text;
  if (tensor.stride != tensor.columns)
    text = fmt::format(" {} {}", tensor.is_padded ? "padded to" : "in rows of", tensor.stride);
  if (tensor.alignment() < kWidestAccess) text += fmt::format(" aligned to {}", tensor.alignment());
  return text;
}

std::string described(const ConstTensor& tensor, bool transposed = false) {
  constexpr std::array kTypes{"fp32", "bf16", "fp16"};
  return fmt::format("{} {}x{}{}{}", kTypes[static_cast<int>(tensor.type)], tensor.rows,
                     tensor.columns, layout_of(tensor), transposed ? " transposed" : "");
}

std::string described(const ops::Epilogue& epilogue, bool accumulate, bool tf32) {
  constexpr std::array kActivations{"",          ", relu", ", tanh",
                                    ", sigmoid", ", gelu", ", gelu(approx)"};
  const auto part = [](const char* name, const ConstTensor& tensor) {
    return tensor.empty() ? "" : name + layout_of(tensor);
  };
  return fmt::format("{}{}{}{}{}{}", accumulate ? ", accumulated" : "",
                     part(", bias", epilogue.bias), part(", residual", epilogue.residual),
                     kActivations[static_cast<int>(epilogue.activation)],
                     part(" with its input", epilogue.pre_activation), tf32 ? ", tf32" : "");
}

std::string name_of_one(const ops::Matmul& op) {
  return fmt::format("product of {} and {} into {}{}{}{}",
                     described(op.left.matrix, op.left.transposed),
                     described(op.right.matrix, op.right.transposed), described(op.out),
                     described(op.epilogue, op.accumulate, op.tf32),
                     op.working_bias.empty() ? "" : ", 16-bit bias" + layout_of(op.working_bias),
                     op.batch > 1 ? fmt::format(", {} times", op.batch) : "");
}

std::string name_of_one(const ops::Convolve& op) {
  using Kind = ops::Convolve::Kind;
  constexpr std::array kKinds{"convolution", "convolution to input", "convolution to weights"};
  const ops::Slide& down = op.window.down;
  const ops::Slide& across = op.window.across;
  return fmt::format(
      "{} ({}x{} to {}x{}, size {}x{}, stride {}x{}, pad {}x{}) of {} and {} into {}{}",
      kKinds[static_cast<int>(op.kind)], down.in, across.in, down.out, across.out, down.size,
      across.size, down.stride, across.stride, down.pad, across.pad,
      described(op.kind == Kind::kInputGradient ? op.grad_output : op.images),
      described(op.kind == Kind::kWeightGradient ? op.grad_output : op.weights), described(op.out),
      described(op.epilogue, op.accumulate, op.tf32));
}

std::string name_of_one(const ops::Attention& op) {
  return fmt::format(
      "{}attention{} ({} positions, {} heads, {} for keys{}) of {} into {}{}{}",
      op.causal ? "causal " : "", op.backward() ? " backward" : "", op.seq_len, op.heads,
      op.kv_heads, op.window > 0 ? fmt::format(", a window of {}", op.window) : "",
      described(op.qkv), described(op.out), described({}, false, op.tf32),
      op.workspace_limit > 0 ? fmt::format(", within {} bytes", op.workspace_limit) : "");
}

template <class Chosen>
std::string name_of_one(const Chosen& /*op*/) {
  const std::string type = boost::core::demangle(typeid(Chosen).name());
  return type.substr(type.rfind(':') + 1);
}

}  // namespace

std::string name_of(const Op& op) {
  return std::visit([](const auto& chosen) { return name_of_one(chosen); }, op);
}

}  // namespace lockstep
