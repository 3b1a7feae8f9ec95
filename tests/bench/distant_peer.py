"""examples/gpt.ini in PyTorch, for mpirun: in DDP with a hook, or as DiLoCo.

It prints the seconds and the validation loss after every 100 steps.
"""

import copy
import json
import math
import os
import sys
import time

import torch
import torch.distributed as dist
from ddp import CONTEXT, TEXT, distributed
from distance import HAS_BF16, SCORED_TOKENS
from peer_models import Gpt
from torch import nn
from torch.nn.utils import parameters_to_vector
from torch.optim import _muon

STEPS = 1500
WARMUP = 400
BATCH = 16


class DiLoCo:
    """With Lockstep's outer settings, and its average in fp16 behind the next steps."""

    EVERY = 20
    DELAY = 5

    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.shared = copy.deepcopy(model)
        self.outer = torch.optim.SGD(self.shared.parameters(), 1, 0.5, nesterov=True, fused=True)
        self.under_way: dist.Work | None = None

    @torch.no_grad()
    def after_step(self, step: int) -> None:
        if step % self.EVERY == 0:
            self.sent = [own.clone() for own in self.model.parameters()]
            moved = parameters_to_vector(self.shared.parameters()) - parameters_to_vector(self.sent)
            self.sum = moved.half()
            self.under_way = dist.all_reduce(self.sum, async_op=True)
        elif step % self.EVERY == self.DELAY and step > self.EVERY:
            self.settle()
            for own, shared, sent in zip(
                self.model.parameters(), self.shared.parameters(), self.sent, strict=True
            ):
                own += shared - sent

    def settle(self) -> nn.Module:
        if self.under_way is not None:
            self.under_way.wait()
            self.under_way = None
            parts = (self.sum.float() / dist.get_world_size()).split(
                [own.numel() for own in self.sent]
            )
            for shared, part in zip(self.shared.parameters(), parts, strict=True):
                shared.grad = part.view_as(shared)
            self.outer.step()
        return self.shared


def orthogonalize_in_fp32(
    matrix: torch.Tensor, coefficients: tuple[float, float, float], steps: int, epsilon: float
) -> torch.Tensor:
    """PyTorch's Muon insists on bf16, which is slow on a CPU that lacks it."""
    first, second, third = coefficients
    is_tall = len(matrix) > len(matrix.T)
    x = (matrix.T if is_tall else matrix) / matrix.norm().clamp(min=epsilon)
    for _ in range(steps):
        gram = x @ x.T
        x = x.addmm(gram.addmm(gram, gram, beta=second, alpha=third), x, beta=first)
    return x.T if is_tall else x


def optimizers_for(
    model: Gpt, name: str, rate: float, momentum: float
) -> list[torch.optim.Optimizer]:
    hidden = [own for own in model.body.parameters() if own.ndim == 2]
    groups = [
        {"params": [model.table, model.positions, *(hidden if name == "adamw" else [])]},
        {"params": [own for own in model.parameters() if own.ndim == 1], "weight_decay": 0},
    ]
    adamw = torch.optim.AdamW(groups, rate, (0.8, 0.99), weight_decay=0.1, fused=True)
    if name == "adamw":
        return [adamw]
    return [adamw, torch.optim.Muon(hidden, rate, 0.1, momentum, adjust_lr_fn="match_rms_adamw")]


def windows(text: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(b"\n" + text), dtype=torch.uint8).unfold(
        0, CONTEXT + 1, CONTEXT
    )


def loss_of(model: nn.Module, samples: torch.Tensor) -> torch.Tensor:
    with torch.autocast("cpu", torch.bfloat16, HAS_BF16):
        return model(samples[:, :-1], samples[:, 1:])


def share_of_rate(step: int) -> float:
    if step < WARMUP:
        return (step + 1) / WARMUP
    return (1 + math.cos(math.pi * (step - WARMUP) / (STEPS - WARMUP))) / 2


def main(address: str, exchange: str, optimizer_name: str, rate: str, steps: str) -> None:
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    torch.manual_seed(1)
    if not HAS_BF16:
        _muon._zeropower_via_newtonschulz = orthogonalize_in_fp32
    dist.init_process_group("gloo", address, rank=rank, world_size=ranks)
    train = windows(TEXT.read_bytes())
    valid = windows(TEXT.with_name("valid.txt").read_bytes()[:SCORED_TOKENS])[rank::ranks]
    layers = Gpt()
    local = DiLoCo(layers) if exchange == "diloco" else None
    model = layers if local else distributed(layers, exchange)
    optimizers = optimizers_for(layers, optimizer_name, float(rate), 0.9 if local else 0.95)
    schedules = [torch.optim.lr_scheduler.LambdaLR(own, share_of_rate) for own in optimizers]
    times, losses = [], []
    dist.barrier()
    start = time.perf_counter()
    for step, batch in enumerate(torch.randperm(len(train)).split(BATCH)[: int(steps)], 1):
        loss_of(model, train[batch[rank::ranks]]).backward()
        nn.utils.clip_grad_norm_(layers.parameters(), 1, foreach=True)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        if local:
            local.after_step(step)
        if step % 100 == 0 or step == int(steps):
            with torch.no_grad():
                scored = local.settle() if local else layers
                losses.append(
                    sum(loss_of(scored, part) * len(part) for part in valid.split(BATCH))
                    / len(valid)
                )
            times.append(time.perf_counter() - start)
    means = torch.tensor(losses) / ranks
    dist.all_reduce(means)
    if rank == 0:
        print(json.dumps(list(zip(times, means.tolist(), strict=True))))
    dist.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
