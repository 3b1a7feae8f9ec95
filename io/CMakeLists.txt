add_library(lockstep_io STATIC
  array.cpp block_cache.cpp checkpoint.cpp csv_dialect.cpp csv_records.cpp dates.cpp digest.cpp
  encoding.cpp file.cpp file_watch.cpp formats.cpp hdf5.cpp hdf5_array.cpp hdf5_conventions.cpp
  idx.cpp json.cpp keras_file.cpp lease.cpp misplaced.cpp npy.cpp output_guard.cpp picture.cpp
  picture_folder.cpp predictions.cpp safetensors.cpp source.cpp table.cpp text_file.cpp
  token_file.cpp token_writer.cpp zip_file.cpp)
target_link_libraries(lockstep_io
  PUBLIC lockstep_ops nlohmann_json::nlohmann_json
  PRIVATE HDF5::HDF5 PkgConfig::XxHash PkgConfig::Zip PkgConfig::Pictures ZLIB::ZLIB Iconv::Iconv
  Boost::headers "${UNISTRING_LIBRARY}")
target_include_directories(lockstep_io SYSTEM PRIVATE "${UNISTRING_INCLUDE_DIR}" "${RAPIDJSON_INCLUDE_DIR}")
if(LZF_INCLUDE_DIR AND LZF_LIBRARY)
  target_compile_definitions(lockstep_io PRIVATE LOCKSTEP_HAS_LZF)
  target_include_directories(lockstep_io SYSTEM PRIVATE "${LZF_INCLUDE_DIR}")
  target_link_libraries(lockstep_io PRIVATE "${LZF_LIBRARY}")
endif()
