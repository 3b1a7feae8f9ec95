find_package(GTest REQUIRED)

add_library(lockstep_test_support OBJECT support/backends.cpp)
target_link_libraries(lockstep_test_support PUBLIC lockstep_ops GTest::gmock_main PkgConfig::Highway)

add_library(lockstep_collective_tests OBJECT
  collectives/communicator_test.cpp collectives/executor_test.cpp collectives/outer_test.cpp
  collectives/schedule_test.cpp)
target_link_libraries(lockstep_collective_tests PUBLIC lockstep_collectives lockstep_test_support)

add_library(lockstep_unit_tests OBJECT
  fuzz/property_test.cpp fuzz/targets.cpp
  io/encoding_test.cpp io/readers_test.cpp
  ops/attention_test.cpp ops/codecs_test.cpp ops/convolution_test.cpp ops/layers_test.cpp
  ops/losses_test.cpp ops/products_test.cpp ops/random_test.cpp ops/shared_library_test.cpp
  src/advice_test.cpp src/checkpoint_test.cpp src/language_model_test.cpp src/model_test.cpp
  src/optimizer_test.cpp src/passes_test.cpp src/random_graph_test.cpp
  src/samples_test.cpp src/sampling_test.cpp src/selftest_test.cpp
  src/step_test.cpp)
target_link_libraries(lockstep_unit_tests PUBLIC lockstep_src lockstep_test_support)

# The collectives' tests link neither io/ nor src/, which shows that the library stands alone.
foreach(name collective unit)
  add_executable(${name}_tests)
  target_link_libraries(${name}_tests PRIVATE lockstep_${name}_tests lockstep_test_support lockstep_gpu)
  add_test(NAME ${name} COMMAND ${name}_tests --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES LABELS unit TIMEOUT 1800 ENVIRONMENT
    "LSAN_OPTIONS=suppressions=${CMAKE_CURRENT_SOURCE_DIR}/support/leaks.supp")
endforeach()
add_dependencies(unit_tests collective_tests)

add_executable(mpi_tests collectives/mpi_test.cpp)
target_link_libraries(mpi_tests PRIVATE lockstep_collectives lockstep_gpu GTest::gtest)
add_test(NAME collectives_over_mpi COMMAND "${MPIEXEC_EXECUTABLE}" --oversubscribe --bind-to none -np 4
                                           $<TARGET_FILE:mpi_tests> --gtest_brief=1)
set_tests_properties(collectives_over_mpi PROPERTIES LABELS program TIMEOUT 300 ENVIRONMENT
  "OMPI_ALLOW_RUN_AS_ROOT=1;OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1;OMPI_MCA_pml=ob1;OMPI_MCA_btl=self,vader")

# The simulator has its own use for the sanitizers' hooks, and needs GCC's.
if(LOCKSTEP_HAS_NCCL AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND NOT LOCKSTEP_SANITIZE)
  add_subdirectory(support/simulated_gpu)
  add_subdirectory(gpu)
else()
  set(reason "The simulated GPU's tests are skipped: they need CUDA, NCCL's header, GCC and no sanitizer")
  message(NOTICE "${reason}")
  add_test(NAME unit_on_simulated_gpu COMMAND "${CMAKE_COMMAND}" -E echo "${reason}")
  set_tests_properties(unit_on_simulated_gpu PROPERTIES LABELS gpu SKIP_REGULAR_EXPRESSION skipped)
endif()

add_library(faulty_disk MODULE support/faulty_disk.cpp)
target_link_libraries(faulty_disk PRIVATE ${CMAKE_DL_LIBS})

# The program is tested from outside, with NumPy and h5py as independent writers and readers.
function(has_test_modules result candidate)
  execute_process(COMMAND "${candidate}" -c "import pytest, numpy, h5py, xxhash"
                  RESULT_VARIABLE status ERROR_QUIET)
  if(NOT status EQUAL 0)
    set(${result} FALSE PARENT_SCOPE)
  endif()
endfunction()
find_program(LOCKSTEP_PYTHON python3 VALIDATOR has_test_modules REQUIRED)

file(GLOB program_tests CONFIGURE_DEPENDS program/test_*.py)
foreach(file IN LISTS program_tests)
  cmake_path(GET file STEM name)
  string(REPLACE test_ "" name ${name})
  add_test(NAME ${name} COMMAND "${LOCKSTEP_PYTHON}" -B -m pytest -q -rs -p no:cacheprovider "${file}")
  # pytest passes when it has skipped everything, and its last line then starts so.
  set_tests_properties(${name} PROPERTIES LABELS program TIMEOUT 1800
    SKIP_REGULAR_EXPRESSION "\n[0-9]+ skipped in " ENVIRONMENT
    "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};LOCKSTEP_MPIRUN=${MPIEXEC_EXECUTABLE}")
endforeach()

# The longest start first, so that no core is left idle at the end.
set_tests_properties(gpu cluster faults networks same_bits language interruptions sites kernel_resources
                     PROPERTIES COST 100)

set(LOCKSTEP_PYTORCH "" CACHE FILEPATH "A Python with torch, as install_pytorch in scripts/common.sh makes it")
if(LOCKSTEP_PYTORCH)
  file(GLOB pytorch_tests CONFIGURE_DEPENDS pytorch/test_*.py)
  foreach(file IN LISTS pytorch_tests)
    cmake_path(GET file STEM name)
    string(REPLACE test_ pytorch_ name ${name})
    add_test(NAME ${name} COMMAND "${LOCKSTEP_PYTORCH}" -B -m pytest -q -rs -p no:cacheprovider "${file}")
    set_tests_properties(${name} PROPERTIES LABELS pytorch TIMEOUT 1800 ENVIRONMENT
      "LOCKSTEP_BUILD=${PROJECT_BINARY_DIR};PYTHONPATH=${CMAKE_CURRENT_SOURCE_DIR}/program:${PROJECT_BINARY_DIR}/python;OMP_NUM_THREADS=1")
  endforeach()
endif()
