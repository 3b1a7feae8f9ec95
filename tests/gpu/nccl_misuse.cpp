// Two ranks swap bytes through the simulated NCCL, with the mistake that the argument names.
#include <mpi.h>
#include <nccl.h>

#include <string_view>

int main(int count, char** words) {
  const std::string_view mistake = count > 1 ? words[1] : "";
  MPI_Init(nullptr, nullptr);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  cudaSetDevice(mistake == "shared-gpu" ? 0 : rank);
  ncclUniqueId id{};
  ncclGetUniqueId(&id);
  if (mistake != "own-id") MPI_Bcast(&id, sizeof(id), MPI_BYTE, 0, MPI_COMM_WORLD);
  ncclComm_t communicator = nullptr;
  if (ncclCommInitRank(&communicator, 2, id, rank) != ncclSuccess) MPI_Abort(MPI_COMM_WORLD, 1);
  cudaStream_t stream = nullptr;
  cudaStreamCreateWithPriority(&stream, 0, 0);
  void* memory = nullptr;
  cudaMalloc(&memory, 128);
  cudaMemsetAsync(memory, 0, 128, stream);

  if (mistake != "no-group") ncclGroupStart();
  ncclSend(mistake == "host-pointer" ? &id : memory, mistake == "counts" ? 60 : 64, ncclUint8,
           1 - rank, communicator, stream);
  ncclRecv(static_cast<char*>(memory) + 64, 64, ncclUint8, 1 - rank, communicator, stream);
  ncclGroupEnd();
  return MPI_Finalize();
}
