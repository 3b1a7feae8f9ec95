set(vector_sources cpu/codecs.cpp cpu/elementwise.cpp cpu/reductions.cpp)
add_library(lockstep_ops STATIC
  machine.cpp text.cpp cpu/device.cpp cpu/matmul.cpp cpu/thread_pool.cpp ${vector_sources})
# Highway includes each of these again for every instruction set.
set_source_files_properties(${vector_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
# ops/math/ wraps vectors in structs, which vectors of unknown size do not allow.
target_compile_definitions(lockstep_ops PRIVATE
  "HWY_DISABLED_TARGETS=(HWY_SVE|HWY_SVE2|HWY_SVE_256|HWY_SVE2_128|HWY_RVV)")
target_link_libraries(lockstep_ops
  PUBLIC lockstep_options fmt::fmt
  PRIVATE PkgConfig::Highway Dnnl::Dnnl OpenMP::OpenMP_CXX Threads::Threads)
