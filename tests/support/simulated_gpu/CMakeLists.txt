find_package(Boost CONFIG REQUIRED COMPONENTS context)

add_library(simulated_gpu SHARED
  cublas.cpp cublas_lt.cpp cudnn.cpp launches.cpp memory.cpp nccl.cpp runtime.cpp streams.cpp threads.cpp
  "${PROJECT_SOURCE_DIR}/ops/tensor.cpp")
target_link_libraries(simulated_gpu PUBLIC lockstep_options lockstep_cuda_headers Boost::headers fmt::fmt
                                    PRIVATE Boost::context MPI::MPI_CXX)
target_compile_options(simulated_gpu PRIVATE -fno-semantic-interposition)
# The product loads these by name, and finds them through the run path that leads to this library.
foreach(name libcublas.so.${CUDAToolkit_VERSION_MAJOR} libcublasLt.so.${CUDAToolkit_VERSION_MAJOR}
             libnccl.so.2 libnvidia-ml.so.1)
  file(CREATE_LINK libsimulated_gpu.so "${CMAKE_CURRENT_BINARY_DIR}/${name}" SYMBOLIC)
endforeach()
target_link_options(simulated_gpu INTERFACE LINKER:--disable-new-dtags)

# Compiles .cu files with g++, which then reports each of their accesses to memory.cpp.
function(add_simulated_kernels target)
  set(sources)
  foreach(kernel IN LISTS ARGN)
    cmake_path(GET kernel STEM name)
    list(APPEND sources "${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp")
    file(CONFIGURE OUTPUT "${name}.cpp" CONTENT "#include \"${kernel}\"\n")
  endforeach()
  add_library(${target} OBJECT ${sources})
  set_target_properties(${target} PROPERTIES UNITY_BUILD OFF)
  target_include_directories(${target} BEFORE PRIVATE "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/include")
  target_link_libraries(${target} PUBLIC simulated_gpu)
  target_compile_options(${target} PRIVATE -O2 -fno-strict-aliasing -Wno-unknown-pragmas -Wno-attributes)
  if(NOT LOCKSTEP_FOR_TIDY)
    target_compile_options(${target} PRIVATE -fsanitize=kernel-address,alignment,bounds
      --param=asan-instrumentation-with-call-threshold=0 --param=asan-stack=0 --param=asan-globals=0)
  endif()
endfunction()

get_target_property(kernels lockstep_kernels SOURCES)
list(TRANSFORM kernels PREPEND ops/)
add_simulated_kernels(simulated_kernels ${kernels})
