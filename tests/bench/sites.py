"""Sites that are far from their store, for the trainer and for PyTorch beside torchft."""

import itertools
import json
import os
import statistics
import sys
import tempfile
import uuid
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from measure import PROGRAM, ROOT, TESTNET, Hosts, Json, hosts, output_of

ROUND_TRIP_MS = 80
TESTSTORE = str(ROOT / "tests/cluster/teststore")

Curve = list[tuple[float, float]]  # Seconds, and the held-out loss.


@contextmanager
def far_from_a_store(rate: str) -> Iterator[Hosts]:
    """Two hosts, and an S3 server on a third. It needs SeaweedFS on the PATH."""
    with tempfile.TemporaryDirectory() as state, hosts(rate, 3, ROUND_TRIP_MS):
        output_of(TESTNET, "exec", "2", TESTSTORE, "up", state, "10.77.0.3")
        variables = Path(state, "env").read_text().split()[1::2]
        paths = [f"PYTHONPATH={os.environ.get('PYTHONPATH', '')}:{Path(PROGRAM).parent / 'python'}"]
        yield Hosts(rate, 2, ("env", "no_proxy=*", *paths, *variables))


def mean_step_of_two(far: Hosts, has_store: bool) -> float:
    """Without a store, each trains alone on its share of the batch."""
    store = f"s3://runs/{uuid.uuid4()}"

    def train(site: int) -> float:
        own = (
            ["--store", store, "--sites", "2", "--site", str(site)]
            if has_store
            else ["--batch", "16"]
        )
        with tempfile.TemporaryDirectory() as out:
            output_of(
                *[TESTNET, "exec", str(site), *far.wrapper, PROGRAM, "train", "--out", out],
                *[
                    "--config",
                    str(ROOT / "examples/gpt.ini"),
                    "--optimizer",
                    "muon",
                    "--batch",
                    "32",
                ],
                *[
                    "--device",
                    "cpu",
                    "--threads",
                    "1",
                    "--stop-after",
                    "310",
                    "--valid-size",
                    "256",
                ],
                *own,
            )
            lines = Path(out, "metrics.jsonl").read_text().splitlines()[70:]
        return statistics.mean(json.loads(line)["step_ms"] for line in lines)

    with ThreadPoolExecutor(2) as pool:
        return max(pool.map(train, range(2)))


def step_times(turns: int = 2) -> list[float]:
    """Alone, and as a site."""
    with far_from_a_store("100mbit") as far:
        times = [[mean_step_of_two(far, way) for way in (False, True)] for _ in range(turns)]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def peer_run(far: Hosts, *words: object) -> Json:
    script = str(ROOT / "tests/bench/sites_peer.py")
    return json.loads(far.run(sys.executable, script, *map(str, words)).splitlines()[-1])


# For each model: its steps, the loss to reach, and each contender's way, H, delay, codec and seeds.
RACES = {
    "llama": (
        240,
        2.0,
        {
            "One worker alone": ("alone", 1, 0, "fp32", 3),
            "DDP PowerSGD": ("powersgd", 1, 0, "fp32", 1),
            "torchft, H = 60": ("torchft", 60, 0, "fp32", 1),
            "torchft, H = 120": ("torchft", 120, 0, "fp32", 3),
            "Lockstep, H = 60": ("store", 60, 30, "2bit", 3),
            "Lockstep, H = 120": ("store", 120, 30, "2bit", 3),
        },
    ),
    "resnet": (
        160,
        0.75,
        {
            "One worker alone": ("alone", 1, 0, "fp32", 3),
            "DDP PowerSGD": ("powersgd", 1, 0, "fp32", 1),
            "torchft, H = 80": ("torchft", 80, 0, "fp32", 3),
            "Lockstep, H = 80": ("store", 80, 40, "2bit", 3),
        },
    ),
}


def seconds_to(curve: Curve, loss: float) -> float:
    """From when the loss stays that low, interpolated between two scores."""
    for (after, lower), (before, higher) in itertools.pairwise(reversed(curve)):
        if lower <= loss < higher and curve[-1][1] <= loss:
            return before + (after - before) * (higher - loss) / (higher - lower)
    return float("inf")


def race(name: str) -> dict[str, list[Json]]:
    """Each contender's runs, by seed."""
    steps, _, contenders = RACES[name]
    runs: dict[str, list[Json]] = {title: [] for title in contenders}
    with far_from_a_store("10mbit") as far:
        for seed, title in itertools.product((1, 2, 3), contenders):
            way, every, delay, codec, seeds = contenders[title]
            if seed <= seeds:
                runs[title].append(peer_run(far, name, way, every, delay, seed, steps, codec))
    return runs


def race_rows(name: str, results: dict[str, list[Json]]) -> Iterator[list[str]]:
    for title, runs in results.items():
        seconds = [seconds_to(run["curve"], RACES[name][1]) for run in runs]
        yield [
            title,
            f"{statistics.mean(run['step_ms'] for run in runs):.0f}",
            ", ".join(f"{own:.0f}" if own < float("inf") else "never" for own in seconds),
            ", ".join(f"{run['curve'][-1][0]:.0f}" for run in runs),
            ", ".join(f"{run['curve'][-1][1]:.3f}" for run in runs),
            f"{runs[0]['bytes'] / 1e6:.1f}",
        ]
