add_library(lockstep_collectives STATIC
  all_to_all.cpp communicator.cpp executor.cpp method.cpp process_group.cpp schedule.cpp
  shared_allreduce.cpp
  outer/exchange.cpp outer/folder_store.cpp outer/group_exchange.cpp outer/layout.cpp outer/loop.cpp
  outer/objects.cpp outer/s3_store.cpp outer/sparse.cpp outer/store.cpp outer/store_exchange.cpp
  outer/stored_run.cpp
  schedules/builder.cpp schedules/butterfly.cpp schedules/direct.cpp schedules/hierarchical.cpp
  schedules/ring.cpp schedules/tree.cpp
  transports/mpi.cpp transports/staged.cpp)
target_link_libraries(lockstep_collectives PUBLIC lockstep_ops MPI::MPI_CXX nlohmann_json::nlohmann_json)
target_include_directories(lockstep_collectives SYSTEM PRIVATE "${CURL_INCLUDE_DIR}")
if(LOCKSTEP_HAS_NCCL)
  target_sources(lockstep_collectives PRIVATE transports/nccl.cpp)
  target_link_libraries(lockstep_collectives PRIVATE lockstep_cuda_headers)
else()
  target_sources(lockstep_collectives PRIVATE transports/no_nccl.cpp)
endif()
