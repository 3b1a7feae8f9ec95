/* Replaces an MPI_Allreduce by one that sends one bit for each value, and compares the two.
 *   mpicc allreduce.c $(pkg-config --cflags --libs lockstep) -lm && mpirun -np 2 ./a.out */
#include <lockstep_mpi.h>
#include <math.h>
#include <stdio.h>

enum { COUNT = 1 << 20 };
static float gradient[COUNT], exact[COUNT];

static void check(lockstep_status status) {
  if (status == LOCKSTEP_OK) return;
  fprintf(stderr, "%s\n", lockstep_last_error());
  MPI_Abort(MPI_COMM_WORLD, 1);
}

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm world = MPI_COMM_WORLD;
  const lockstep_group group = lockstep_mpi_group(&world);
  lockstep_comm* comm = NULL;
  check(lockstep_create(&group, LOCKSTEP_HOST, &comm));
  for (int i = 0; i < COUNT; ++i) gradient[i] = sinf((float)(i % 1000 * (group.rank + 1)));

  MPI_Allreduce(gradient, exact, COUNT, MPI_FLOAT, MPI_SUM, world);

  const lockstep_tensor tensor = {gradient, COUNT, LOCKSTEP_1BIT, lockstep_key(0, 0, 0)};
  check(lockstep_allreduce(comm, &tensor, 1, NULL));

  /* The sum is noisy but unbiased, so its projection on the exact one is close to 1. */
  double product = 0;
  double square = 0;
  for (int i = 0; i < COUNT; ++i) {
    product += gradient[i] * exact[i];
    square += exact[i] * exact[i];
  }
  if (group.rank == 0)
    printf("sent %.0f bytes; projection %.2f\n", (double)lockstep_bytes_sent(comm),
           product / square);
  lockstep_destroy(comm);
  return MPI_Finalize();
}
