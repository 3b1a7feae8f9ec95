# liblockstep alone needs only Highway and fmt. Where the system lacks them, their sources are fetched,
# so that pip needs nothing but a compiler.
include(FetchContent)
find_package(Threads REQUIRED)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(PkgConfig QUIET)
if(PkgConfig_FOUND)
  pkg_check_modules(Highway QUIET IMPORTED_TARGET libhwy>=1.0)
endif()
if(Highway_FOUND)
  add_library(Highway::Highway ALIAS PkgConfig::Highway)
else()
  # A folder that does not exist keeps CMake from adding their projects, of which little is needed.
  FetchContent_Declare(highway GIT_REPOSITORY https://github.com/google/highway GIT_TAG 1.0.3
                       GIT_SHALLOW ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(highway)
  add_library(highway STATIC "${highway_SOURCE_DIR}/hwy/targets.cc" "${highway_SOURCE_DIR}/hwy/per_target.cc")
  target_include_directories(highway SYSTEM PUBLIC "${highway_SOURCE_DIR}")
  add_library(Highway::Highway ALIAS highway)
endif()

find_package(fmt 8 QUIET)
if(NOT fmt_FOUND)
  FetchContent_Declare(fmt GIT_REPOSITORY https://github.com/fmtlib/fmt GIT_TAG 9.1.0
                       GIT_SHALLOW ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(fmt)
  add_library(fmt_headers INTERFACE)
  target_include_directories(fmt_headers SYSTEM INTERFACE "${fmt_SOURCE_DIR}/include")
  target_compile_definitions(fmt_headers INTERFACE FMT_HEADER_ONLY)
  add_library(fmt::fmt-header-only ALIAS fmt_headers)
endif()
