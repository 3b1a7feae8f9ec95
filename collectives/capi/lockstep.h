/* Lockstep's allreduce, for any program. docs/library.md describes it.
 *
 * No function prints or ends the process. A communicator may be used by one thread at a time. */
#ifndef LOCKSTEP_H
#define LOCKSTEP_H

/* NOLINTBEGIN: this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to this API. */
#define LOCKSTEP_API_VERSION 2
int lockstep_api_version(void);

typedef enum {
  LOCKSTEP_OK = 0,
  LOCKSTEP_FAILED = 1, /* The exchange or the device failed. Destroy the communicator. */
  LOCKSTEP_INVALID = 2 /* An argument is wrong, and nothing was done. */
} lockstep_status;

/* Why this thread's last call that failed did so. */
const char* lockstep_last_error(void);

typedef enum {
  LOCKSTEP_FP32 = 0,
  LOCKSTEP_FP16 = 1,
  LOCKSTEP_BF16 = 2,
  LOCKSTEP_4BIT = 3,
  LOCKSTEP_2BIT = 4,
  LOCKSTEP_1BIT = 5
} lockstep_codec;

/* The caller's way to move bytes, like MPI_Alltoallv. The parts for and from ranks 0, 1, ... lie
 * one after the other, and the arrays have their sizes. All ranks get the same number of calls. It
 * returns 0, or a code of its own that fails the allreduce.
 *
 * With host memory it returns once it is done. With device memory it may instead queue its work on
 * `stream`, a cudaStream_t. */
typedef int (*lockstep_all_to_all)(void* context, const void* send, const size_t* send_bytes,
                                   void* receive, const size_t* receive_bytes, void* stream);

typedef struct {
  int rank;
  int size;
  lockstep_all_to_all all_to_all; /* lockstep_mpi.h has one for an MPI_Comm. */
  void* context;
  int takes_device_memory; /* If 0, a GPU's bytes go through pinned host memory. */
} lockstep_group;

typedef struct lockstep_comm lockstep_comm;

#define LOCKSTEP_HOST (-1)

/* `device` is LOCKSTEP_HOST, or the number of the CUDA device that holds the values. A GPU's codecs
 * are checked against the CPU's here, and this and later calls make it the current device. */
lockstep_status lockstep_create(const lockstep_group* group, int device, lockstep_comm** comm);
void lockstep_destroy(lockstep_comm* comm);

typedef struct {
  float* values;
  size_t count;
  lockstep_codec codec;
  /* Picks the codec's random numbers. Give each tensor another one in each step. */
  uint64_t key;
} lockstep_tensor;

/* Replaces each tensor by its sum over all ranks, which all give the same counts, codecs and keys.
 * All get the same bits, and these do not depend on which tensors share a call.
 *
 * On the host it returns with the sums in place, and `stream` is ignored. On a GPU it follows the
 * work so far on `stream`, a cudaStream_t, and later work there sees the sums. */
lockstep_status lockstep_allreduce(lockstep_comm* comm, const lockstep_tensor* tensors,
                                   size_t count, void* stream);

/* The codec that a model's tensor should take where `asked` was chosen: fp32 for a vector or a
 * small matrix, and at least 4 bits for an embedding. */
lockstep_codec lockstep_codec_for(lockstep_codec asked, size_t axes, size_t count,
                                  int is_embedding);

/* A key that is a pure function of these three. */
uint64_t lockstep_key(uint64_t seed, uint64_t step, uint64_t tensor);

/* What this rank has sent to others so far. */
uint64_t lockstep_bytes_sent(const lockstep_comm* comm);

/* The codecs alone, on the communicator's device. `wire` starts at a multiple of 16 bytes. */
size_t lockstep_encoded_bytes(lockstep_codec codec, size_t count);
lockstep_status lockstep_encode(lockstep_comm* comm, const lockstep_tensor* tensor, void* wire,
                                void* stream);
lockstep_status lockstep_decode(lockstep_comm* comm, const void* wire,
                                const lockstep_tensor* tensor, void* stream);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
