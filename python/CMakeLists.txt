if(SKBUILD)
  install(TARGETS lockstep_c LIBRARY DESTINATION lockstep)
  return()
endif()

# The package as a wheel would have it, so that PYTHONPATH=build/python finds it.
file(GLOB modules CONFIGURE_DEPENDS lockstep/*.py)
file(MAKE_DIRECTORY "${CMAKE_CURRENT_BINARY_DIR}/lockstep")
foreach(file IN LISTS modules ITEMS "${PROJECT_BINARY_DIR}/liblockstep.so")
  cmake_path(GET file FILENAME name)
  file(CREATE_LINK "${file}" "${CMAKE_CURRENT_BINARY_DIR}/lockstep/${name}" SYMBOLIC)
endforeach()
