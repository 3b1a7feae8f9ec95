"""LoRA on chats of mixed lengths, beside TRL and PEFT."""

import json
import random
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from huggingface_hub import snapshot_download
from measure import PROGRAM, output_of
from pretrained import timed

MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
SETTINGS = ["padded", "one at a time", "flattened", "recomputed", "recomputed, one at a time"]
LOCKSTEP = {
    "Lockstep": ["none"],
    "Lockstep, recomputed": ["all"],
    "Lockstep, recomputed, `--micro-batch 1`": ["all", "--micro-batch", "1"],
}
BATCH = 8
STEPS = 2  # They are one epoch.


def write_chats(path: Path) -> None:
    """Their lengths are log-normal, as those of real chats are."""
    chance = random.Random(1)
    words = ["the", "of", "water", "runs", "under", "an", "old", "bridge", "and", "then", "north"]

    def turn(role: str, median: int) -> dict[str, str]:
        count = 1 + int(median * chance.lognormvariate(0, 0.8))
        return {"role": role, "content": " ".join(chance.choices(words, k=count))}

    chats = [[turn("user", 15), turn("assistant", 35)] for _ in range(BATCH * STEPS)]
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))


def lockstep(scratch: str, recompute: str, *flags: str) -> tuple[float, float]:
    """The seconds of an epoch, and the peak in MiB."""
    out = Path(tempfile.mkdtemp(dir=scratch))
    mib = timed(
        *[
            "env",
            f"LOCKSTEP_PYTHON={sys.executable}",
            PROGRAM,
            "train",
            "--init",
            f"{scratch}/base.h5",
        ],
        *["--train", f"{scratch}/chats.jsonl", "--lora", "16", "--epochs", "1", "--device", "cpu"],
        *["--precision", "fp32", "--recompute", recompute, "--out", str(out), *flags],
    )[2]
    return sum(json.loads(line)["step_ms"] for line in (out / "metrics.jsonl").open()) / 1000, mib


def rows() -> Iterator[list[str]]:
    folder = snapshot_download(MODEL, allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        write_chats(Path(scratch, "chats.jsonl"))
        output_of(PROGRAM, "import", folder, "--out", f"{scratch}/base.h5")
        script = str(Path(__file__).with_name("chats_peer.py"))
        malloc = ["MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**34}"]
        for setting in SETTINGS:
            keeps = [] if setting.startswith("recomputed") else malloc
            printed, _, mib = timed("env", *keeps, sys.executable, script, folder, scratch, setting)
            seconds, counted = json.loads(printed.splitlines()[-1])
            yield [f"TRL, {setting}", f"{counted / seconds:.1f}", "" if keeps else f"{mib:,.0f}"]
        for name, flags in LOCKSTEP.items():
            seconds, mib = lockstep(scratch, *flags)
            yield [name, f"{counted / seconds:.1f}", f"{mib:,.0f}"]
