# Chooses CMAKE_CUDA_ARCHITECTURES. Machine code for an architecture runs on the later ones of its
# generation, and PTX on any later GPU, whose driver compiles it. "90-real" is machine code alone,
# "90-virtual" is PTX alone, and "90" is both.
cmake_policy(VERSION 3.25)  # A test runs this file by itself.
execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" --list-gpu-code
                OUTPUT_VARIABLE known_architectures COMMAND_ERROR_IS_FATAL ANY)
string(REGEX MATCHALL "[0-9]+" known_architectures "${known_architectures}")
list(SORT known_architectures COMPARE NATURAL)

function(architectures_of_every_generation result)
  list(POP_BACK known_architectures newest)
  list(FILTER known_architectures INCLUDE REGEX "^(70|75|[89]0|1[0-9]0)$")
  list(TRANSFORM known_architectures APPEND -real)
  set(${result} ${known_architectures} ${newest} PARENT_SCOPE)
endfunction()

# For each GPU of this machine, the newest architecture that nvcc knows and that the GPU can run.
function(architectures_of_local_gpus result)
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader
                  OUTPUT_VARIABLE printed RESULT_VARIABLE status ERROR_QUIET TIMEOUT 30)
  set(capabilities)
  if(status EQUAL 0)  # Without a driver it prints an error, which may hold a version number.
    string(REGEX MATCHALL "[0-9]+\\.[0-9]" capabilities "${printed}")
    list(REMOVE_DUPLICATES capabilities)
  endif()
  set(chosen)
  foreach(capability IN LISTS capabilities)
    string(REPLACE "." "" wanted ${capability})
    set(best)
    foreach(architecture IN LISTS known_architectures)
      if(architecture LESS_EQUAL wanted)
        set(best ${architecture})
      endif()
    endforeach()
    if(NOT best)
      message(NOTICE "This CUDA toolkit is too new for a GPU of compute capability ${capability}")
    endif()
    list(APPEND chosen ${best})
  endforeach()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

# An earlier choice is only added to, since nodes with other GPUs may share this build.
function(architectures_for_this_machine result)
  set(chosen ${CMAKE_CUDA_ARCHITECTURES})
  if(NOT chosen MATCHES "^(all|native)")
    architectures_of_local_gpus(local)
    foreach(architecture IN LISTS local)
      if(NOT "${chosen}" MATCHES "(^|;)${architecture}[af]?(-real)?(;|$)")
        list(APPEND chosen ${architecture})
      endif()
    endforeach()
  endif()
  if(NOT chosen)
    # A login node cannot tell which GPUs the jobs will get. The oldest PTX runs on them all, but
    # only from sm_80 on are conversions to bf16 done in hardware.
    list(FILTER known_architectures INCLUDE REGEX "^7[05]$")
    list(SUBLIST known_architectures 0 1 oldest)
    list(TRANSFORM oldest APPEND -virtual)
    set(chosen ${oldest} 80)
  endif()
  set(${result} ${chosen} PARENT_SCOPE)
endfunction()

if(LOCKSTEP_LOCAL_GPUS)
  set(architectures "$ENV{CUDAARCHS}")
  if(NOT architectures)
    architectures_for_this_machine(architectures)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU architectures to build for" FORCE)
  message(NOTICE "Building for the CUDA architectures ${architectures}; set CUDAARCHS for others")
elseif(NOT CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  architectures_of_every_generation(architectures)
  set(CMAKE_CUDA_ARCHITECTURES "${architectures}" CACHE STRING "GPU architectures to build for")
endif()
