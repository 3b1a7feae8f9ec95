#pragma once

#include <oneapi/dnnl/dnnl.hpp>

#include "ops/tensor.h"

// oneDNN helpers for products and convolutions. Its own threading would split sums by the number of
// threads and so change bits. Every primitive therefore runs on the calling thread alone.
namespace lockstep::ops::cpu::onednn {

using Layout = dnnl::memory::desc;
using Tag = dnnl::memory::format_tag;

// Returns the CPU engine, and as a side effect confines oneDNN to the calling thread.
const dnnl::engine& engine();

bool has_avx512();

dnnl::memory::data_type type_of(DType type);

// Returns a function that makes the primitive_desc, with oneDNN 2's API or with oneDNN 3's.
template <class Primitive, class... Arguments>
auto describer(Arguments... arguments) {
  return [=](dnnl::primitive_attr attributes, const auto&... hint) {
    attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
#if DNNL_VERSION_MAJOR >= 3
    return typename Primitive::primitive_desc(engine(), arguments..., hint..., attributes);
#else
    return typename Primitive::primitive_desc(typename Primitive::desc(arguments...), attributes,
                                              engine(), hint...);
#endif
  };
}

// A primitive with its arguments, for one thread. Making those anew for each call would cost as
// much as a small product.
class Kernel {
 public:
  Kernel() = default;
  Kernel(const dnnl::primitive_desc_base& chosen, std::initializer_list<int> arguments);

  const Layout& layout(size_t argument) const { return layouts_[argument]; }
  // `arrays` has one pointer for each of the constructor's `arguments`, in that order.
  void run(std::initializer_list<const void*> arrays) const;

 private:
  dnnl::primitive primitive_;
  std::vector<Layout> layouts_;
  std::vector<dnnl::memory> arrays_;
  std::vector<dnnl_exec_arg_t> arguments_;
};

// Makes a layout conversion, whose `run` takes {from, to}.
Kernel make_reorder(const Layout& from, const Layout& to);

}  // namespace lockstep::ops::cpu::onednn
