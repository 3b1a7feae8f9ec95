"""Two ranks of lockstep.torch on one device. Usage: two_ranks.py DEVICE BACKEND"""

import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

# isort: split
# The first to be imported chooses the libstdc++, and the bundle's may be too old for PyTorch.
import lockstep


def check(rank: int, device: str, backend: str) -> None:
    # NCCL would refuse two ranks on one GPU unless they pose as two hosts.
    os.environ |= {"NCCL_HOSTID": f"host{rank}", "GLOO_SOCKET_IFNAME": "lo"}
    dist.init_process_group(backend, f"file://{os.getcwd()}/{backend}", rank=rank, world_size=2)
    on_cpu = dist.new_group(backend="gloo")
    torch.manual_seed(rank)
    values = torch.randn(1_000_003)
    for codec in lockstep.CODECS:
        found = lockstep.torch.all_reduce(values.to(device, copy=True), codec, key=1)
        if not torch.equal(
            found.cpu(), lockstep.torch.all_reduce(values.clone(), codec, on_cpu, 1)
        ):
            sys.exit(f"error: under {codec}, {device} gives other bits than the CPU")

    layers = torch.nn.Sequential(*(torch.nn.Linear(256, 256) for _ in range(2))).to(device)
    model = DistributedDataParallel(layers, bucket_cap_mb=0.1)
    lockstep.torch.register(model)
    optimizer = torch.optim.SGD(model.parameters(), 10)
    for _ in range(60):
        inputs = torch.randn(64, 256, device=device)
        optimizer.zero_grad()
        loss = torch.nn.functional.mse_loss(model(inputs), inputs)
        loss.backward()
        optimizer.step()
    mine = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    first = mine.clone()
    dist.broadcast(first, 0, on_cpu)
    if not torch.equal(mine, first) or not loss.item() < 0.5:
        sys.exit(f"error: the replicas differ, or a loss of {loss.item()} shows no learning")
    dist.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.spawn(check, tuple(sys.argv[1:]), 2)
