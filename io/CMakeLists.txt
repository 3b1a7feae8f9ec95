add_library(lockstep_io STATIC
  array.cpp checkpoint.cpp digest.cpp file.cpp formats.cpp hdf5.cpp idx.cpp npy.cpp source.cpp
  lease.cpp text_file.cpp)
target_link_libraries(lockstep_io PUBLIC lockstep_ops PRIVATE HDF5::HDF5 PkgConfig::XxHash ZLIB::ZLIB)
