"""The example models in PyTorch's DistributedDataParallel, for mpirun. Prints one line of JSON."""

import argparse
import gzip
import json
import os
import statistics
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist
from peer_models import Gpt
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

DATA = Path("/usr/share/datasets/fashion-mnist")
TEXT = Path(__file__).resolve().parents[2] / "data/kjv/train.txt"
CONTEXT = 128
WARM_UP_STEPS = 15


def load(part: str) -> tuple[torch.Tensor, torch.Tensor]:
    def values(kind: str, header: int) -> torch.Tensor:
        contents = bytearray(gzip.decompress((DATA / f"{part}-{kind}-ubyte.gz").read_bytes()))
        return torch.frombuffer(contents, dtype=torch.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, 784), values("labels-idx1", 8).long()


def load_text() -> tuple[torch.Tensor, torch.Tensor, int]:
    words = TEXT.read_text().replace("\n", " </s> ").split()
    counts = Counter(words)
    known = Counter(word if counts[word] > 1 else "<unk>" for word in words).most_common()
    ids = {word: number for number, (word, _) in enumerate(known)}
    windows = torch.tensor([ids.get(word, ids["<unk>"]) for word in words]).unfold(0, 6, 1)
    return windows[:, :5], windows[:, 5], len(ids)


class Perceptron(nn.Sequential):
    def __init__(self) -> None:
        relu = nn.ReLU(inplace=True)
        super().__init__(
            nn.Linear(784, 1024), relu, nn.Linear(1024, 1024), relu, nn.Linear(1024, 10)
        )

    def forward(self, images: torch.Tensor, labels: torch.Tensor | None = None) -> torch.Tensor:
        logits = super().forward(images / 255)
        return logits if labels is None else nn.functional.cross_entropy(logits, labels)


class Convolutional(nn.Sequential):
    """Channels-last, and pooling before relu, are the fastest ways to write it."""

    def __init__(self) -> None:
        relu, pool = nn.ReLU(inplace=True), nn.MaxPool2d(2)
        first, second = nn.Conv2d(1, 32, 3, padding=1), nn.Conv2d(32, 64, 3, padding=1)
        super().__init__(
            first,
            pool,
            relu,
            second,
            pool,
            relu,
            nn.Flatten(),
            nn.Linear(3136, 256),
            relu,
            nn.Linear(256, 10),
        )
        self.to(memory_format=torch.channels_last)

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        normal = ((images - 73.0) / 90).reshape(-1, 28, 28, 1).permute(0, 3, 1, 2)
        return nn.functional.cross_entropy(super().forward(normal), labels, label_smoothing=0.1)


class Ngram(nn.Module):
    """PyTorch has no softmax tree. Its adaptive softmax is the nearest thing."""

    def __init__(self, words: int) -> None:
        super().__init__()
        self.body = nn.Sequential(
            nn.Embedding(words, 100, sparse=True),
            nn.Flatten(),
            nn.Linear(500, 200),
            nn.Tanh(),
            nn.Linear(200, 100),
            nn.Tanh(),
        )
        self.head = nn.AdaptiveLogSoftmaxWithLoss(100, words, cutoffs=[200, 1500], div_value=2)

    def forward(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return self.head(self.body(ids), labels).loss


def distributed(layers: nn.Module, hook: str) -> nn.Module:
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
    right = (model(images[mine]).argmax(dim=1) == labels[mine]).sum()
    dist.all_reduce(right)
    return float(right) / len(labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "cnn", "nnlm", "gpt"], default="mlp")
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
    size = 16 if flags.model == "gpt" else 256
    if flags.model in ("mlp", "cnn"):
        (inputs, labels), test = load("train"), load("t10k")
        model = distributed(Perceptron() if flags.model == "mlp" else Convolutional(), flags.hook)
        rate = 0.1 if flags.model == "mlp" else 0.01  # This has no warm-up.
        optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=0.9, fused=True)
    elif flags.model == "gpt":
        text = torch.frombuffer(bytearray(TEXT.read_bytes()), dtype=torch.uint8)
        inputs, labels = (part.unfold(0, CONTEXT, CONTEXT) for part in (text[:-1], text[1:]))
        model = distributed(Gpt(), flags.hook)
        optimizer = torch.optim.AdamW(model.parameters(), lr=0.001, fused=True)
    else:
        inputs, labels, words = load_text()
        model = distributed(Ngram(words), flags.hook)
        optimizer = torch.optim.Adagrad(model.parameters(), lr=0.05)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 8 * -(-len(labels) // size))

    times: list[float] = []
    reached = 0.0
    for _ in range(8):
        for batch in torch.randperm(len(labels)).split(size)[: flags.steps]:
            start = time.perf_counter()
            mine = batch[rank::ranks]
            optimizer.zero_grad()
            model(inputs[mine], labels[mine]).backward()
            if flags.model == "gpt":
                nn.utils.clip_grad_norm_(model.parameters(), 1, foreach=True)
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
