"""Local steps and Muon: the loss at equal tokens, and the time on a distant link."""

import functools
import itertools
import json
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from measure import HAS_BF16, PROGRAM, ROOT, Hosts, Json, hosts, output_of

WIDER = (
    "embedding(192) positions repeat(3){residual{layernorm attention(3)} residual{layernorm "
    "dense(896) gelu(approx=true) dense(192)}} layernorm dense(outputs, bias=false, tied=true)"
)
LOCAL = ["--optimizer", "muon", "--momentum", "0.9", "--codec", "2bit"]
METHODS = {
    "AdamW, every step, `fp32`": ["--codec", "fp32"],
    "Muon, every step, `fp32`": ["--optimizer", "muon", "--codec", "fp32"],
    "Muon, H = 20, `2bit`": [*LOCAL, "--sync-every", "20"],
    "Muon, H = 50, `2bit`": [*LOCAL, "--sync-every", "50"],
}
# The best of several rates on gpt.ini.
RATES = dict(zip(METHODS, [0.003, 0.006, 0.004, 0.004], strict=True))
ROUND_TRIP_MS = 80
SCORED_TOKENS = 16384

Curve = list[tuple[float, float]]  # Seconds, and the validation loss.


def flags_of(method: str, is_wide: bool = False) -> list[str]:
    model = ["--model", WIDER] if is_wide else []
    return [
        *METHODS[method],
        "--lr",
        str(RATES[method]),
        "--precision",
        "bf16" if HAS_BF16 else "fp32",
        *model,
    ]


@functools.cache
def final_loss(method: str, is_wide: bool, seed: int, steps: int = 1500) -> float:
    """One rank with four shards has the bits of four ranks. A sum in fp32 needs no shards."""
    shards = ["--shards", "4"] if "--sync-every" in METHODS[method] else []
    warmup = steps * 400 // 1500  # The same share of the run as in gpt.ini.
    with tempfile.TemporaryDirectory() as out:
        output_of(
            *[PROGRAM, "train", "--config", str(ROOT / "examples/gpt.ini"), "--out", out],
            *[*flags_of(method, is_wide), *shards, "--seed", str(seed), "--valid-every", "100000"],
            *["--device", "cpu", "--threads", "1"],
            *["--steps", str(steps), "--warmup", str(warmup)],
        )
        return json.loads(Path(out, "summary.json").read_text())["valid"]["loss"]


def brief(on: Hosts, flags: list[str], steps: int) -> Json:
    return on.train(*flags, "--stop-after", str(steps), "--valid-size", "256", example="gpt")


def quality_rows() -> Iterator[list[str]]:
    runs = [(False, 1), (False, 2), (False, 3), (True, 1)]
    with ThreadPoolExecutor(2) as pool:
        losses = {m: [pool.submit(final_loss, m, *run) for run in runs] for m in METHODS}
    sent = {
        method: [
            brief(Hosts(None, 4), flags_of(method, wide), 1)["bytes_sent_per_step"]
            for wide in (False, True)
        ]
        for method in METHODS
    }
    plain = next(iter(sent.values()))
    for method, each in losses.items():
        fewer = [f"{whole / own:.0f}" for whole, own in zip(plain, sent[method], strict=True)]
        cells = [f"{loss.result():.3f}" for loss in each]
        yield [method, *cells[:3], fewer[0], cells[3], fewer[1]]


def mean_step(run: Json) -> float:
    return statistics.mean(line["step_ms"] for line in run["metrics"][len(run["metrics"]) // 4 :])


def step_rows() -> Iterator[list[str]]:
    """The two take turns. Both have two ranks."""
    with hosts("100mbit", round_trip_ms=ROUND_TRIP_MS) as far:
        for method in list(METHODS)[1:]:
            steps = 200 if "--sync-every" in METHODS[method] else 20
            turns = [
                [mean_step(brief(on, flags_of(method), steps)) for on in (Hosts(None), far)]
                for _ in range(7)
            ]
            near_ms, far_ms = (statistics.median(each) for each in zip(*turns, strict=True))
            yield [method, f"{near_ms:.1f}", f"{far_ms:.1f}", f"{far_ms / near_ms - 1:+.0%}"]


def peer_curve(on: Hosts, exchange: str, optimizer: str, steps: int = 1500) -> Curve:
    rate = RATES[list(METHODS)[{"adamw": 0, "muon": 2 if exchange == "diloco" else 1}[optimizer]]]
    address = f"tcp://{'10.77.0.1' if on.rate else '127.0.0.1'}:29517"
    script = str(ROOT / "tests/bench/distant_peer.py")
    printed = on.run(sys.executable, script, address, exchange, optimizer, str(rate), str(steps))
    return json.loads(printed.splitlines()[-1])


def race() -> dict[str, Curve]:
    """DDP takes the hook with the fastest step on this link."""
    curves = {}
    with hosts("100mbit", round_trip_ms=ROUND_TRIP_MS) as far:
        scoring = ["--valid-size", str(SCORED_TOKENS), "--valid-every", "100"]
        ours = far.train(*flags_of(list(METHODS)[2]), *scoring, example="gpt")["metrics"]
        curves["Lockstep, Muon, H = 20"] = [
            (line["seconds"], line["valid"]["loss"]) for line in ours if "valid" in line
        ]
        curves["DiLoCo in PyTorch, Muon, H = 20"] = peer_curve(far, "diloco", "muon")
        hook = min(("fp16", "powersgd"), key=lambda own: peer_curve(far, own, "muon", 25)[-1][0])
        curves[f"DDP, {hook} hook, Muon"] = peer_curve(far, hook, "muon")
    return curves


def seconds_to(curve: Curve, loss: float) -> float:
    """Between the validations around it."""
    for (before, higher), (after, lower) in itertools.pairwise(curve):
        if lower <= loss:
            return before + (after - before) * (higher - loss) / (higher - lower)
    return float("inf")


def optimizer_share(flags: list[str]) -> float:
    """Both times come from one trace, so a drift of the machine's speed cancels."""
    with tempfile.NamedTemporaryFile("r") as trace:
        brief(Hosts(None, 1), [*flags, "--trace", trace.name], 60)
        spans = json.loads(Path(trace.name).read_text())["traceEvents"]
    optimizer, step = (
        sum(span["dur"] for span in spans if span["name"] == name) for name in ("optimizer", "step")
    )
    return optimizer / step


def steps_to_match(is_wide: bool) -> str:
    """The shortest schedule with which Muon reaches the loss that AdamW has after 1,500 steps."""
    adamw, muon = list(METHODS)[:2]
    goal = final_loss(adamw, is_wide, 1)
    enough = (n for n in range(600, 1501, 150) if final_loss(muon, is_wide, 1, n) <= goal)
    return str(next(enough, "Never"))


def muon_rows() -> Iterator[list[str]]:
    """On one rank with one thread."""
    with ThreadPoolExecutor(2) as pool:
        needed = list(pool.map(steps_to_match, (False, True)))
    for name, is_wide in (("`gpt.ini`", False), ("Wide", True)):
        shares = [optimizer_share(flags_of(method, is_wide)) for method in list(METHODS)[:2]]
        yield [name, *(f"{share:.1%}" for share in shares), needed[is_wide]]
