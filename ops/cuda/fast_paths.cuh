// For which element types each op has a kernel of its own. See variants.cuh.
#pragma once

#include <tuple>

#include "ops/op.h"

namespace lockstep::ops::cuda {

// The element types of an op's slots. A slot is the operands that always have one type.
template <DType... kTypes>
struct Types {};

// These two slots are always fp32. A kernel reads the second by single values, at any alignment.
constexpr int kFloatVectors = -1;
constexpr int kFloatScalars = -2;

// A thread holds kHalfCount values if slot 0 has 16 bits, and half as many, but at least 4, if it
// is fp32. With 16, two loads of each operand are in flight. An op that would need more than 64
// registers for that takes fewer values, and loads several operands at once.
template <int kHalfCount, class... Choices>
struct CompiledFor {
  static constexpr int kCount = kHalfCount;
  static constexpr bool kTakesAnyWidth = false;  // Of the rows, if their strides are aligned.
  using List = std::tuple<Choices...>;
};

template <int kHalfCount>
using EachType =
    CompiledFor<kHalfCount, Types<DType::kFp32>, Types<DType::kBf16>, Types<DType::kFp16>>;

template <int kHalfCount>
using EachCast = CompiledFor<kHalfCount, Types<DType::kFp32, DType::kFp32>,
                             Types<DType::kBf16, DType::kBf16>, Types<DType::kFp16, DType::kFp16>,
                             Types<DType::kFp32, DType::kBf16>, Types<DType::kBf16, DType::kFp32>,
                             Types<DType::kFp32, DType::kFp16>, Types<DType::kFp16, DType::kFp32>>;

// `operands` calls slot(number, tensors...) for every tensor that the kernel reads or writes in
// vectors. An op with no entry has only the general kernel.
template <class Chosen>
struct FastPath : CompiledFor<0> {};

#define LOCKSTEP_FAST_PATH(Chosen, ...)                     \
  template <>                                               \
  struct FastPath<Chosen> : __VA_ARGS__ {                   \
    template <class Slot>                                   \
    static constexpr void operands(Chosen& op, Slot& slot); \
  };                                                        \
  template <class Slot>                                     \
  constexpr void FastPath<Chosen>::operands(Chosen& op, Slot& slot)

LOCKSTEP_FAST_PATH(Pointwise, EachCast<16>) {
  slot(0, op.in);
  slot(1, op.out, op.epilogue.residual, op.epilogue.pre_activation);
  slot(kFloatVectors, op.epilogue.bias);
}
LOCKSTEP_FAST_PATH(ActivationBackward, EachType<8>) { slot(0, op.saved, op.gradient); }
LOCKSTEP_FAST_PATH(EpilogueBackward, EachType<8>) {
  slot(0, op.activation.saved, op.activation.gradient);
  slot(kFloatVectors, op.grad_bias);
}
LOCKSTEP_FAST_PATH(Dropout, EachType<16>) { slot(0, op.in, op.out); }
LOCKSTEP_FAST_PATH(SwiGlu, EachType<8>) { slot(0, op.in, op.out); }
LOCKSTEP_FAST_PATH(SwiGluBackward, EachType<8>) { slot(0, op.in, op.grad_output, op.grad_input); }

// The outer loop needs only fp32. The other types are for Muon.
LOCKSTEP_FAST_PATH(Axpby, CompiledFor<16, Types<DType::kFp32, DType::kFp32, DType::kBf16>,
                                      Types<DType::kFp32, DType::kFp32, DType::kFp16>,
                                      Types<DType::kFp32, DType::kBf16, DType::kBf16>,
                                      Types<DType::kBf16, DType::kBf16, DType::kBf16>,
                                      Types<DType::kBf16, DType::kFp32, DType::kBf16>>) {
  slot(0, op.x);
  slot(1, op.out);
  slot(2, op.copy);
  slot(kFloatVectors, op.y);
}
LOCKSTEP_FAST_PATH(RowSquares, CompiledFor<16, Types<DType::kFp32>>) { slot(0, op.values); }
LOCKSTEP_FAST_PATH(ReduceSum, CompiledFor<16, Types<DType::kFp32>>) { slot(0, op.values); }
LOCKSTEP_FAST_PATH(ColumnSums, EachType<16>) {
  slot(0, op.matrix);
  slot(kFloatVectors, op.sums);
}

LOCKSTEP_FAST_PATH(GatherRows, EachCast<16>) {
  slot(0, op.table);
  slot(1, op.out);
}
LOCKSTEP_FAST_PATH(SumRows, EachType<16>) {
  slot(0, op.source);
  slot(kFloatVectors, op.out);
}

LOCKSTEP_FAST_PATH(LayerNorm, EachType<16>) {
  slot(0, op.in, op.out, op.residual, op.sum);
  slot(kFloatVectors, op.gain, op.bias);
  slot(kFloatScalars, op.moments);
}
LOCKSTEP_FAST_PATH(LayerNormBackward, EachType<8>) {
  slot(0, op.x, op.grad_output, op.grad_input);
  slot(kFloatVectors, op.gain);
  slot(kFloatScalars, op.moments);
}
LOCKSTEP_FAST_PATH(LayerNormParameterGradients, EachType<8>) {
  slot(0, op.x, op.grad_output);
  slot(kFloatVectors, op.grad_gain, op.grad_bias);
  slot(kFloatScalars, op.moments);
}

LOCKSTEP_FAST_PATH(BatchNormSums, EachType<8>) {
  slot(0, op.x);
  slot(kFloatVectors, op.sums);
}
LOCKSTEP_FAST_PATH(BatchNorm, EachType<8>) {
  slot(0, op.x, op.out, op.epilogue.residual, op.epilogue.pre_activation);
  slot(kFloatVectors, op.moments, op.gain, op.epilogue.bias);
}
LOCKSTEP_FAST_PATH(BatchNormGradientSums, EachType<4>) {
  slot(0, op.activation.saved, op.activation.gradient, op.x);
  slot(kFloatVectors, op.moments, op.grad_bias, op.grad_gain);
}
LOCKSTEP_FAST_PATH(BatchNormBackward, EachType<8>) {
  slot(0, op.x, op.grad_output, op.grad_input);
  slot(kFloatVectors, op.moments, op.gain, op.grad_bias, op.grad_gain);
}
LOCKSTEP_FAST_PATH(Pool, EachType<8>) {
  slot(0, op.in, op.out, op.choices, op.epilogue.residual, op.epilogue.pre_activation);
  slot(kFloatVectors, op.epilogue.bias);
}

LOCKSTEP_FAST_PATH(Rotary, EachType<8>) {
  slot(0, op.values);
  slot(kFloatVectors, op.angles);
}
LOCKSTEP_FAST_PATH(
    AttentionSoftmax,
    CompiledFor<16, Types<DType::kFp32, DType::kFp32>, Types<DType::kFp32, DType::kBf16>,
                Types<DType::kFp32, DType::kFp16>>) {
  slot(0, op.scores, op.grad_weights);
  slot(1, op.weights, op.grad_scores);
  slot(kFloatScalars, op.log_sum_exp);
}
LOCKSTEP_FAST_PATH(LstmCell, EachType<4>) {
  slot(0, op.from_input, op.gates, op.hidden, op.output);
  slot(kFloatVectors, op.bias, op.cell_before, op.cell);
}
LOCKSTEP_FAST_PATH(LstmCellBackward, EachType<4>) {
  slot(0, op.gates, op.grad_from_input, op.grad_output);
  slot(kFloatVectors, op.cell_before, op.cell, op.grad_hidden, op.grad_cell);
}

// A vocabulary is seldom a round number, but the rows of its logits are padded.
struct EachTypeOfLogits : EachType<16> {
  static constexpr bool kTakesAnyWidth = true;
};
LOCKSTEP_FAST_PATH(SoftmaxLoss, EachTypeOfLogits) {
  slot(0, op.rows.outputs, op.rows.gradient);
  slot(kFloatScalars, op.rows.losses, op.rows.scores, op.in_top_five);
}

LOCKSTEP_FAST_PATH(
    Update, CompiledFor<16, Types<DType::kFp32, DType::kBf16>, Types<DType::kFp32, DType::kFp16>>) {
  slot(0, op.weights, op.gradient, op.first, op.second);
  slot(1, op.working);
}
LOCKSTEP_FAST_PATH(MomentumDirection, CompiledFor<16, Types<DType::kFp32>>) {
  slot(0, op.gradient, op.momentum, op.next_momentum);
}

#undef LOCKSTEP_FAST_PATH

}  // namespace lockstep::ops::cuda
