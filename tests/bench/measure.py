"""Runs Lockstep and its peers in turn, on the same cores and links."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
TESTNET = str(ROOT / "tests/cluster/testnet")
PROGRAM = str(Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build")) / "lockstep")
HOOKS = ["default", "fp16", "powersgd"]
CODECS = ["fp32", "fp16", "1bit"]
VOTE = ["--codec", "vote", "--optimizer", "signum", "--lr", "0.0003"]
ACCURACY = 0.88

Json = dict[str, Any]

HAS_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()


def output_of(*words: str) -> str:
    done = subprocess.run(words, capture_output=True, text=True, timeout=1800, check=False)
    if done.returncode != 0:
        sys.exit(f"{' '.join(words)} failed:\n{done.stderr}")
    return done.stdout


@dataclass
class Hosts:
    """Two ranks on this host, or one rank on each of several test hosts."""

    rate: str | None
    count: int = 2
    wrapper: tuple[str, ...] = ()  # Goes before the command of each rank.

    def run(self, *words: str) -> str:
        interface = ["-x", f"GLOO_SOCKET_IFNAME={'eth0' if self.rate else 'lo'}"]
        launcher = (
            [TESTNET, "mpirun"] if self.rate else ["mpirun", "--oversubscribe", "--bind-to", "none"]
        )
        if self.count > len(
            os.sched_getaffinity(0)
        ):  # Or MPI_Allreduce would spin on shared cores.
            launcher += ["--mca", "mpi_yield_when_idle", "1"]
        return output_of(
            *launcher,
            *interface,
            "-x",
            "OMP_NUM_THREADS=1",
            "-np",
            str(self.count),
            *self.wrapper,
            *words,
        )

    def ddp(self, hook: str, *flags: str) -> Json:
        address = f"tcp://{'10.77.0.1' if self.rate else '127.0.0.1'}:29517"
        script = str(ROOT / "tests/bench/ddp.py")
        printed = self.run(sys.executable, script, "--hook", hook, "--address", address, *flags)
        return json.loads(printed[printed.index("{") :])  # Some versions of Gloo print first.

    def train(self, *flags: str, example: str = "mlp") -> Json:
        with tempfile.TemporaryDirectory() as out:
            config = [
                "--config",
                str(ROOT / f"examples/{example}.ini"),
                "--device",
                "cpu",
                "--threads",
                "1",
            ]
            if "--precision" not in flags:  # That of the peers.
                config += ["--precision", "fp32"]
            self.run(PROGRAM, "train", *config, "--out", out, *flags)
            metrics = [json.loads(line) for line in (Path(out) / "metrics.jsonl").open()]
            return json.loads((Path(out) / "summary.json").read_text()) | {"metrics": metrics}


@contextmanager
def hosts(rate: str | None, count: int = 2, round_trip_ms: int = 0) -> Iterator[Hosts]:
    if rate:
        output_of(TESTNET, "up", str(count), rate, str(round_trip_ms))
    try:
        yield Hosts(rate, count)
    finally:
        if rate:
            output_of(TESTNET, "down")


def step_times(rate: str | None, rounds: int = 3) -> dict[str, float]:
    """The median of each contender's median steps, in ms."""
    steps = {None: "150", "1gbit": "80"}.get(rate, "25")
    times: dict[str, list[float]] = {}
    with hosts(rate) as on:
        for _ in range(rounds):
            for hook, codec in zip(HOOKS, CODECS, strict=True):
                # Those that barely notice a slow link can afford as many steps as ever.
                length = "150" if hook == "powersgd" else steps
                times.setdefault(f"DDP {hook}", []).append(
                    on.ddp(hook, "--steps", length)["step_ms"]
                )
                ours = on.train("--codec", codec, "--stop-after", length)
                times.setdefault(f"Lockstep {codec}", []).append(ours["step_ms_median"])
    return {name: statistics.median(times[name]) for name in sorted(times)}


