add_library(lockstep_collectives STATIC
  connect.cpp executor.cpp method.cpp schedule.cpp world.cpp
  schedules/direct.cpp schedules/ring.cpp schedules/stage.cpp schedules/tree.cpp
  transports/mpi.cpp)
target_link_libraries(lockstep_collectives PUBLIC lockstep_ops PRIVATE MPI::MPI_CXX)
