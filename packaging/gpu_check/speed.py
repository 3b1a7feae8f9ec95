"""The stages that time Lockstep: three models beside PyTorch, and the codecs."""

import array
import json
import os
import random
import re
import shutil
import statistics
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from correctness import SMALL_GPT
from node import BUNDLE, PROGRAM, Stage, StageFailed, StageSkipped, first_gpu, read_metrics

WARM_UP_STEPS = 5
LONGEST_TIMING_MS = 15_000  # Steps on the fallback path may be too slow to wait for them all.
NEVER = 10**6  # As a number of steps.
# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first that is in a GPU's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@dataclass
class Workload:
    name: str  # Of the example, and of the model in peer.py.
    flags: list[object]
    batch: int
    length: int  # The context, or the side of an image.
    unit: str
    units_in_sample: int
    passes: int = 1  # The micro-batches in a step.


@dataclass
class Timing:
    """Lockstep's, which PyTorch's is then set beside."""

    workload: Workload
    step_ms: float
    flops: float
    peak_tflops: float | None

    def row(self, name: str, step_ms: float, memory: str) -> str:
        tflops = self.flops / step_ms / 1e9
        peak = self.peak_tflops
        share = f"{tflops / peak:.1%} of the peak" if peak else "give --peak-tflops for a share"
        rate = 1000 * self.workload.batch * self.workload.units_in_sample / step_ms
        return (
            f"{name:26} {step_ms:8.2f} ms a step, {rate:,.0f} {self.workload.unit}/s, "
            f"{tflops:.1f} TFLOP/s ({share}), {memory}"
        )


def slowest_ops(trace: Path) -> list[str]:
    """From the start of the last step but one to that of the last, which the save follows."""
    spans = [span for span in json.loads(trace.read_text())["traceEvents"] if span["ph"] == "X"]
    start, end = sorted(span["ts"] for span in spans if span["name"] == "step")[-2:]
    microseconds: Counter[str] = Counter()
    calls: Counter[str] = Counter()
    for span in spans:
        if start <= span["ts"] < end and span["name"].startswith("op: "):
            microseconds[span["name"]] += span["dur"]
            calls[span["name"]] += 1
    return [
        f"{total / 1000:9.3f} ms {calls[name]:4} x {name.removeprefix('op: ')}"
        for name, total in microseconds.most_common(10)
    ]