def seconds_to_accuracy() -> dict[str, float | None]:
    """From launch to exit, at 1 Gbit/s, with a test after each epoch. None: never reached."""
    seconds: dict[str, float | None] = {}
    with hosts("1gbit") as on:
        for hook in HOOKS[1:]:
            start = time.monotonic()
            reached = on.ddp(hook, "--accuracy", str(ACCURACY))["accuracy"] >= ACCURACY
            seconds[f"DDP {hook}"] = time.monotonic() - start if reached else None
        # A run repeats exactly, so a first one can tell the timed one where to stop.
        good = [
            m["step"]
            for m in on.train()["metrics"]
            if m.get("valid", {}).get("accuracy", 0) >= ACCURACY
        ]
        start = time.monotonic()
        reached = (
            bool(good) and on.train("--stop-after", str(good[0]))["valid"]["accuracy"] >= ACCURACY
        )
        seconds["Lockstep 1bit"] = time.monotonic() - start if reached else None
    return seconds


def allreduce_times(rate: str | None, count: int, sizes: str) -> list[Json]:
    with hosts(rate, count) as on:
        flags = ["--sizes", sizes, "--allreduce", "auto", "--codec", "fp32,1bit", "--time", "1s"]
        return json.loads(
            on.run(PROGRAM, "bench", *flags, "--device", "cpu", "--threads", "1", "--json")
        )["results"]


def bytes_on_the_link() -> dict[str, float]:
    """For each step, by the interface's counter. Two lengths of run cancel the start-up."""

    def sent_by_run(on: Hosts, flags: list[str], steps: int) -> int:
        before = int(output_of(TESTNET, "sent", "1"))
        on.train(*flags, "--stop-after", str(steps))
        return int(output_of(TESTNET, "sent", "1")) - before

    with hosts("10gbit") as on:
        each = {codec: ["--codec", codec] for codec in CODECS} | {"vote": VOTE}
        return {
            name: (sent_by_run(on, flags, 60) - sent_by_run(on, flags, 10)) / 50
            for name, flags in each.items()
        }


def accuracies() -> dict[str, list[float]]:
    """On the test set after 8 epochs, for seeds 1 to 3."""
    runs = {f"SGD, `{codec}`, 2 ranks": (2, ["--codec", codec]) for codec in CODECS}
    runs |= {f"Signum, `vote`, {count} ranks": (count, VOTE) for count in (2, 8)}
    return {
        name: [
            Hosts(None, count).train(*flags, "--seed", seed)["valid"]["accuracy"] for seed in "123"
        ]
        for name, (count, flags) in runs.items()
    }


def cost_of_saving() -> float:
    """The time of the 20 steps after a save, over that of the 20 before it, as a share of 100.

    Both are in one run and close together, so a drift of the machine's speed cancels.
    """
    flags = ["--checkpoint-every", "100", "--valid-every", "100000"]
    clock = {m["step"]: m["seconds"] for m in Hosts(None).train(*flags)["metrics"]}
    spans = [(clock[s + 20] - clock[s], clock[s] - clock[s - 20]) for s in range(100, 1801, 100)]
    return statistics.median((after - before) / (5 * before) for after, before in spans)


def ngram_step_times(rate: str | None, rounds: int = 3) -> dict[str, float]:
    """DDP's hooks cannot take a sparse gradient."""
    times: dict[str, list[float]] = {}
    with hosts(rate) as on:
        for _ in range(rounds):
            theirs = on.ddp("default", "--model", "nnlm", "--steps", "300")
            times.setdefault("DDP", []).append(theirs["step_ms"])
            for codec in ("fp32", "1bit"):
                ours = on.train("--codec", codec, "--stop-after", "600", example="nnlm")
                times.setdefault(f"Lockstep {codec}", []).append(ours["step_ms_median"])
    return {name: statistics.median(each) for name, each in times.items()}


def network_steps(example: str, rounds: int = 3) -> dict[str, tuple[float, float]]:
    """The median step in ms, and the peak resident memory of a rank in MiB."""
    found: dict[str, list[tuple[float, float]]] = {"DDP": [], "Lockstep": []}
    with tempfile.NamedTemporaryFile("r") as peaks:
        on = Hosts(None, wrapper=("/usr/bin/time", "-a", "-o", peaks.name, "-f", "%M"))
        for _ in range(rounds):
            theirs = on.ddp("default", "--model", example, "--steps", "80")["step_ms"]
            found["DDP"].append((theirs, max(map(int, peaks.read().split())) / 1024))
            ours = on.train("--stop-after", "80", example=example)["step_ms_median"]
            found["Lockstep"].append((ours, max(map(int, peaks.read().split())) / 1024))
    return {
        name: (statistics.median(ms for ms, _ in each), max(mib for _, mib in each))
        for name, each in found.items()
    }


