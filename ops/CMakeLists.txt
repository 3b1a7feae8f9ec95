set(vector_sources
  cpu/blocks.cpp cpu/codecs.cpp cpu/decoding_product.cpp cpu/elementwise.cpp cpu/int8.cpp
  cpu/packed_kernels.cpp cpu/reductions.cpp)
add_library(lockstep_ops STATIC
  lowering.cpp meta_device.cpp op.cpp tensor.cpp
  base/deadline.cpp base/digest.cpp base/machine.cpp base/shared_library.cpp base/text.cpp base/trace.cpp
  base/watchdog.cpp
  cpu/attention.cpp cpu/bf16_matmul.cpp cpu/convolution.cpp cpu/convolution_plan.cpp
  cpu/device.cpp cpu/matmul.cpp cpu/node_products.cpp cpu/onednn.cpp cpu/packed_attention.cpp
  cpu/packed_convolution.cpp cpu/packed_matmul.cpp cpu/thread_pool.cpp ${vector_sources})
# Highway includes each of these again for every instruction set.
set_source_files_properties(${vector_sources} PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
if(LOCKSTEP_FUZZ)  # No parser calls them, and instrumenting them takes many minutes.
  set_source_files_properties(${vector_sources} PROPERTIES COMPILE_OPTIONS "-fno-sanitize=all;-O0")
endif()
target_link_libraries(lockstep_ops
  PUBLIC lockstep_options fmt::fmt
  PRIVATE Boost::headers PkgConfig::Highway XxHash::XxHash Dnnl::Dnnl OpenMP::OpenMP_CXX
  Threads::Threads ${CMAKE_DL_LIBS})

# Programs link this, or the simulated GPU of the tests, which compiles the same kernels with g++.
add_library(lockstep_gpu INTERFACE)
if(NOT LOCKSTEP_HAS_CUDA)
  target_sources(lockstep_ops PRIVATE no_gpu.cpp)
  return()
endif()

target_sources(lockstep_ops PRIVATE
  cuda/attention_plan.cpp cuda/blas.cpp cuda/blas_lt.cpp cuda/check.cpp cuda/convolution_plan.cpp
  cuda/device.cpp cuda/discovery.cpp cuda/plan_check.cpp cuda/product_plan.cpp cuda/stream.cpp)
target_link_libraries(lockstep_ops PRIVATE lockstep_cuda_headers)
add_library(lockstep_kernels OBJECT
  cuda/bytes.cu cuda/codecs.cu cuda/elementwise.cu cuda/layouts.cu cuda/node_products.cu
  cuda/plan_check_kernels.cu cuda/reductions.cu cuda/update.cu cuda/whole_rows.cu)
set_target_properties(lockstep_kernels PROPERTIES UNITY_BUILD OFF)  # Each has its own Real.
target_link_libraries(lockstep_kernels PRIVATE lockstep_options)
target_compile_options(lockstep_kernels PRIVATE ${kernel_options})

add_library(lockstep_cudnn OBJECT cuda/$<IF:$<BOOL:${LOCKSTEP_HAS_CUDNN}>,cudnn,no_cudnn>.cpp)
set_target_properties(lockstep_cudnn PROPERTIES UNITY_BUILD OFF)
target_link_libraries(lockstep_cudnn PRIVATE lockstep_options lockstep_cuda_headers fmt::fmt)
if(LOCKSTEP_HAS_CUDNN)
  target_include_directories(lockstep_cudnn SYSTEM PRIVATE
    "${CUDNN_INCLUDE_DIR}" "${CUDNN_FRONTEND_INCLUDE_DIR}")
  target_compile_definitions(lockstep_cudnn PRIVATE
    NV_CUDNN_FRONTEND_USE_DYNAMIC_LOADING CUDNN_FRONTEND_SKIP_JSON_LIB)
  target_compile_options(lockstep_cudnn PRIVATE -O1)  # It only fills in descriptors.
endif()
target_link_libraries(lockstep_gpu INTERFACE
  $<TARGET_OBJECTS:lockstep_kernels> $<TARGET_OBJECTS:lockstep_cudnn> CUDA::cudart_static)
