add_library(lockstep_io STATIC
  array.cpp checkpoint.cpp csv_dialect.cpp csv_records.cpp dates.cpp encoding.cpp file.cpp
  file_watch.cpp folders.cpp formats.cpp hdf5.cpp hdf5_array.cpp hdf5_conventions.cpp id_columns.cpp
  idx.cpp json.cpp keras_file.cpp lease.cpp misplaced.cpp npy.cpp output_guard.cpp predictions.cpp
  safetensors.cpp scratch.cpp source.cpp table.cpp text_file.cpp token_file.cpp token_writer.cpp
  zip_file.cpp
  pictures/folder.cpp pictures/jpeg.cpp pictures/magick.cpp pictures/picture.cpp pictures/png.cpp
  pictures/tiff.cpp pictures/webp.cpp)
target_link_libraries(lockstep_io
  PUBLIC lockstep_ops nlohmann_json::nlohmann_json
  PRIVATE HDF5::HDF5 PkgConfig::Zip PkgConfig::Pictures ZLIB::ZLIB Iconv::Iconv
  Boost::headers "${UNISTRING_LIBRARY}")
target_include_directories(lockstep_io SYSTEM PRIVATE "${UNISTRING_INCLUDE_DIR}" ${Magick_INCLUDE_DIRS})

# GraphicsMagick is loaded when a picture needs it, and its header defines many short names.
file(REAL_PATH "${pkgcfg_lib_Magick_GraphicsMagick}" magick)
cmake_path(GET magick PARENT_PATH magick_folder)
string(REGEX MATCH "libGraphicsMagick[^/]*[.]so[.][0-9]+" magick_name "${magick}")
set_source_files_properties(pictures/magick.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON
  COMPILE_DEFINITIONS "LOCKSTEP_MAGICK_NAME=\"${magick_name}\";LOCKSTEP_MAGICK_FOLDER=\"${magick_folder}\"")

if(LZF_INCLUDE_DIR AND LZF_LIBRARY)
  target_compile_definitions(lockstep_io PRIVATE LOCKSTEP_HAS_LZF)
  target_include_directories(lockstep_io SYSTEM PRIVATE "${LZF_INCLUDE_DIR}")
  target_link_libraries(lockstep_io PRIVATE "${LZF_LIBRARY}")
endif()
