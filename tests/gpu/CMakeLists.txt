add_simulated_kernels(planted_bugs tests/gpu/planted_bugs.cu)

add_executable(gpu_tests simulator_test.cpp)
target_link_libraries(gpu_tests PRIVATE lockstep_unit_tests simulated_kernels planted_bugs)
add_test(NAME unit_on_simulated_gpu COMMAND gpu_tests --gtest_brief=1 --gtest_filter=*Gpu*:*OfAllBackends*)
set_tests_properties(unit_on_simulated_gpu PROPERTIES LABELS gpu TIMEOUT 900)

add_executable(lockstep_simulated $<TARGET_OBJECTS:lockstep_main>)
target_link_libraries(lockstep_simulated PRIVATE lockstep_src simulated_kernels)
target_link_options(lockstep_simulated PRIVATE LINKER:--build-id)

add_executable(nccl_misuse nccl_misuse.cpp)
target_link_libraries(nccl_misuse PRIVATE simulated_gpu MPI::MPI_CXX)
