# liblockstep alone needs Highway, fmt, xxHash, nlohmann's JSON and libcurl's header. Where the system
# lacks them, their sources are fetched, so that pip needs nothing but a compiler.
include(FetchContent)
find_package(Threads REQUIRED)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(PkgConfig QUIET)
if(PkgConfig_FOUND)
  pkg_check_modules(Highway QUIET IMPORTED_TARGET libhwy>=1.0)
  pkg_check_modules(XxHash QUIET IMPORTED_TARGET libxxhash>=0.8)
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

if(XxHash_FOUND)
  add_library(XxHash::XxHash ALIAS PkgConfig::XxHash)
else()
  FetchContent_Declare(xxhash GIT_REPOSITORY https://github.com/Cyan4973/xxHash GIT_TAG v0.8.1
                       GIT_SHALLOW ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(xxhash)
  add_library(xxhash STATIC "${xxhash_SOURCE_DIR}/xxhash.c")
  target_include_directories(xxhash SYSTEM PUBLIC "${xxhash_SOURCE_DIR}")
  add_library(XxHash::XxHash ALIAS xxhash)
endif()

find_package(nlohmann_json 3.9 QUIET)
if(NOT nlohmann_json_FOUND)
  FetchContent_Declare(json URL https://github.com/nlohmann/json/releases/download/v3.11.2/json.tar.xz)
  FetchContent_MakeAvailable(json)
endif()

find_path(CURL_INCLUDE_DIR curl/curl.h)
if(NOT CURL_INCLUDE_DIR)
  FetchContent_Declare(curl GIT_REPOSITORY https://github.com/curl/curl GIT_TAG curl-7_88_1
                       GIT_SHALLOW ON SOURCE_SUBDIR none)
  FetchContent_MakeAvailable(curl)
  set(CURL_INCLUDE_DIR "${curl_SOURCE_DIR}/include")
endif()
