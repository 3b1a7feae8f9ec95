#include "ops/cpu/convolution_plan.h"

#include <map>

#include "ops/base/error.h"

namespace lockstep::ops::cpu {

const ConvolutionPlan& ConvolutionPlan::of(const Key& key) {
  thread_local std::map<Key, ConvolutionPlan> plans;
  try {
    return plans.try_emplace(key, key).first->second;
  } catch (const dnnl::error& error) {
    fail("oneDNN cannot convolve images of [{}, {}, {}] with {} filters of {}x{}: {}.",
         key.window.down.in, key.window.across.in, key.window.channels, key.filters,
         key.window.down.size, key.window.across.size, error.what());
  }
}

ConvolutionPlan::ConvolutionPlan(const Key& key)
    : result_(key.kind == Convolve::Kind::kForward         ? kOutputs
              : key.kind == Convolve::Kind::kInputGradient ? kImages
                                                           : kWeights) {
  using onednn::Tag;
  const Slide& down = key.window.down;
  const Slide& across = key.window.across;
  const dnnl::memory::dims sizes[] = {{key.samples, key.window.channels, down.in, across.in},
                                      {key.filters, key.window.channels, down.size, across.size},
                                      {key.samples, key.filters, down.out, across.out}};
  const auto layout = [&](Array array, Array result, Tag tag) {
    return onednn::Layout(sizes[array],
                          onednn::type_of(array == result ? key.result : key.operands), tag);
  };
  const auto after = [](const Slide& slide) {
    return std::max<Index>(0, slide.start_of(slide.out - 1) + slide.size - slide.in);
  };
  // With AVX-512 its kernels for our own layout are as fast, and nothing needs reordering.
  const Tag pixels = onednn::has_avx512() ? Tag::nhwc : Tag::any;
  const auto describe = [&]<class Primitive>(const Primitive& /*which*/, Array result,
                                             auto... first) {
    return onednn::describer<Primitive>(
        first..., dnnl::algorithm::convolution_direct, layout(kImages, result, pixels),
        layout(kWeights, result, Tag::any), layout(kOutputs, result, pixels),
        dnnl::memory::dims{down.stride, across.stride}, dnnl::memory::dims{down.pad, across.pad},
        dnnl::memory::dims{after(down), after(across)});
  };
  const auto forward =
      describe(dnnl::convolution_forward(), kOutputs, dnnl::prop_kind::forward_training)({});
  if (result_ == kOutputs) {
    kernel_ = {forward, {DNNL_ARG_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DST}};
  } else if (result_ == kImages) {
    kernel_ = {describe(dnnl::convolution_backward_data(), result_)({}, forward),
               {DNNL_ARG_DIFF_SRC, DNNL_ARG_WEIGHTS, DNNL_ARG_DIFF_DST}};
  } else {
    kernel_ = {describe(dnnl::convolution_backward_weights(), result_)({}, forward),
               {DNNL_ARG_SRC, DNNL_ARG_DIFF_WEIGHTS, DNNL_ARG_DIFF_DST}};
  }
  for (const Array array : {kImages, kWeights, kOutputs}) {
    const onednn::Layout ours = layout(array, result_, array == kWeights ? Tag::hwio : Tag::nhwc);
    const onednn::Layout& theirs = kernel_.layout(array);
    if (ours == theirs) continue;
    reorders_[array] =
        array == result_ ? onednn::make_reorder(theirs, ours) : onednn::make_reorder(ours, theirs);
  }
}

void ConvolutionPlan::pack_weights(const ConstTensor& weights, std::byte* packed) const {
  if (const auto& reorder = reorders_[kWeights]) return reorder->run({weights.data, packed});
  std::ranges::copy(weights.bytes(), packed);
}

void ConvolutionPlan::run(const void* images, const void* weights, const void* outputs,
                          void* result) const {
  thread_local std::array<Scratch, 3> scratch;
  std::array arrays{images, weights, outputs};
  arrays[result_] = result;
  for (const Array array : {kImages, kWeights, kOutputs}) {
    const auto& reorder = reorders_[array];
    if (!reorder || (array == kWeights && array != result_)) continue;
    const auto bytes = static_cast<Index>(kernel_.layout(array).get_size());
    const std::byte* theirs = scratch[array].take<std::byte>(bytes).data();
    if (array != result_) reorder->run({arrays[array], theirs});
    arrays[array] = theirs;
  }
  kernel_.run({arrays[kImages], arrays[kWeights], arrays[kOutputs]});
  if (const auto& reorder = reorders_[result_]) reorder->run({arrays[result_], result});
}

}  // namespace lockstep::ops::cpu
