#pragma once

#include <string>
#include <variant>

#include "ops/array_ops.h"
#include "ops/codec_ops.h"
#include "ops/image_ops.h"
#include "ops/int8_ops.h"
#include "ops/layer_ops.h"
#include "ops/loss_ops.h"
#include "ops/norm_ops.h"
#include "ops/optimizer_ops.h"
#include "ops/row_ops.h"
#include "ops/sequence_ops.h"

namespace lockstep {

// Everything that a stream can run. Each back end visits this type, so one that lacks an op does
// not compile.
using Op =
    std::variant<ops::Zero, ops::Copy, ops::ReduceSum, ops::ColumnSums, ops::Matmul, ops::Pointwise,
                 ops::ActivationBackward, ops::EpilogueBackward, ops::Dropout, ops::SoftmaxLoss,
                 ops::DistanceLoss, ops::Update, ops::MomentumDirection, ops::Encode,
                 ops::DecodeSum, ops::GatherRows, ops::SumRows, ops::ScaleRows, ops::LimitColumns,
                 ops::NodeProducts, ops::MixPaths, ops::LayerNorm, ops::LayerNormBackward,
                 ops::LayerNormParameterGradients, ops::BatchNormSums, ops::BatchNormMoments,
                 ops::BatchNorm, ops::BatchNormGradientSums, ops::BatchNormBackward,
                 ops::TrackStatistics, ops::Convolve, ops::Patches, ops::Pool, ops::Int8Convolve,
                 ops::Attention, ops::AttentionSoftmax, ops::LstmCell, ops::LstmCellBackward,
                 ops::ScaleBytes, ops::Axpby, ops::SwiGlu, ops::SwiGluBackward, ops::Rotary,
                 ops::AppendToCache, ops::CachedAttention, ops::PiecewiseLinear, ops::RowSquares>;

// Describes the op. For products, convolutions and attention the name is also the key of a plan, so
// it has all that a library plans for: shapes, types, strides and alignment.
std::string name_of(const Op& op);

}  // namespace lockstep
