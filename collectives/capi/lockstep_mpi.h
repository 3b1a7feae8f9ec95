/* A group for lockstep_create from an MPI communicator. This is compiled into the caller's program,
 * so liblockstep itself is tied to no MPI. */
#ifndef LOCKSTEP_MPI_H
#define LOCKSTEP_MPI_H

/* NOLINTBEGIN: this is C. */
#include <limits.h>
#include <mpi.h>
#include <stdlib.h>

#include "lockstep.h"

static inline int lockstep_mpi_all_to_all(void* context, const void* send, const size_t* send_bytes,
                                          void* receive, const size_t* receive_bytes,
                                          void* stream) {
  const MPI_Comm comm = *(const MPI_Comm*)context;
  int size = 0;
  int status = MPI_Comm_size(comm, &size);
  int* counts = (int*)malloc(4 * sizeof(int) * (size_t)size); /* Counts and offsets, both ways. */
  size_t sent = 0;
  size_t received = 0;
  (void)stream;
  if (counts == NULL) return MPI_ERR_NO_MEM;
  for (int rank = 0; rank < size;
       sent += send_bytes[rank], received += receive_bytes[rank], ++rank) {
    counts[rank] = (int)send_bytes[rank];
    counts[size + rank] = (int)sent;
    counts[2 * size + rank] = (int)receive_bytes[rank];
    counts[3 * size + rank] = (int)received;
  }
  if (sent > INT_MAX || received > INT_MAX) status = MPI_ERR_COUNT;
  if (status == MPI_SUCCESS) {
    status = MPI_Alltoallv(send, counts, counts + size, MPI_BYTE, receive, counts + 2 * size,
                           counts + 3 * size, MPI_BYTE, comm);
  }
  free(counts);
  return status;
}

/* `*comm` must outlive the Lockstep communicator. */
static inline lockstep_group lockstep_mpi_group(MPI_Comm* comm) {
  lockstep_group group = {0, 0, lockstep_mpi_all_to_all, comm, 0};
  MPI_Comm_rank(*comm, &group.rank);
  MPI_Comm_size(*comm, &group.size);
  return group;
}
/* NOLINTEND */

#endif
