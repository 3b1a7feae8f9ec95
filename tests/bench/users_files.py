"""Measures the reading of large files, and int8 models. All on one core."""

import configparser
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import h5py
import numpy as np
from measure import PROGRAM, ROOT, output_of

ONE_CORE = ["--device", "cpu", "--threads", "1"]


def watch(*words: str) -> tuple[float, float]:
    """The seconds that a command takes, and its peak private memory in MiB."""
    start, peak = time.monotonic(), 0
    with subprocess.Popen(
        [PROGRAM, *words, *ONE_CORE], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None:
            fields = (
                Path(f"/proc/{process.pid}/status").read_text().partition("RssAnon:")[2].split()
            )
            peak = max(peak, int(fields[0]) if fields else 0)
            time.sleep(0.005)
    if process.returncode != 0:
        raise RuntimeError(f"lockstep {' '.join(words)} failed")
    return time.monotonic() - start, peak / 1024


def csv_loading() -> tuple[float, float, float]:
    """MB a second from launch to exit, peak MiB, and the MiB of the numbers as fp32."""
    random = np.random.default_rng(0)
    rows = [
        ",".join([*(f"{x:.6g}" for x in random.normal(size=30) * 100), f"c{i % 7}", "ab"[i % 2]])
        for i in range(20_000)
    ]
    piece = "\n".join(rows) + "\n"
    pieces = 10**9 // len(piece) + 1
    with tempfile.TemporaryDirectory() as folder:
        with open(f"{folder}/t.csv", "w") as file:
            file.write(",".join([*(f"x{i}" for i in range(31)), "y"]) + "\n")
            file.writelines([piece] * pieces)
        flags = [
            "--target",
            "y",
            "--model",
            "dense(outputs)",
            "--stop-after",
            "0",
            "--out",
            f"{folder}/run",
        ]
        seconds, mib = watch("train", "--train", f"{folder}/t.csv", *flags)
    return pieces * len(piece) / 1e6 / seconds, mib, pieces * len(rows) * 32 * 4 / 2**20


def memory_by_size() -> dict[str, list[float]]:
    """Peak private MiB over an epoch of 200 MB, and of 2 GB."""
    found: dict[str, list[float]] = {}
    piece = np.random.default_rng(0).integers(0, 16, (50_000, 1000)).astype("f4")
    for pieces in (1, 10):
        with tempfile.TemporaryDirectory() as folder:
            shape = (pieces * len(piece), 1000)
            np.save(f"{folder}/y.npy", np.arange(shape[0]) % 2)
            plain = np.lib.format.open_memmap(f"{folder}/x.npy", "w+", "f4", shape)
            with h5py.File(f"{folder}/x.h5", "w") as file:
                packed = file.create_dataset(
                    "x", shape, "f4", chunks=(100, 1000), compression="lzf"
                )
                for start in range(0, shape[0], len(piece)):
                    plain[start : start + len(piece)] = packed[start : start + len(piece)] = piece
            for name, path in ((".npy", "x.npy"), ("HDF5, compressed", "x.h5")):
                flags = [
                    "--train-labels",
                    f"{folder}/y.npy",
                    "--model",
                    "dense(2)",
                    "--epochs",
                    "1",
                    "--out",
                    f"{folder}/run-{path}",
                ]
                found.setdefault(name, []).append(
                    watch("train", "--train", f"{folder}/{path}", *flags)[1]
                )
    return found


def int8_scores(example: str, trained: Path) -> dict[str, tuple[float, float, float]]:
    """Test accuracy, size as a share of the fp32 weights, and samples a second in `eval`."""
    config = configparser.ConfigParser()
    config.read_string("[all]\n" + (ROOT / f"examples/{example}.ini").read_text())
    files = config["all"]
    weights = 4 * json.loads(output_of(PROGRAM, "inspect", str(trained), "--json"))["parameters"]
    models = {"fp32": trained} | {
        f"int8 by {way}": trained.with_name(f"{way}.h5") for way in ("range", "entropy")
    }
    found = {}
    for name, path in models.items():
        if path != trained:
            output_of(
                PROGRAM,
                "quantize",
                str(trained),
                "--data",
                files["train"],
                "--calibrate",
                path.stem,
                "--out",
                str(path),
            )
        words = ["eval", str(path), "--data", files["valid"], "--labels", files["valid-labels"]]
        scores = json.loads(output_of(PROGRAM, *words, "--json"))
        seconds = statistics.median(watch(*words)[0] for _ in range(3))
        found[name] = (
            scores["accuracy"],
            1 if path == trained else path.stat().st_size / weights,
            scores["samples"] / seconds,
        )
    return found
