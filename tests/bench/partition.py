"""--partition on CPU ranks of one machine, beside FSDP2 and ZeroRedundancyOptimizer."""

import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from llama import CONFIG, layers_of
from measure import PROGRAM, output_of

LARGE = CONFIG | {"hidden_size": 768, "intermediate_size": 2304, "max_position_embeddings": 128}
LARGE |= {"num_attention_heads": 12}
FOR_MUON = CONFIG | {"num_hidden_layers": 4, "vocab_size": 8000, "max_position_embeddings": 128}
STEPS = 8


def lockstep(
    config: dict[str, int], ranks: int, steps: int, *flags: str
) -> tuple[float, float, float]:
    """The median step and the mean update in ms, and the largest peak of a rank in MiB."""
    context, vocabulary = config["max_position_embeddings"], config["vocab_size"]
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        np.save(
            scratch / "ids.npy", np.random.default_rng(1).integers(0, vocabulary, 100 * context)
        )
        output_of(
            *["mpirun", "--oversubscribe", "--bind-to", "none", "-np", str(ranks)],
            *["/usr/bin/time", "-f", "%M", "-a", "-o", f"{scratch}/peaks"],
            *[PROGRAM, "train", "--model", layers_of(config), "--train", f"{scratch}/ids.npy"],
            *["--context", str(context), "--vocab-size", str(vocabulary), "--batch", str(ranks)],
            *["--steps", str(steps), "--device", "cpu", "--threads", "1", "--precision", "fp32"],
            *["--codec", "fp32", "--out", f"{scratch}/run", *flags],
        )
        times = [json.loads(line)["step_ms"] for line in (scratch / "run/metrics.jsonl").open()]
        (start,) = json.loads((scratch / "run/starts.json").read_text())
        update = 1000 * max(start["seconds"]["update"]) / steps
        peak = max(map(int, (scratch / "peaks").read_text().split())) / 1024
        return statistics.median(times[2:]), update, peak


def peer(kind: str, ranks: int, goal: str, steps: int) -> list[float]:
    """Its step is fastest with a malloc that keeps freed memory, and its peak lowest without."""
    malloc = (
        ["MALLOC_MMAP_MAX_=0", "MALLOC_TRIM_THRESHOLD_=100000000000"] if goal == "speed" else []
    )
    printed = output_of(
        *["env", *malloc, "GLOO_SOCKET_IFNAME=lo", sys.executable, "-m", "torch.distributed.run"],
        *["--nproc-per-node", str(ranks), str(Path(__file__).with_name("partition_peer.py"))],
        *[kind, json.dumps(LARGE), goal, str(steps)],
    )
    return list(json.loads(printed.splitlines()[-1]))


def rows() -> Iterator[list[str]]:
    for choice in ("none", "node"):
        flag = ["--partition", choice]
        yield [
            f"Lockstep, `--partition {choice}`",
            f"{lockstep(LARGE, 2, STEPS, *flag)[0]:,.0f}",
            f"{lockstep(LARGE, 4, 3, *flag)[2]:,.0f}",
            f"{lockstep(FOR_MUON, 2, STEPS, *flag, '--optimizer', 'muon')[1]:,.0f}",
        ]
    alone = lockstep(FOR_MUON, 1, STEPS, "--optimizer", "muon")[1]
    yield ["Lockstep on one rank", "", "", f"{alone:,.0f}"]
    for kind, name in (("fsdp2", "FSDP2"), ("zero", "DDP with `ZeroRedundancyOptimizer`")):
        step, peak = peer(kind, 2, "speed", STEPS)[0], peer(kind, 4, "memory", 3)[1]
        yield [name, f"{step:,.0f}", f"{peak:,.0f}", ""]
