add_library(lockstep_collectives STATIC
  connect.cpp executor.cpp method.cpp schedule.cpp shared_allreduce.cpp world.cpp
  schedules/butterfly.cpp schedules/direct.cpp schedules/hierarchical.cpp schedules/ring.cpp
  schedules/builder.cpp schedules/tree.cpp
  transports/mpi.cpp transports/pulse.cpp transports/shared_window.cpp transports/staged.cpp)
target_link_libraries(lockstep_collectives PUBLIC lockstep_ops PRIVATE MPI::MPI_CXX)
if(LOCKSTEP_HAS_NCCL)
  target_sources(lockstep_collectives PRIVATE transports/nccl.cpp)
  target_link_libraries(lockstep_collectives PRIVATE lockstep_cuda_headers)
else()
  target_sources(lockstep_collectives PRIVATE transports/no_nccl.cpp)
endif()
