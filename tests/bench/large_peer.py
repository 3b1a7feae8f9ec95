"""A workload of large.py in PyTorch, on two cores, for mpirun. Prints its median step in ms."""

import json
import os
import statistics
import sys
import time

import torch
import torch.distributed as dist
from large import TIMED_STEPS, WARM_UP_STEPS, Workload
from peer_models import Gpt, normalised_conv
from torch import nn
from torch._inductor.cpu_vec_isa import valid_vec_isa_list


class ResidualBlock(nn.Module):
    def __init__(self, inputs: int, channels: int, stride: int) -> None:
        super().__init__()
        self.branch = nn.Sequential(
            normalised_conv(inputs, channels, 3, stride),
            nn.ReLU(inplace=True),
            normalised_conv(channels, channels, 3),
        )
        self.shortcut = (
            normalised_conv(inputs, channels, 1, stride) if stride > 1 else nn.Identity()
        )

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.branch(x).add_(self.shortcut(x)).relu_()


class ResNet(nn.Module):
    def __init__(self, workload: Workload) -> None:
        super().__init__()
        width = workload.width
        self.body = nn.Sequential(normalised_conv(3, width, 3), nn.ReLU(inplace=True))
        for channels, stride in workload.blocks():
            self.body.append(ResidualBlock(width, channels, stride))
            width = channels
        self.head = nn.Linear(width, workload.outputs)
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        features = self.body(images.permute(0, 3, 1, 2) / 255).mean((2, 3))
        return nn.functional.cross_entropy(self.head(features), labels)


class Lstm(nn.Module):
    """Time goes first, which spares oneDNN's kernel a copy."""

    def __init__(self, workload: Workload) -> None:
        super().__init__()
        self.embedding = nn.Embedding(workload.outputs, workload.width)
        self.lstm = nn.LSTM(workload.width, workload.width, workload.depth)
        self.head = nn.Linear(workload.width, workload.outputs)

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        logits = self.head(self.lstm(self.embedding(ids.T))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.T.flatten())


def model_and_batch(workload: Workload, size: int) -> tuple[nn.Module, list[torch.Tensor]]:
    length, outputs, width = workload.length, workload.outputs, workload.width
    if workload.family == "resnet":
        images = torch.randint(256, (size, length, length, 3), dtype=torch.uint8)
        return ResNet(workload), [images, torch.randint(outputs, (size,))]
    batch = [torch.randint(outputs, (size, length)) for _ in range(2)]
    if workload.family == "lstm":
        return Lstm(workload), batch
    return Gpt(width, workload.depth, width // 64, length, outputs), batch


def main() -> None:
    described, precision, mode = sys.argv[1:]
    workload = Workload(**json.loads(described))
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    torch.set_num_threads(2 // ranks)
    torch.set_flush_denormal(True)
    model, batch = model_and_batch(workload, workload.batch // ranks)
    weights = list(model.parameters())
    is_text = workload.family != "resnet"
    optimizer = (
        torch.optim.AdamW(weights, fused=True)
        if is_text
        else torch.optim.SGD(weights, lr=0.01, momentum=0.9, fused=True)
    )
    if ranks > 1:
        dist.init_process_group("gloo", "tcp://127.0.0.1:29517", rank=rank, world_size=ranks)
        model = nn.parallel.DistributedDataParallel(
            model, gradient_as_bucket_view=True, broadcast_buffers=False
        )
    if mode == "compiled" and not valid_vec_isa_list():
        sys.exit("this build of PyTorch would compile without vectors. Take its own wheel.")
    loss_of = torch.compile(model) if mode == "compiled" else model

    times = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = loss_of(*batch)
        loss.backward()
        if is_text:
            nn.utils.clip_grad_norm_(weights, 1, foreach=True)
        optimizer.step()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(1000 * statistics.median(times[WARM_UP_STEPS:]))
    if ranks > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
