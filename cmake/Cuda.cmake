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

include("${CMAKE_CURRENT_LIST_DIR}/CudaArchitectures.cmake")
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

# Sets ${prefix}_INCLUDE_DIR. The variable ${prefix}_HOME wins over what an earlier run has cached.
function(find_header_in_home prefix header)
  set(home "$ENV{${prefix}_HOME}")
  if(home AND EXISTS "${home}/include/${header}")
    file(REAL_PATH "${home}/include" folder)
    set(${prefix}_INCLUDE_DIR "${folder}" CACHE PATH "The folder of ${header}" FORCE)
  elseif(NOT EXISTS "${${prefix}_INCLUDE_DIR}/${header}")
    unset(${prefix}_INCLUDE_DIR CACHE)
  endif()
  find_path(${prefix}_INCLUDE_DIR ${header} HINTS ${home} ${ARGN} PATH_SUFFIXES include)
endfunction()

# Tells the program where the library beside that header is. Python wheels have it only under its
# versioned name.
function(remember_library_folder prefix file)
  find_path(beside ${file} NO_CACHE NO_DEFAULT_PATH
            PATHS "${${prefix}_INCLUDE_DIR}/.." PATH_SUFFIXES lib lib64)
  if(NOT beside)
    set(beside "${CUDAToolkit_LIBRARY_DIR}")
  endif()
  target_compile_definitions(lockstep_cuda_headers INTERFACE LOCKSTEP_${prefix}_LIBRARIES="${beside}")
endfunction()

find_header_in_home(NCCL nccl.h ${CUDAToolkit_INCLUDE_DIRS})
if(NCCL_INCLUDE_DIR)
  set(LOCKSTEP_HAS_NCCL TRUE)
  target_include_directories(lockstep_cuda_headers SYSTEM BEFORE INTERFACE "${NCCL_INCLUDE_DIR}")
  remember_library_folder(NCCL libnccl.so.2)
else()
  message(NOTICE "Building without NCCL; set NCCL_HOME if you have it")
endif()

find_header_in_home(CUDNN cudnn_graph.h ${CUDAToolkit_INCLUDE_DIRS})
# The scripts fetch the frontend into this folder.
find_header_in_home(CUDNN_FRONTEND cudnn_frontend.h "${PROJECT_SOURCE_DIR}/build/cudnn-frontend")
if(NOT CUDNN_INCLUDE_DIR)
  message(NOTICE "Building without cuDNN; set CUDNN_HOME if you have version 9")
elseif(NOT CUDNN_FRONTEND_INCLUDE_DIR)
  message(NOTICE "Building without cuDNN; set CUDNN_FRONTEND_HOME if you have its frontend")
else()
  set(LOCKSTEP_HAS_CUDNN TRUE)
  remember_library_folder(CUDNN libcudnn.so.9)
  message(NOTICE "Building with cuDNN")
endif()
