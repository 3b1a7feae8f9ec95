"""The stages that time Lockstep: two models beside PyTorch, and the codecs."""

import array
import json
import os
import random
import re
import statistics
import sys
from collections import Counter
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from correctness import SMALL_GPT
from node import BUNDLE, PROGRAM, Stage, StageFailed

WARM_UP_STEPS = 5
# Dense bf16 TFLOP/s, from NVIDIA's data sheets. The first that is in a GPU's name counts.
PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "A100": 312}


@dataclass
class Workload:
    name: str  # Of the example, and of the model in peer.py.
    flags: list[object]
    batch: int
    length: int  # The context, or the side of an image.
    unit: str
    units_in_step: int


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


def compare(stage: Stage, workload: Workload) -> None:
    flags = ["--config", BUNDLE / f"examples/{workload.name}.ini", *workload.flags]
    flags += ["--batch", workload.batch, "--micro-batch", workload.batch]
    steps = WARM_UP_STEPS + (1 if stage.small else 15)
    ours = stage.train(*flags, "--stop-after", steps)
    peak = stage.peak_tflops or next((PEAKS[name] for name in PEAKS if name in ours.log), None)

    def report(name: str, step_ms: float, memory: str) -> None:
        tflops = ours.summary["flops_per_step"] / step_ms / 1e9
        share = f"{tflops / peak:.1%} of the peak" if peak else "give --peak-tflops for a share"
        rate = 1000 * workload.units_in_step / step_ms
        stage.findings.append(
            f"{name:17} {step_ms:8.2f} ms a step, {rate:,.0f} {workload.unit}/s, "
            f"{tflops:.1f} TFLOP/s ({share}), {memory}"
        )

    planned = re.findall(r"memory: (\S+ \S+) on each rank", ours.log)[0]
    step_ms = statistics.median(line["step_ms"] for line in ours.metrics[WARM_UP_STEPS:])
    report("Lockstep", step_ms, f"{planned} without the libraries' workspaces")
    trace = stage.scratch / "trace.json"
    stage.train(*flags, "--stop-after", 4, "--trace", trace, "--trace-ops")
    stage.findings += ["Lockstep's slowest kernels, in one step:", *slowest_ops(trace)]

    if find_spec("torch") is None:
        stage.findings.append(f"{sys.executable} has no PyTorch to compare with")
        return
    sizes = [workload.batch, workload.length, int(stage.small)]
    for mode in ("eager", "compiled"):
        peer = [sys.executable, "-B", Path(__file__).with_name("peer.py"), workload.name, mode]
        try:
            printed = stage.run(*peer, stage.device, *sizes, environment=dict(os.environ))
        except StageFailed as failure:  # Compiling needs a C compiler, which the node may lack.
            stage.findings.append(f"PyTorch {mode} gave no result: {failure}")
            continue
        result = json.loads(re.findall(r"^\{.*", printed, re.MULTILINE)[-1])
        report(f"PyTorch {mode}", result["step_ms"], f"{result['bytes'] / 2**30:.1f} GiB at most")
        stage.findings.append(
            f"{'':17} Lockstep is {result['step_ms'] / step_ms:.2f} times as fast"
        )


def gpt2(stage: Stage) -> None:
    batch, context, tokens = (2, 16, 131) if stage.small else (16, 1024, 50257)
    ids = array.array("H", random.Random(1).choices(range(tokens), k=2000 * context))
    flags: list[object] = ["--train", stage.save_array("ids", "<u2", (len(ids),), ids.tobytes())]
    if stage.small:
        flags += ["--model", SMALL_GPT, "--context", context, "--vocab-size", tokens]
    compare(stage, Workload("gpt2", flags, batch, context, "tokens", batch * context))


def resnet50(stage: Stage) -> None:
    batch, side, crop, classes = (2, 10, 8, 8) if stage.small else (128, 256, 224, 1000)
    flags: list[object] = ["--crop", crop, "--valid-every", 1000]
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
    compare(stage, Workload("resnet50", flags, batch, crop, "images", batch))


def codecs(stage: Stage) -> None:
    checks = "copy,encode fp16" if stage.small else "copy,encode,add two"
    size = ["--timed-mib", 1] if stage.small else []
    table = stage.run(PROGRAM, "selftest", "--device", stage.device, "--only", checks, *size)
    stage.findings += [line for line in table.splitlines() if "GB/s" in line or "%" in line]
