#include "ops/cpu/onednn.h"

#include <omp.h>

#include "ops/cpu/kernels.h"
#include "ops/cpu/scratch.h"

namespace lockstep::ops::cpu {
namespace onednn {
namespace {

bool has(dnnl::cpu_isa instructions) {
  static const auto present = static_cast<unsigned>(dnnl::get_effective_cpu_isa());
  const auto wanted = static_cast<unsigned>(instructions);
  return (present & wanted) == wanted;
}

}  // namespace

const dnnl::engine& engine() {
  static const dnnl::engine cpu(dnnl::engine::kind::cpu, 0);
  omp_set_num_threads(1);
  return cpu;
}

bool has_avx512() { return has(dnnl::cpu_isa::avx512_core); }

dnnl::memory::data_type type_of(DType type) {
  check_tensor(type != DType::kFp16, "a type that oneDNN multiplies");
  return type == DType::kBf16 ? dnnl::memory::data_type::bf16 : dnnl::memory::data_type::f32;
}

Kernel::Kernel(const dnnl::primitive_desc_base& chosen, std::initializer_list<int> arguments)
    : primitive_(chosen.get()) {
  std::vector<int> all(arguments);
  all.push_back(DNNL_ARG_SCRATCHPAD);
  for (const int argument : all) {
    layouts_.push_back(chosen.query_md(dnnl::query::exec_arg_md, argument));
    arrays_.emplace_back(layouts_.back(), engine(), nullptr);
    arguments_.push_back({argument, arrays_.back().get()});
  }
}

void Kernel::run(std::initializer_list<const void*> arrays) const {
  thread_local dnnl::stream stream(engine());
  thread_local Scratch scratchpad;
  auto array = arrays_.begin();
  for (const void* values : arrays) array++->set_data_handle(const_cast<void*>(values));
  if (const auto bytes = static_cast<Index>(layouts_.back().get_size()); bytes > 0)
    array->set_data_handle(scratchpad.take<std::byte>(bytes).data());
  dnnl::error::wrap_c_api(
      dnnl_primitive_execute(primitive_.get(), stream.get(), static_cast<int>(arguments_.size()),
                             arguments_.data()),
      "oneDNN could not run a primitive");
  stream.wait();
}

Kernel make_reorder(const Layout& from, const Layout& to) {
  dnnl::primitive_attr attributes;
  attributes.set_scratchpad_mode(dnnl::scratchpad_mode::user);
  return {dnnl::reorder::primitive_desc(engine(), from, engine(), to, attributes),
          {DNNL_ARG_FROM, DNNL_ARG_TO}};
}

}  // namespace onednn

// AMX includes these instructions. Without them oneDNN would emulate bf16, more slowly than fp32.
DType multiplied_as(DType type) {
  const bool is_native =
      type == DType::kBf16 && onednn::has(dnnl::cpu_isa::avx512_core_bf16) && !uses_plain_kernels();
  return is_native ? type : DType::kFp32;
}

}  // namespace lockstep::ops::cpu
