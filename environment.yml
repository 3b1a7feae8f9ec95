# Everything that Lockstep needs to build and to run its tests on CPUs, without root.
# docs/install.md says how to use it.
name: lockstep
channels:
  - conda-forge
dependencies:
  - c-compiler
  - cxx-compiler
  - cmake >=3.25
  - ninja
  - pkg-config
  - openmpi >=5
  - hdf5 >=1.14 nompi*
  - onednn >=3 omp*
  - libhwy
  - libboost-devel
  - fmt
  - nlohmann_json
  - zlib
  - libzip
  - liblzf
  - xxhash
  - libunistring
  - oniguruma
  - libcurl
  - libonnx
  - libprotobuf
  - jinja2
  - libjpeg-turbo
  - libpng
  - libexif
  - libtiff
  - libwebp
  - graphicsmagick
  - gtest
  - gmock
  - pytest
  - numpy
  - h5py
  - python-xxhash
