# Sets LOCKSTEP_HAS_CUDA, LOCKSTEP_HAS_NCCL and LOCKSTEP_HAS_CUDNN. Only CUDA's runtime is linked, and
# that statically: cuBLAS, cuDNN and NCCL are loaded when they are needed.
set(LOCKSTEP_HAS_CUDA FALSE)
set(LOCKSTEP_HAS_NCCL FALSE)
set(LOCKSTEP_HAS_CUDNN FALSE)
if(LOCKSTEP_CUDA)
  find_package(CUDAToolkit 12 QUIET)
endif()
if(NOT LOCKSTEP_CUDA OR NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  message(STATUS "Building for the CPU alone")
  return()
endif()
set(LOCKSTEP_HAS_CUDA TRUE)

# Code for the first architecture of a generation runs on the rest of it. The newest also gets PTX.
if(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" --list-gpu-code
                  OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "[0-9]+" known "${known}")
  list(SORT known COMPARE NATURAL)
  list(POP_BACK known newest)
  list(FILTER known INCLUDE REGEX "^(70|75|[89]0|1[0-9]0)$")
  list(TRANSFORM known APPEND -real)
  set(CMAKE_CUDA_ARCHITECTURES ${known} ${newest} CACHE STRING "GPU architectures to build for")
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER "${CUDAToolkit_NVCC_EXECUTABLE}")
endif()
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_RUNTIME_LIBRARY None)
set(CMAKE_CUDA_COMPILER_LAUNCHER "${CMAKE_CXX_COMPILER_LAUNCHER}")
enable_language(CUDA)
if(CMAKE_VERSION VERSION_LESS 3.25.2)  # Those do not know that nvcc has C++20.
  set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
  set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
endif()

set(kernel_options
  --expt-relaxed-constexpr --fmad=false --ftz=true -Xfatbin=-compress-all -Xptxas=--warn-on-spills
  "$<$<BOOL:${LOCKSTEP_WERROR}>:--Werror=all-warnings;-Xcompiler=-Wall,-Werror>")

add_library(lockstep_cuda_headers INTERFACE)
target_include_directories(lockstep_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS})
target_compile_definitions(lockstep_cuda_headers INTERFACE
  LOCKSTEP_CUDA_LIBRARIES="${CUDAToolkit_LIBRARY_DIR}")
if(LOCKSTEP_LIBRARY_ONLY)
  return()
endif()

find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
if(NCCL_INCLUDE_DIR)
  set(LOCKSTEP_HAS_NCCL TRUE)
  target_include_directories(lockstep_cuda_headers SYSTEM INTERFACE "${NCCL_INCLUDE_DIR}")
else()
  message(NOTICE "Building without NCCL; set NCCL_HOME if you have it")
endif()

find_path(CUDNN_INCLUDE_DIR cudnn_graph.h
          HINTS ENV CUDNN_HOME ${CUDAToolkit_INCLUDE_DIRS} PATH_SUFFIXES include)
find_path(CUDNN_FRONTEND_INCLUDE_DIR cudnn_frontend.h HINTS ENV CUDNN_FRONTEND_HOME PATH_SUFFIXES include)
if(NOT CUDNN_INCLUDE_DIR)
  message(NOTICE "Building without cuDNN; set CUDNN_HOME if you have version 9")
elseif(NOT CUDNN_FRONTEND_INCLUDE_DIR)
  message(NOTICE "Building without cuDNN; set CUDNN_FRONTEND_HOME if you have its frontend")
else()
  set(LOCKSTEP_HAS_CUDNN TRUE)
  message(NOTICE "Building with cuDNN")
endif()