def flags_of(workload: Workload) -> list[object]:
    return [
        *["--config", BUNDLE / f"examples/{workload.name}.ini", *workload.flags],
        *["--batch", workload.batch, "--micro-batch", workload.batch // workload.passes],
        *["--valid-every", NEVER, "--checkpoint-every", NEVER],
    ]


def dry_run(stage: Stage, workload: Workload) -> Any:
    """Notes may come before and after the JSON."""
    printed = "\n" + stage.run(*stage.train_command(*flags_of(workload), "--dry-run", "--json"))
    return json.JSONDecoder().raw_decode(printed, printed.index("\n{") + 1)[0]


def memory_in_use() -> list[str]:
    """By the driver's count, which includes what the libraries take for themselves."""
    if not shutil.which("nvidia-smi"):
        return []
    query = ["--id", first_gpu(), "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    mib = subprocess.run(["nvidia-smi", *query], capture_output=True, check=False).stdout.strip()
    return [f"{int(mib) / 1024:.1f} GiB in use on the GPU"] if mib.isdigit() else []


def time_lockstep(stage: Stage, workload: Workload) -> Timing:
    """Kills the run once it has enough steps, since a large model would take longer to save."""
    steps = WARM_UP_STEPS + (1 if stage.small else 15)
    measured: list[str] = []

    def has_enough_steps(out: Path) -> bool:
        times = [line["step_ms"] for line in read_metrics(out)]
        if len(times) < steps and sum(times[1:]) < LONGEST_TIMING_MS:
            return False
        measured.extend(memory_in_use() if stage.device == "cuda" else [])
        return True

    plan = dry_run(stage, workload)
    if plan["recomputed_blocks"] > 0:
        stage.findings.append(f"Lockstep recomputes {plan['recomputed_blocks']} blocks to fit")
    run = stage.train(*flags_of(workload), until=has_enough_steps)
    if stage.device == "cuda" and "fallback path" not in run.log:
        stage.findings.append("no op took the fallback path")
    warm = run.metrics[min(WARM_UP_STEPS, len(run.metrics) // 2) :]
    step_ms = statistics.median(line["step_ms"] for line in warm)
    peak = stage.peak_tflops or next((PEAKS[name] for name in PEAKS if name in run.log), None)
    timing = Timing(workload, step_ms, plan["flops_per_step"], peak)
    planned = f"{plan['memory']['device']['total'] / 2**30:.1f} GiB planned"
    memory = ", ".join([planned, *measured])
    stage.findings.append(timing.row(f"{workload.name}, Lockstep", step_ms, memory))
    return timing


def time_pytorch(ours: Timing, mode: str, stage: Stage) -> None:
    workload = ours.workload
    name = f"{workload.name}, PyTorch {mode}"
    peer = [sys.executable, "-B", Path(__file__).with_name("peer.py"), workload.name, mode]
    sizes = [workload.batch, workload.passes, workload.length, int(stage.small)]
    try:
        printed = stage.run(*peer, stage.device, *sizes, environment=dict(os.environ))
    except StageFailed as failure:  # It may need more memory, or a C compiler that the node lacks.
        stage.findings.append(f"{name} gave no result: {failure}")
        return
    result = json.loads(re.findall(r"^\{.*", printed, re.MULTILINE)[-1])
    stage.findings += [
        ours.row(name, result["step_ms"], f"{result['bytes'] / 2**30:.1f} GiB at most"),
        f"{'':26} Lockstep is {result['step_ms'] / ours.step_ms:.2f} times as fast",
    ]


def compare(stage: Stage, workload: Workload) -> None:
    ours = time_lockstep(stage, workload)
    if find_spec("torch") is None:
        stage.findings.append(f"{sys.executable} has no PyTorch to compare with")
        return
    time_pytorch(ours, "eager", stage)
    stage.postponed.append(partial(time_pytorch, ours, "compiled"))


def profile(stage: Stage, workload: Workload, scope: str = "in one step") -> None:
    trace = stage.scratch / "trace.json"
    stage.train(*flags_of(workload), "--stop-after", 4, "--trace", trace, "--trace-ops")
    stage.findings += [f"Lockstep's slowest kernels, {scope}:", *slowest_ops(trace)]


def compiled(stage: Stage) -> None:
    """torch.compile takes minutes and finds no fault in Lockstep, so it gets the time left over."""
    if not stage.postponed:
        raise StageSkipped("it needs PyTorch, and a timing of Lockstep to compare with")
    for work in stage.postponed:
        work(stage)


def random_text(stage: Stage, tokens: int, context: int) -> list[object]:
    """Long enough that the examples, which hold out a thousandth, have a sample to validate on."""
    ids = array.array("I", random.Random(1).choices(range(tokens), k=100 * context)) * 20
    text = stage.save_array("ids", "<u4", (len(ids),), ids.tobytes())
    return ["--train", text, "--context", context, "--vocab-size", tokens]


def llama_model(blocks: int, small: bool) -> str:
    width, heads, kv_heads, hidden = (32, 2, 1, 64) if small else (2048, 32, 8, 8192)
    attention = f"attention({heads}, kv_heads={kv_heads}, bias=false, rope=500000)"
    block = f"residual{{rmsnorm {attention}}} residual{{rmsnorm swiglu({hidden})}}"
    head = "rmsnorm dense(outputs, bias=false, tied=true)"
    return f"embedding({width}) repeat({blocks}){{{block}}} {head}"


def llama(stage: Stage) -> None:
    """Llama 3.2 1B's shape. PyTorch would hardly fit both samples into 80 GB at once."""
    blocks, context, tokens = (2, 16, 131) if stage.small else (16, 8192, 128256)
    text = random_text(stage, tokens, context)

    def workload(depth: int) -> Workload:
        flags = [*text, "--model", llama_model(depth, stage.small)]
        return Workload("llama", flags, 2, context, "tokens", context, passes=2)

    compare(stage, workload(blocks))
    # A trace is written only after the save, which would be 15 GB for the whole model.
    profile(stage, workload(2), "in one step with 2 blocks")


def gpt2(stage: Stage) -> None:
    batch, context, tokens = (2, 16, 131) if stage.small else (16, 1024, 50257)
    flags = random_text(stage, tokens, context)
    if stage.small:
        flags += ["--model", SMALL_GPT]
    workload = Workload("gpt2", flags, batch, context, "tokens", context)
    compare(stage, workload)
    profile(stage, workload)


def resnet50(stage: Stage) -> None:
    batch, side, crop, classes = (2, 10, 8, 8) if stage.small else (128, 256, 224, 1000)
    flags: list[object] = ["--crop", crop]
    for part, count in (("train", 4 * batch), ("valid", batch)):
        shape = (count, side, side, 3)
        pixels = random.Random(1).randbytes(count * side * side * 3)
        labels = array.array("H", ((-1 - i) % classes for i in range(count)))
        flags += [f"--{part}", stage.save_array(part, "|u1", shape, pixels)]
        flags += [
            f"--{part}-labels",
            stage.save_array(f"{part}-labels", "<u2", (count,), labels.tobytes()),
        ]
    if stage.small:
        flags += ["--model", "conv(8,3,bias=false) batchnorm relu globalpool dense(outputs)"]
    workload = Workload("resnet50", flags, batch, crop, "images", 1)
    compare(stage, workload)
    profile(stage, workload)


def codecs(stage: Stage) -> None:
    checks = "copy,encode fp16" if stage.small else "copy,encode,add two"
    size = ["--timed-mib", 1] if stage.small else []
    table = stage.run(PROGRAM, "selftest", "--device", stage.device, "--only", checks, *size)
    stage.findings += [line for line in table.splitlines() if "GB/s" in line or "%" in line]