def image_accuracies() -> dict[str, float]:
    runs = [("cnn", "fp32"), ("cnn", "1bit"), ("resnet", "fp16")]
    return {
        f"`{example}.ini`, `{codec}`": Hosts(None).train("--codec", codec, example=example)[
            "valid"
        ]["accuracy"]
        for example, codec in runs
    }


def scores_by_precision() -> dict[str, list[float]]:
    """For seeds 1 to 3."""
    found = {}
    for example, length in (("gpt", []), ("resnet", ["--epochs", "2"])):
        flags = [*length, "--valid-every", "100000"]
        scores = {
            precision: [
                Hosts(None, 1).train(
                    *flags, "--precision", precision, "--seed", seed, example=example
                )
                for seed in "123"
            ]
            for precision in ("fp32", "bf16")
        }
        for score in ("loss", "accuracy"):
            for precision, runs in scores.items():
                if score in runs[0]["valid"]:
                    name = f"`{example}.ini` {score}, {precision}"
                    found[name] = [run["valid"][score] for run in runs]
    return found


def gpt_losses(seconds: float = 45) -> dict[str, tuple[float, float, int, float]]:
    """Bytes a step and the loss at the example's length; then steps and loss within `seconds`.

    A run gives the same bits on any link, so the slow one only has to tell how many steps fit.
    """
    lion = ["--optimizer", "lion", "--lr", "0.001", "--beta2", "0.9", "--weight-decay", "0.3"]
    runs = {
        codec: ["--codec", codec, "--valid-every", "100000", *(lion if codec == "vote" else [])]
        for codec in ("fp32", "fp16", "4bit", "2bit", "1bit", "vote")
    }
    brief = ["--stop-after", "40", "--valid-size", "256"]
    with hosts("100mbit") as on:
        rounds = [
            {codec: on.train(*flags, *brief, example="gpt") for codec, flags in runs.items()}
            for _ in range(5)
        ]
    found = {}
    for codec, flags in runs.items():
        steps = int(
            1000 * seconds / statistics.median(each[codec]["step_ms_median"] for each in rounds)
        )
        whole = Hosts(None).train(*flags, example="gpt")
        length = ["--steps", str(steps), "--warmup", str(steps * 4 // 15)]
        short = Hosts(None).train(*flags, *length, example="gpt")
        found[codec] = (
            rounds[0][codec]["bytes_sent_per_step"],
            whole["valid"]["loss"],
            steps,
            short["valid"]["loss"],
        )
    return found


def gpt_losses_by_seed() -> dict[str, list[float]]:
    runs = {
        "`fp32`": ["--codec", "fp32"],
        "`1bit`": ["--codec", "1bit"],
        "`1bit`, `--shards 8`": ["--codec", "1bit", "--shards", "8"],
    }
    return {
        name: [
            Hosts(None).train(*flags, "--seed", seed, "--valid-every", "100000", example="gpt")[
                "valid"
            ]["loss"]
            for seed in "23"
        ]
        for name, flags in runs.items()
    }


def steps_by_vocabulary() -> dict[int, tuple[float, float]]:
    """The median time and bytes of a step, on ids that follow Zipf's law."""
    found = {}
    for size in (8000, 800_000):
        shares = 1 / np.arange(1, size + 1)
        with tempfile.NamedTemporaryFile(suffix=".npy") as ids:
            np.save(ids, np.random.default_rng(1).choice(size, 2_000_000, p=shares / shares.sum()))
            ids.flush()
            data = ["--train", ids.name, "--valid", ids.name, "--valid-size", "1000"]
            run = Hosts(None).train(
                *data, "--vocab-size", str(size), "--stop-after", "1000", example="nnlm"
            )
        found[size] = (
            run["step_ms_median"],
            statistics.median(m["bytes_sent"] for m in run["metrics"]),
        )
    return found


def perplexities() -> dict[str, list[float]]:
    """On the validation text, after each epoch."""
    runs = [("nnlm", "fp32"), ("nnlm", "1bit"), ("lstm", "fp16")]
    return {
        f"`{example}.ini`, `{codec}`": [
            m["valid"]["perplexity"]
            for m in Hosts(None).train("--codec", codec, example=example)["metrics"]
            if "valid" in m
        ]
        for example, codec in runs
    }
