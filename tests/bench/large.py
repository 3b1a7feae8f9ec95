"""Models large enough for arithmetic to decide their time, in Lockstep and in PyTorch."""

import json
import statistics
import sys
import tempfile
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
from measure import HAS_BF16, PROGRAM, ROOT, Hosts, output_of

WARM_UP_STEPS = 2
TIMED_STEPS = 3


@dataclass(frozen=True)
class Workload:
    family: str
    width: int  # For a ResNet, the channels of its first stage.
    depth: int  # Layers. For a ResNet, the blocks in each of its three stages.
    length: int  # The context, or the side of an image.
    outputs: int
    batch: int  # Over all ranks.

    def layers(self) -> str:
        width = self.width
        if self.family == "lstm":
            return f"embedding({width}) repeat({self.depth}){{lstm({width})}} dense(outputs)"
        if self.family == "transformer":
            return (
                f"embedding({width}) positions repeat({self.depth}){{"
                f"residual{{layernorm attention({width // 64})}} "
                f"residual{{layernorm dense({4 * width}) gelu(approx=true) dense({width})}}}} "
                "layernorm dense(outputs, bias=false, tied=true)"
            )
        blocks = " ".join(
            f"residual{{conv({channels},3,stride={stride},pad=1,bias=false) batchnorm relu "
            f"conv({channels},3,bias=false) batchnorm}} relu"
            for channels, stride in self.blocks()
        )
        return f"conv({width},3,bias=false) batchnorm relu {blocks} globalpool dense(outputs)"

    def blocks(self) -> list[tuple[int, int]]:
        """The channels and the stride of each residual block."""
        return [
            (self.width << stage, 2 if stage > 0 and block == 0 else 1)
            for stage in range(3)
            for block in range(self.depth)
        ]

    def flags(self, folder: Path) -> list[str]:
        """Writes random data, which takes as long to train on as any other."""
        random = np.random.default_rng(1)
        samples = self.batch * (WARM_UP_STEPS + TIMED_STEPS)
        inputs, labels = folder / "inputs.npy", folder / "labels.npy"
        flags = ["--model", self.layers(), "--batch", str(self.batch), "--train", str(inputs)]
        if self.family == "resnet":
            np.save(inputs, random.integers(0, 256, (samples, self.length, self.length, 3), "u1"))
            np.save(labels, self.outputs - 1 - np.arange(samples) % self.outputs)
            return [*flags, "--train-labels", str(labels), "--momentum", "0.9"]
        np.save(inputs, random.integers(0, self.outputs, samples * self.length))
        text = ["--context", str(self.length), "--vocab-size", str(self.outputs)]
        return [*flags, *text, "--optimizer", "adamw", "--clip-norm", "1"]


WORKLOADS = {
    "Transformer": Workload("transformer", width=512, depth=4, length=512, outputs=10007, batch=4),
    "ResNet": Workload("resnet", width=64, depth=2, length=32, outputs=10, batch=32),
    "LSTM": Workload("lstm", width=512, depth=2, length=64, outputs=10007, batch=32),
    "Wide transformer": Workload("transformer", 768, depth=2, length=256, outputs=4001, batch=8),
    "Wide LSTM": Workload("lstm", width=896, depth=1, length=35, outputs=5003, batch=48),
}
# Where bf16 is emulated, it is slower than fp32 in both programs.
PRECISIONS = ["fp32", "bf16"] if HAS_BF16 else ["fp32"]


def peak_gflops() -> float:
    """Of two cores in fp32."""
    with tempfile.TemporaryDirectory() as scratch:
        source, program = str(ROOT / "tests/bench/peak.cpp"), f"{scratch}/peak"
        output_of("g++", "-O2", "-march=native", "-ffp-contract=fast", source, "-o", program)
        return 2 * float(output_of(program))


def lockstep_step(workload: Workload, ranks: int, precision: str) -> tuple[float, float]:
    """The median step in ms, and its operations."""
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "run")
        Hosts(None, ranks).run(
            *[PROGRAM, "train", *workload.flags(Path(scratch)), "--out", str(out), "--epochs", "1"],
            *["--precision", precision, "--codec", "fp32", "--device", "cpu"],
            *["--threads", str(2 // ranks)],
        )
        times = [json.loads(line)["step_ms"] for line in (out / "metrics.jsonl").open()]
        flops = json.loads((out / "summary.json").read_text())["flops_per_step"]
    return statistics.median(times[WARM_UP_STEPS:]), flops


def pytorch_step(workload: Workload, ranks: int, precision: str, mode: str) -> float:
    script = str(ROOT / "tests/bench/large_peer.py")
    # Told to keep what it frees, malloc spares PyTorch the page faults of each large tensor.
    settings = [
        f"OMP_NUM_THREADS={2 // ranks}",
        "MALLOC_MMAP_MAX_=0",
        f"MALLOC_TRIM_THRESHOLD_={2**33}",
    ]
    printed = Hosts(None, ranks).run(
        "env", *settings, sys.executable, script, json.dumps(asdict(workload)), precision, mode
    )
    return float(printed.split()[-1])


def step_times(workload: Workload, ranks: int, rounds: int = 3) -> tuple[dict[str, float], float]:
    """Each program's median step in ms on two cores, in its faster precision, and a step's FLOP."""
    times: dict[str, list[float]] = {"PyTorch": [], "Lockstep": []}
    for _ in range(rounds):
        times["PyTorch"].append(min(pytorch_step(workload, ranks, p, "eager") for p in PRECISIONS))
        ours, flops = min(lockstep_step(workload, ranks, p) for p in PRECISIONS)
        times["Lockstep"].append(ours)
    return {name: statistics.median(each) for name, each in times.items()}, flops


def compiled_times(workload: Workload) -> tuple[float, float]:
    """On one rank: the step of torch.compile, and Lockstep's right after it."""
    theirs = pytorch_step(workload, 1, PRECISIONS[-1], "compiled")
    return theirs, lockstep_step(workload, 1, PRECISIONS[-1])[0]
