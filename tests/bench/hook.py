"""lockstep.torch beside DDP's own hooks, for mpirun. Prints one line of JSON."""

import argparse
import json
import os
import statistics
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import ddp
import lockstep
import torch
import torch.distributed as dist
import torchvision
import transformers
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel

Batch = tuple[torch.Tensor, torch.Tensor]
images = cache(ddp.load)


@cache
def text(part: str) -> torch.Tensor:
    file = ddp.TEXT.with_name("train.txt" if part == "train" else "valid.txt")
    return torch.frombuffer(bytearray(file.read_bytes()), dtype=torch.uint8).unfold(0, 65, 64)


def draw(name: str, part: str, count: int, chance: torch.Generator) -> Batch:
    if name == "resnet":
        pixels, labels = images(part)
        rows = torch.randint(len(labels), (count,), generator=chance)
        return pixels[rows].view(-1, 1, 28, 28).expand(-1, 3, -1, -1) / 255, labels[rows]
    windows = text(part)[torch.randint(len(text(part)), (count,), generator=chance)].long()
    return windows[:, :-1], windows[:, 1:]


def loss_of(model: nn.Module, batch: Batch) -> torch.Tensor:
    output = model(batch[0])
    logits = getattr(output, "logits", output)
    return nn.functional.cross_entropy(logits.flatten(0, -2), batch[1].flatten())


def start(
    arguments: argparse.Namespace, hook: str, seed: int
) -> tuple[nn.Module, Callable[[], None]]:
    """Returns a new model, and a function that trains it for one step."""
    torch.manual_seed(seed)
    if arguments.model == "resnet":
        network = torchvision.models.resnet18(num_classes=10)
        optimizer = torch.optim.SGD(network.parameters(), 0.02, momentum=0.9, fused=True)
    else:
        sizes = {"n_positions": 64, "n_embd": arguments.width, "n_layer": 4, "n_head": 4}
        dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
        config = transformers.GPT2Config(
            vocab_size=256, bos_token_id=0, eos_token_id=0, **sizes, **dropouts
        )
        network = transformers.GPT2LMHeadModel(config)
        optimizer = torch.optim.AdamW(network.parameters(), 0.002, fused=True)
    # Over Gloo, PowerSGD's chained collectives can cross unless there is only one bucket.
    cap = 1000 if hook == "powersgd" else 5  # Of 1, 5 and 25, the fastest for the ResNet.
    model = DistributedDataParallel(network, bucket_cap_mb=cap, gradient_as_bucket_view=True)
    if hook == "fp16":
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    elif hook == "powersgd":
        state = powerSGD_hook.PowerSGDState(None, 4, start_powerSGD_iter=2)
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    elif hook == "none":
        model.require_backward_grad_sync = False
    elif hook != "default":
        lockstep.torch.register(model, hook, seed)
    steps = arguments.steps
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min(10 * (step + 1) / steps, 1 - step / steps)
    )
    chance = torch.Generator().manual_seed(100 * seed + dist.get_rank())

    def step() -> None:
        optimizer.zero_grad()
        loss_of(model, draw(arguments.model, "train", arguments.batch, chance)).backward()
        optimizer.step()
        schedule.step()

    return network, step


def bytes_on_link() -> int:
    lines = Path("/proc/net/dev").read_text().splitlines()
    name = os.environ["GLOO_SOCKET_IFNAME"] + ":"
    return next(int(line.split()[9]) for line in lines if line.split()[0] == name)


def speed(arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Each hook's median milliseconds and bytes a step. They take turns, step by step."""
    steps = {hook: start(arguments, hook, 1)[1] for hook in arguments.hooks}
    samples: dict[str, list[tuple[float, int]]] = {hook: [] for hook in steps}
    for _ in range(arguments.steps):
        for hook, step in steps.items():
            dist.barrier()
            began, sent = time.perf_counter(), bytes_on_link()
            step()
            dist.barrier()
            samples[hook].append((1000 * (time.perf_counter() - began), bytes_on_link() - sent))
    return {
        hook: [statistics.median(column) for column in zip(*rows[4:], strict=True)]
        for hook, rows in samples.items()
    }


def quality(arguments: argparse.Namespace) -> dict[str, list[float]]:
    """Each hook's held-out loss for three seeds."""

    def held_out_loss(hook: str, seed: int) -> float:
        network, step = start(arguments, hook, seed)
        for _ in range(arguments.steps):
            step()
        count = 2000 if arguments.model == "resnet" else 200
        batch = draw(arguments.model, "t10k", count, torch.Generator().manual_seed(0))
        with torch.no_grad():
            return loss_of(network.eval(), batch).item()

    return {hook: [held_out_loss(hook, seed) for seed in (1, 2, 3)] for hook in arguments.hooks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=["speed", "quality"])
    parser.add_argument("model", choices=["resnet", "gpt"])
    parser.add_argument("hooks", nargs="+")
    parser.add_argument("--address", required=True)
    for name in ("batch", "steps", "width"):
        parser.add_argument(f"--{name}", type=int)
    arguments = parser.parse_args()
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group("gloo", arguments.address, rank=rank, world_size=ranks)
    result = {"speed": speed, "quality": quality}[arguments.measure](arguments)
    if rank == 0:
        print(json.dumps(result))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
