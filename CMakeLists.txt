cmake_minimum_required(VERSION 3.22)
project(lockstep VERSION 0.1.0 LANGUAGES C CXX)

option(LOCKSTEP_TESTS "Build the tests" OFF)
option(LOCKSTEP_WERROR "Treat warnings as errors" OFF)
set(LOCKSTEP_SANITIZE "" CACHE STRING "Sanitizers to build with, such as address,undefined")

if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)

find_program(CCACHE ccache)
if(CCACHE)
  set(CMAKE_CXX_COMPILER_LAUNCHER "${CCACHE}")
endif()

include(cmake/Dependencies.cmake)

add_library(lockstep_options INTERFACE)
target_include_directories(lockstep_options INTERFACE "${PROJECT_SOURCE_DIR}")
# Fused multiply-adds would make the bits depend on the instruction set.
set(cxx_options -ffp-contract=off -Wall -Wextra -Wshadow -Wno-missing-field-initializers)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND cxx_options -Wno-restrict)  # GCC bug 105329: false alarms inside std::string.
endif()
if(LOCKSTEP_WERROR)
  list(APPEND cxx_options -Werror)
endif()
if(LOCKSTEP_SANITIZE)
  list(APPEND cxx_options -fsanitize=${LOCKSTEP_SANITIZE} -fno-sanitize-recover=all)
  target_compile_definitions(lockstep_options INTERFACE _GLIBCXX_ASSERTIONS)
  target_link_options(lockstep_options INTERFACE -fsanitize=${LOCKSTEP_SANITIZE})
endif()
target_compile_options(lockstep_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${cxx_options}>")

add_subdirectory(ops)
add_subdirectory(collectives)
add_subdirectory(io)
add_subdirectory(src)
