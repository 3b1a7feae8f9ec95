# liblockstep compiles the trainer's own schedules, codecs and outer loop again, without the rest of it.
set(sources
  collectives/capi/lockstep.cpp collectives/capi/outer.cpp collectives/capi/self_check.cpp
  collectives/all_to_all.cpp collectives/communicator.cpp collectives/executor.cpp
  collectives/method.cpp collectives/process_group.cpp collectives/schedule.cpp
  collectives/shared_allreduce.cpp
  collectives/outer/exchange.cpp collectives/outer/folder_store.cpp collectives/outer/group_exchange.cpp
  collectives/outer/layout.cpp collectives/outer/loop.cpp collectives/outer/objects.cpp
  collectives/outer/s3_store.cpp collectives/outer/sparse.cpp collectives/outer/store.cpp
  collectives/outer/store_exchange.cpp collectives/outer/stored_run.cpp
  ops/base/digest.cpp ops/base/shared_library.cpp
  collectives/schedules/builder.cpp collectives/schedules/butterfly.cpp
  collectives/schedules/direct.cpp collectives/schedules/hierarchical.cpp
  collectives/schedules/ring.cpp collectives/schedules/tree.cpp
  collectives/transports/no_nccl.cpp collectives/transports/staged.cpp
  ops/tensor.cpp ops/base/deadline.cpp ops/base/machine.cpp ops/base/text.cpp ops/base/trace.cpp
  ops/base/watchdog.cpp ops/cpu/codec_device.cpp ops/cpu/codecs.cpp ops/cpu/thread_pool.cpp)
if(LOCKSTEP_HAS_CUDA)
  list(APPEND sources ops/cuda/check.cpp ops/cuda/codec_device.cpp)
endif()
list(TRANSFORM sources PREPEND "${PROJECT_SOURCE_DIR}/")
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
add_library(lockstep_c_objects OBJECT ${sources})
set_source_files_properties("${PROJECT_SOURCE_DIR}/ops/cpu/codecs.cpp" PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_include_directories(lockstep_c_objects PUBLIC .)
target_link_libraries(lockstep_c_objects
  PRIVATE lockstep_options fmt::fmt-header-only Highway::Highway nlohmann_json::nlohmann_json
  XxHash::XxHash Threads::Threads ${CMAKE_DL_LIBS})
target_include_directories(lockstep_c_objects SYSTEM PRIVATE "${CURL_INCLUDE_DIR}")

add_library(lockstep_c SHARED)
target_link_libraries(lockstep_c PRIVATE lockstep_c_objects)
target_include_directories(lockstep_c INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
# It shares a process with PyTorch's own fmt and CUDA runtime, so it shows nothing but its API.
target_link_options(lockstep_c PRIVATE
  "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/lockstep.map" LINKER:--no-undefined)
set_target_properties(lockstep_c PROPERTIES OUTPUT_NAME lockstep EXPORT_NAME lockstep
  LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}" INSTALL_RPATH_USE_LINK_PATH ON)

if(LOCKSTEP_HAS_CUDA)
  target_compile_definitions(lockstep_c_objects PRIVATE LOCKSTEP_CUDA_CODECS)
  target_link_libraries(lockstep_c_objects PRIVATE lockstep_cuda_headers)
  add_library(lockstep_c_kernels OBJECT "${PROJECT_SOURCE_DIR}/ops/cuda/codecs.cu")
  set_target_properties(lockstep_c_kernels PROPERTIES UNITY_BUILD OFF)
  target_link_libraries(lockstep_c_kernels PRIVATE lockstep_options)
  target_compile_options(lockstep_c_kernels PRIVATE ${kernel_options})
  target_link_libraries(lockstep_c PRIVATE lockstep_c_kernels CUDA::cudart_static)
endif()
if(SKBUILD)  # A wheel holds the library inside its package, and can hold no links.
  return()
endif()

include(CMakePackageConfigHelpers)
set_target_properties(lockstep_c PROPERTIES SOVERSION 1)
set(package "${CMAKE_INSTALL_LIBDIR}/cmake/Lockstep")
install(TARGETS lockstep_c EXPORT Lockstep)
install(EXPORT Lockstep NAMESPACE Lockstep:: FILE LockstepConfig.cmake DESTINATION "${package}")
write_basic_package_version_file(LockstepConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/LockstepConfigVersion.cmake" DESTINATION "${package}")
install(FILES lockstep.h lockstep_mpi.h TYPE INCLUDE)
file(RELATIVE_PATH to_headers "${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
configure_file(lockstep.pc.in lockstep.pc @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/lockstep.pc" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
