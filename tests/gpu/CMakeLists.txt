add_simulated_kernels(planted_bugs tests/gpu/planted_bugs.cu)

add_executable(gpu_tests simulator_test.cpp)
target_link_libraries(gpu_tests PRIVATE lockstep_collective_tests lockstep_unit_tests lockstep_test_support
                                        simulated_kernels planted_bugs)
add_test(NAME unit_on_simulated_gpu COMMAND gpu_tests --gtest_brief=1 --gtest_filter=*Gpu*:*OfAllBackends*)
set_tests_properties(unit_on_simulated_gpu PROPERTIES LABELS gpu TIMEOUT 900 COST 100)

add_executable(lockstep_simulated $<TARGET_OBJECTS:lockstep_main>)
target_link_libraries(lockstep_simulated PRIVATE lockstep_src simulated_kernels)
target_link_options(lockstep_simulated PRIVATE LINKER:--build-id)

add_executable(capi_tests capi_test.cpp "$<FILTER:$<TARGET_OBJECTS:simulated_kernels>,INCLUDE,/codecs[.]>")
target_link_libraries(capi_tests PRIVATE lockstep_c_objects simulated_gpu GTest::gtest_main)
add_test(NAME library_on_simulated_gpu COMMAND capi_tests --gtest_brief=1)
set_tests_properties(library_on_simulated_gpu PROPERTIES LABELS gpu TIMEOUT 300)

add_executable(nccl_misuse nccl_misuse.cpp)
target_link_libraries(nccl_misuse PRIVATE simulated_gpu MPI::MPI_CXX)

if(LOCKSTEP_HAS_CUDNN)
  add_executable(ask_cudnn ask_cudnn.cpp)
  target_link_libraries(ask_cudnn PRIVATE lockstep_ops lockstep_cuda_headers lockstep_gpu)
  # cuDNN loads the driver's library even for a GPU that is only described. The toolkit's stub will do.
  file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/driver")
  file(CREATE_LINK "${CUDA_cuda_driver_LIBRARY}" "${CMAKE_CURRENT_BINARY_DIR}/driver/libcuda.so.1" SYMBOLIC)
endif()
