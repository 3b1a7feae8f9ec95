"""A Llama of 54 million parameters at a long context, with and without recomputation."""

import json
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from large import PRECISIONS, peak_gflops
from measure import PROGRAM, output_of
from pretrained import peer, timed

CONFIG: dict[str, int] = {
    "vocab_size": 32000,
    "hidden_size": 512,
    "intermediate_size": 1536,
    "num_hidden_layers": 12,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "max_position_embeddings": 2048,
    "tie_word_embeddings": True,
}
LAYERS = (
    "embedding({hidden_size}) repeat({num_hidden_layers}){{residual{{rmsnorm attention("
    "{num_attention_heads}, kv_heads={num_key_value_heads}, bias=false, rope=10000)}} "
    "residual{{rmsnorm swiglu({intermediate_size})}}}} rmsnorm dense(outputs, bias=false, tied=true)"
)
STEPS = 3
ROUNDS = 3


def layers_of(config: dict[str, int]) -> str:
    return LAYERS.format(**config)


def train_words(scratch: Path, recompute: str, steps: int) -> list[str]:
    context, vocabulary = CONFIG["max_position_embeddings"], CONFIG["vocab_size"]
    np.save(scratch / "ids.npy", np.random.default_rng(1).integers(0, vocabulary, 100 * context))
    shutil.rmtree(scratch / "run", ignore_errors=True)
    return [
        *[
            PROGRAM,
            "train",
            "--model",
            layers_of(CONFIG),
            "--train",
            f"{scratch}/ids.npy",
            "--batch",
            "1",
        ],
        *["--context", str(context), "--vocab-size", str(vocabulary), "--optimizer", "adamw"],
        *["--steps", str(steps), "--recompute", recompute, "--device", "cpu"],
        *["--out", f"{scratch}/run"],
    ]


def lockstep_step(scratch: Path, recompute: str) -> tuple[float, float]:
    """The median step in ms, and the peak memory in MiB with the save at the end."""
    mib = timed(*train_words(scratch, recompute, STEPS))[2]
    times = [json.loads(line)["step_ms"] for line in (scratch / "run/metrics.jsonl").open()]
    return statistics.median(times[1:]), mib


def mib_before_a_save(scratch: Path, recompute: str, step_ms: float) -> float:
    with subprocess.Popen(train_words(scratch, recompute, 99), stderr=subprocess.DEVNULL) as run:
        time.sleep(5 + 3 * step_ms / 1000)
        status = Path(f"/proc/{run.pid}/status").read_text()
        run.kill()
    return int(re.findall(r"VmHWM:\s*(\d+)", status)[0]) / 1024


def rows() -> Iterator[list[str]]:
    """transformers takes its faster precision, and Lockstep its default."""
    config, peak = json.dumps(CONFIG), peak_gflops()
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        for recompute in ("none", "all"):
            words = ["llama", config, PRECISIONS[-1], recompute, str(STEPS)]
            turns = [(peer(*words)[0], *lockstep_step(scratch, recompute)) for _ in range(ROUNDS)]
            theirs, ours, with_save = np.median(turns, axis=0)
            their_mib = peer(*words, keeps_memory=False)[1]
            our_mib = mib_before_a_save(scratch, recompute, ours)
            told = json.loads(output_of(*train_words(scratch, recompute, 1), "--dry-run", "--json"))
            yield [
                f"`{recompute}`",
                *(f"{ms:,.0f}" for ms in (theirs, ours)),
                f"**{theirs / ours:.2f}x**",
                f"{told['flops_per_step'] / ours / 1e6 / peak:.0%}",
                *(f"{mib:,.0f}" for mib in (their_mib, our_mib, with_save)),
                f"{told['memory']['device']['total'] / 2**20:,.0f}",
            ]
