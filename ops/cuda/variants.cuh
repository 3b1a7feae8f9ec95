// The variants in which an op's kernel is compiled.
//
// The arithmetic in ops/math/ branches on each tensor's element type. A typed variant overwrites
// those fields of its op with constants, so the compiler drops the branches, and it trusts its rows
// to be aligned. The host launches one only for operands that fit it. All others get the general
// variant, which checks the type and the alignment at each access.
#pragma once

#include "ops/cuda/fast_paths.cuh"
#include "ops/cuda/vectors.cuh"

namespace lockstep::ops::cuda {
namespace {

namespace lanes4 {
constexpr int kCount = 4;
#include "ops/cuda/math-inl.cuh"
}  // namespace lanes4
namespace lanes8 {
constexpr int kCount = 8;
#include "ops/cuda/math-inl.cuh"
}  // namespace lanes8
namespace lanes16 {
constexpr int kCount = 16;
#include "ops/cuda/math-inl.cuh"
}  // namespace lanes16

template <int kCount>
using MathOf = std::conditional_t<kCount == 4, lanes4::Math,
                                  std::conditional_t<kCount == 8, lanes8::Math, lanes16::Math>>;

// A thread holds kCount values of a row, in vectors of kWidth.
struct General {
  static constexpr int kWidth = kFloatLanes;
  static constexpr int kCount = kWidth;
  using At = Elements<kCount>;

  static LOCKSTEP_LANES At at(Index offset, Index end, Index /*step*/) { return {offset, end}; }
  template <class Chosen>
  static LOCKSTEP_LANES void fix_types(Chosen& /*op*/) {}
};

template <int kHalfCount, DType kFirst, DType... kOthers>
struct Typed {
  static constexpr int kCount =
      kFirst == DType::kFp32 ? std::max(kHalfCount / 2, kFloatLanes) : kHalfCount;
  // Wider vectors of fp32 would take two accesses, each with gaps.
  static constexpr int kWidth = kFirst == DType::kFp32 || ((kOthers == DType::kFp32) || ...)
                                    ? kFloatLanes
                                    : std::min(kCount, kHalfLanes);
  using At = Vectors<kWidth, kCount / kWidth>;

  static constexpr DType type_of(int slot) {
    constexpr DType kTypes[] = {kFirst, kOthers...};
    return slot < 0 ? DType::kFp32 : kTypes[slot];
  }

  static LOCKSTEP_LANES At at(Index offset, Index end, Index step) { return {offset, end, step}; }

  struct SetTypes {
    template <class... Tensors>
    constexpr void operator()(int slot, Tensors&... tensors) const {
      ((tensors.type = type_of(slot)), ...);
    }
  };
  template <class Chosen>
  static LOCKSTEP_LANES void fix_types(Chosen& op) {
    SetTypes set;
    FastPath<Chosen>::operands(op, set);
  }

  template <class Chosen>
  static bool fits(Chosen op, Index columns) {
    bool all = columns % kWidth == 0 || FastPath<Chosen>::kTakesAnyWidth;
    auto check = [&](int slot, const auto&... tensors) {
      for (const ConstTensor& tensor : {ConstTensor(tensors)...}) {
        const bool is_aligned = tensor.alignment() == kWidestAccess && tensor.stride % kWidth == 0;
        all &= tensor.empty() ||
               (tensor.type == type_of(slot) && (is_aligned || slot == kFloatScalars));
      }
    };
    FastPath<Chosen>::operands(op, check);
    return all;
  }
};

template <class Chosen, DType... kTypes>
constexpr Typed<FastPath<Chosen>::kCount, kTypes...> typed_for(Types<kTypes...> /*types*/) {
  return {};
}

// Calls use(variant) with the first variant that fits the op, whose kernel takes rows of `columns`.
template <size_t kNumber = 0, class Chosen, class Use>
void with_variant(const Chosen& op, Index columns, const Use& use) {
  using List = typename FastPath<Chosen>::List;
  if constexpr (kNumber == std::tuple_size_v<List>) {
    use(General{});
  } else {
    const auto variant = typed_for<Chosen>(std::tuple_element_t<kNumber, List>{});
    variant.fits(op, columns) ? use(variant) : with_variant<kNumber + 1>(op, columns, use);
  }
}

// The threads that it takes to cover a matrix.
template <class Variant>
constexpr Index threads_over(Extent extent) {
  return extent.rows * ceil_div(extent.columns, Variant::kCount);
}

// Calls body(row, at) for one of those threads.
template <class Variant, class Body>
LOCKSTEP_LANES void visit_vectors(Extent extent, Index thread, const Body& body) {
  const Index across = ceil_div(extent.columns, Variant::kCount);
  const Index row = extent.rows == 1 ? 0 : thread / across;
  body(row, Variant::at((thread - row * across) * Variant::kWidth, extent.columns,
                        across * Variant::kWidth));
}

// A grid-stride loop over a matrix, on a grid of any size.
template <class Variant, class Body>
LOCKSTEP_LANES void for_each_vector(Extent extent, const Body& body) {
  for_each_item(threads_over<Variant>(extent),
                [&](Index thread) { visit_vectors<Variant>(extent, thread, body); });
}

}  // namespace
}  // namespace lockstep::ops::cuda
