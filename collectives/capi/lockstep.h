/* Lockstep's allreduce and its outer loop, for any program. docs/library.md describes them.
 *
 * No function prints or ends the process. A handle may be used by one thread at a time. */
#ifndef LOCKSTEP_H
#define LOCKSTEP_H

/* NOLINTBEGIN: this is C. */
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Later versions only add to this API. */
#define LOCKSTEP_API_VERSION 3
int lockstep_api_version(void);

typedef enum {
  LOCKSTEP_OK = 0,
  LOCKSTEP_FAILED = 1,  /* The exchange or the device failed. Destroy the communicator. */
  LOCKSTEP_INVALID = 2, /* An argument is wrong, and nothing was done. */
  LOCKSTEP_ABSENT = 3,  /* A site or a store has not answered in time. Trying again may succeed. */
  LOCKSTEP_IN_USE = 4   /* The store has another job's update under this site's number. */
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

/* The outer loop of local steps, for one worker. It works in host memory.
 *
 * Write the first weights to LOCKSTEP_SHARED, join, and wait. Then for each round: write the
 * worker's weights to LOCKSTEP_SENT, start, train on, wait, and merge. */
typedef struct lockstep_outer lockstep_outer;

typedef enum {
  LOCKSTEP_WEIGHT = 0,
  LOCKSTEP_EMBEDDING = 1, /* It takes at least 4 bits of a dense codec. */
  LOCKSTEP_TABLE = 2,     /* At least 16. */
  LOCKSTEP_STATISTICS = 3 /* Not trained. They travel exactly, and take the plain mean. */
} lockstep_role;

typedef struct {
  const char* name;
  const int64_t* shape;
  size_t axes;
  lockstep_role role;
} lockstep_parameter;

typedef struct {
  const char* name;
  const char* value;
} lockstep_setting;

typedef struct {
  /* All workers must have these alike. */
  const lockstep_parameter* parameters;
  size_t parameter_count;
  const lockstep_setting* settings; /* Whatever else of the caller's must agree. */
  size_t setting_count;
  lockstep_codec codec;
  double sparse_share; /* If it is not 0, the sparse codec takes the place of `codec`. */
  double rate;         /* These two are of the outer Nesterov step. A rate of 0 is the default. */
  double momentum;
  uint64_t seed;

  /* The workers are the ranks of this group, whose all_to_all is called on another thread, with
   * host memory. If it is null, they are sites. */
  const lockstep_group* group;
  const char* store; /* A folder, or s3://BUCKET/PREFIX. */
  int sites;
  int site;
  int min_sites; /* With so many, a round closes after `wait`. 0 stands for all. */
  double wait;   /* In seconds, for the store and for other sites. */

  int threads;
} lockstep_outer_options;

lockstep_status lockstep_outer_create(const lockstep_outer_options* options,
                                      lockstep_outer** outer);
void lockstep_outer_destroy(lockstep_outer* outer);

/* With the round's number, these arrays are all of the state. In each, the parameters follow each
 * other with no gaps. Leave them alone from a call that starts work until it has been waited for.
 */
typedef enum {
  LOCKSTEP_SHARED = 0,
  LOCKSTEP_MOMENTUM = 1,
  LOCKSTEP_SENT = 2,
  LOCKSTEP_REMAINDER = 3 /* Null unless the codec is sparse. */
} lockstep_array;
float* lockstep_outer_array(lockstep_outer* outer, lockstep_array array);

typedef struct {
  int is_busy;   /* If so, the next three are those of an earlier call. */
  int64_t round; /* The last that has moved the shared weights. It may jump under min_sites. */
  int has_ended; /* That round was the last of every worker. */
  char run[33];  /* A digest that stands for the run, once the worker has joined. */
  uint64_t bytes_sent;
  uint64_t bytes_received;
  const char* note; /* For the user, or empty. It lasts until the next call. */
} lockstep_outer_state;

/* These two return at once, and leave their outcome to lockstep_outer_wait.
 *
 * Joining refuses a worker that differs from the others, and names the difference. `run` is null
 * for a new run, and otherwise it and `round` are those of the state that was loaded. If a site
 * computes a round again with another result, that is refused, unless `repeats` is set: then what
 * it had put stands. */
lockstep_status lockstep_outer_join(lockstep_outer* outer, const char* run, int64_t round,
                                    int repeats);
/* `samples` weights the update. A worker that has set `is_last` goes on with rounds of 0 samples
 * until the run has ended. */
lockstep_status lockstep_outer_start(lockstep_outer* outer, int64_t samples, int is_last);

/* Waits for up to so many seconds. If a round has failed, the state is as it was before it, and a
 * site may start it again. `state` is filled in either way. */
lockstep_status lockstep_outer_wait(lockstep_outer* outer, double seconds,
                                    lockstep_outer_state* state);
/* Gives up what waits for a store. A group's round is waited for. */
void lockstep_outer_cancel(lockstep_outer* outer);

/* values = values - sent + shared, for `count` of the worker's weights from index `first` on. */
lockstep_status lockstep_outer_merge(lockstep_outer* outer, size_t first, float* values,
                                     size_t count);

#ifdef __cplusplus
}
#endif
/* NOLINTEND */

#endif
