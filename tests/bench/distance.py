"""Local steps in one job: the loss at equal tokens."""

import json
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import HAS_BF16, PROGRAM, ROOT, Hosts, Json, output_of

LOCAL = ["--optimizer", "muon", "--momentum", "0.9", "--codec", "2bit"]
METHODS = {
    "AdamW, every step, `fp32`": ["--codec", "fp32"],
    "Muon, every step, `fp32`": ["--optimizer", "muon", "--codec", "fp32"],
    "Muon, H = 20, `2bit`": [*LOCAL, "--sync-every", "20"],
    "Muon, H = 40, `2bit`": [*LOCAL, "--sync-every", "40", "--sync-delay", "20"],
    "Muon, H = 20, `sparse`": [*LOCAL, "--sync-every", "20", "--codec", "sparse"],
}
# The best of several rates on gpt.ini.
RATES = dict(zip(METHODS, [0.003, 0.006, 0.004, 0.004, 0.004], strict=True))


def flags_of(method: str) -> list[str]:
    return [
        *METHODS[method],
        "--lr",
        str(RATES[method]),
        "--precision",
        "bf16" if HAS_BF16 else "fp32",
    ]


def final_loss(method: str, seed: int) -> float:
    """One rank with four shards has the bits of four ranks. A sum in fp32 needs no shards."""
    shards = ["--shards", "4"] if "--sync-every" in METHODS[method] else []
    with tempfile.TemporaryDirectory() as out:
        output_of(
            *[PROGRAM, "train", "--config", str(ROOT / "examples/gpt.ini"), "--out", out],
            *[*flags_of(method), *shards, "--seed", str(seed), "--valid-every", "100000"],
            *["--device", "cpu", "--threads", "1"],
        )
        return json.loads(Path(out, "summary.json").read_text())["valid"]["loss"]


def brief(on: Hosts, flags: list[str], steps: int) -> Json:
    return on.train(*flags, "--stop-after", str(steps), "--valid-size", "256", example="gpt")


def quality_rows() -> Iterator[list[str]]:
    with ThreadPoolExecutor(2) as pool:
        losses = {m: [pool.submit(final_loss, m, seed) for seed in (1, 2, 3)] for m in METHODS}
    sent = {m: brief(Hosts(None, 4), flags_of(m), 1)["bytes_sent_per_step"] for m in METHODS}
    for method, each in losses.items():
        fewer = next(iter(sent.values())) / sent[method]
        yield [method, ", ".join(f"{loss.result():.3f}" for loss in each), f"{fewer:.0f}"]
