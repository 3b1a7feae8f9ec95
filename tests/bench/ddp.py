"""The mlp workload in PyTorch's DistributedDataParallel, for mpirun. Prints one line of JSON."""

import argparse
import gzip
import json
import os
import statistics
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

DATA = Path("/usr/share/datasets/fashion-mnist")
BATCH = 256
WARM_UP_STEPS = 15


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def values(kind: str, header: int) -> torch.Tensor:
        contents = bytearray(gzip.decompress((DATA / f"{part}-{kind}-ubyte.gz").read_bytes()))
        return torch.frombuffer(contents, dtype=torch.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, 784), values("labels-idx1", 8).long()


def distributed_model(hook: str) -> nn.Module:
    layers = nn.Sequential(
        nn.Linear(784, 1024),
        nn.ReLU(inplace=True),
        nn.Linear(1024, 1024),
        nn.ReLU(inplace=True),
        nn.Linear(1024, 10),
    )
    # Small buckets let the exchange overlap the backward pass. PowerSGD over Gloo needs just one.
    buckets = 1000 if hook == "powersgd" else 1
    model = nn.parallel.DistributedDataParallel(
        layers, gradient_as_bucket_view=True, bucket_cap_mb=buckets
    )
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(
            None, matrix_approximation_rank=4, start_powerSGD_iter=2
        )
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    return model


@torch.no_grad()
def accuracy(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> float:
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    right = (model(images[mine] / 255).argmax(dim=1) == labels[mine]).sum()
    dist.all_reduce(right)
    return float(right) / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--hook", choices=["default", "fp16", "powersgd"], required=True)
    parser.add_argument(
        "--steps", type=int, help="stop here; else at --accuracy, or after 8 epochs"
    )
    parser.add_argument("--accuracy", type=float, default=1)
    parser.add_argument("--address", required=True)
    flags = parser.parse_args()

    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(1)
    dist.init_process_group("gloo", flags.address, rank=rank, world_size=ranks)
    (images, labels), test = load("train"), load("t10k")
    model = distributed_model(flags.hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, fused=True)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8 * -(-len(labels) // BATCH))

    times: list[float] = []
    reached = 0.0
    for _ in range(8):
        for batch in torch.randperm(len(labels)).split(BATCH)[: flags.steps]:
            start = time.perf_counter()
            mine = batch[rank::ranks]
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images[mine] / 255), labels[mine]).backward()
            optimizer.step()
            schedule.step()
            times.append(time.perf_counter() - start)
        if flags.steps or (reached := accuracy(model, *test)) >= flags.accuracy:
            break
    if rank == 0:
        step_ms = 1000 * statistics.median(times[WARM_UP_STEPS:])
        print(
            json.dumps(
                {
                    "step_ms": step_ms,
                    "steps": len(times),
                    "accuracy": reached,
                    "version": torch.__version__,
                }
            )
        )
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
