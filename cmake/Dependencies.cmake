set(MPI_CXX_SKIP_MPICXX ON)
find_package(MPI REQUIRED COMPONENTS CXX)
find_package(OpenMP REQUIRED COMPONENTS CXX)  # Only to tell oneDNN to stay on one thread.
find_package(Threads REQUIRED)
find_package(HDF5 1.10.7 REQUIRED COMPONENTS C)
find_package(Boost 1.71 CONFIG REQUIRED COMPONENTS program_options)
find_package(fmt 8 REQUIRED)
find_package(nlohmann_json 3.9 REQUIRED)
find_package(ZLIB REQUIRED)
find_package(Iconv REQUIRED)
find_package(PkgConfig REQUIRED)
pkg_check_modules(Highway REQUIRED IMPORTED_TARGET libhwy>=1.0)
pkg_check_modules(XxHash REQUIRED IMPORTED_TARGET libxxhash>=0.8)
pkg_check_modules(Oniguruma REQUIRED IMPORTED_TARGET oniguruma>=6.9)
pkg_check_modules(Zip REQUIRED IMPORTED_TARGET libzip>=1.5)
pkg_check_modules(Pictures REQUIRED IMPORTED_TARGET libturbojpeg>=2.1 libpng>=1.6.32 libexif
                  libtiff-4>=4.1 libwebp libwebpdemux)
pkg_check_modules(Magick REQUIRED GraphicsMagick>=1.3.35)
find_path(CURL_INCLUDE_DIR curl/curl.h REQUIRED)  # The library is loaded when a store needs it.

# Looks for the header beside the library first, so that two installations are never mixed.
function(find_library_and_header prefix library header)
  find_library(${prefix}_LIBRARY ${library} ${ARGN})
  cmake_path(GET ${prefix}_LIBRARY PARENT_PATH folder)
  find_path(${prefix}_INCLUDE_DIR ${header} HINTS "${folder}/../include" PATH_SUFFIXES lib${library} ${ARGN})
endfunction()

find_library_and_header(UNISTRING unistring unicase.h REQUIRED)

# Optional: it reads HDF5 files that h5py wrote with compression="lzf".
find_library_and_header(LZF lzf lzf.h)

# Optional: it writes ONNX files. Its package file expects that of Protobuf to have been read.
find_package(Protobuf CONFIG QUIET)
if(NOT Protobuf_FOUND)
  find_package(Protobuf MODULE QUIET)
endif()
if(TARGET protobuf::libprotobuf)
  find_package(ONNX QUIET)
  set(onnx_library $<IF:$<TARGET_EXISTS:ONNX::onnx_proto>,ONNX::onnx_proto,onnx_proto>)
endif()

# oneDNN's own package file asks for OpenCL's headers, which nothing here needs.
find_library_and_header(DNNL dnnl oneapi/dnnl/dnnl.h REQUIRED)
add_library(Dnnl::Dnnl UNKNOWN IMPORTED)
set_target_properties(Dnnl::Dnnl PROPERTIES
  IMPORTED_LOCATION "${DNNL_LIBRARY}" INTERFACE_INCLUDE_DIRECTORIES "${DNNL_INCLUDE_DIR}")
