"""Runs the built program as a user would."""

import contextlib
import itertools
import json
import os
import re
import subprocess
import time
from pathlib import Path

import h5py
import pytest

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("LOCKSTEP_BUILD", ROOT / "build"))
PROGRAM = BUILD / "lockstep"
MPIRUN = os.environ.get("LOCKSTEP_MPIRUN", "mpirun")
ENVIRONMENT = os.environ | {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    # Not probing for network cards keeps the traffic on this host and the start-up short.
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_odls_base_sigkill_timeout": "0",
}
LONG = os.environ.get("LOCKSTEP_LONG_TESTS") == "1"
long = pytest.mark.skipif(not LONG, reason="scripts/test --long runs it")
MULTIPLIES_BF16 = "avx512_bf16" in Path("/proc/cpuinfo").read_text()
CODECS = ["fp32", "fp16", "bf16", "4bit", "2bit", "1bit"]
DEFAULTS = {
    "train": "train.npy",
    "train_labels": "train-labels.npy",
    "valid": "valid.npy",
    "valid_labels": "valid-labels.npy",
    "model": "flatten dense(200) relu dropout(0.2) dense(64) tanh dense(outputs)",
    "lr": 0.05,
    "momentum": 0.9,
    "batch": 61,
    "epochs": 3,
    "seed": 1,
    "device": "cpu",
}


def launcher(ranks):
    return [MPIRUN, "--oversubscribe", "--bind-to", "none", "-np", str(ranks)] if ranks > 1 else []


def wait_until(condition, seconds=60):
    end = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < end, "it did not happen in time"
        time.sleep(0.005)


def processes_in(folder):
    """The rank of each live Lockstep process, but for supervisors, that works in this folder, by process id."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (
                (process / "cwd").readlink() == folder
                and (process / "exe").readlink() == PROGRAM.resolve()
                and b"\0supervise\0" not in (process / "cmdline").read_bytes()
            ):
                rank = re.search(rb"PMIX_RANK=(\d+)", (process / "environ").read_bytes())
                found[int(process.name)] = int(rank[1]) if rank else 0
    return found


def faulty_disk(calls, at, how, folder="run/"):
    """The environment in which the program is harmed; see tests/support/faulty_disk.cpp."""
    return {
        "LD_PRELOAD": str(BUILD / "tests/libfaulty_disk.so"),
        "FAULTY_FOLDER": folder,
        "FAULTY_CALLS": calls,
        "FAULTY_AT": str(at),
        "FAULTY_HOW": str(how),
    }


def parts_of(checkpoint):
    """The files that a checkpoint needs beside it."""
    with h5py.File(checkpoint) as file:
        lines = [line.split() for line in file["contents"][()].decode().splitlines()]
        workers = json.loads(file["workers"][()]) if "workers" in file else []
    names = [line[1] for line in lines if line[0] == "link"] + [part["file"] for part in workers]
    return {checkpoint.parent / name for name in names}


def parts_in(folder):
    return {*folder.glob("parts/*"), *folder.glob("workers/*")}


def flags(settings):
    words = []
    for name, value in settings.items():
        if value is not None:
            words += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    return words


class Run:
    def __init__(self, result, folder):
        self.status, self.log, self.folder = result.returncode, result.stderr, folder

    @property
    def summary(self):
        return json.loads((self.folder / "summary.json").read_text())

    @property
    def digest(self):
        return self.summary["weights_digest"]

    @property
    def metrics(self):
        return [json.loads(line) for line in (self.folder / "metrics.jsonl").open()]

    @property
    def losses(self):
        return [line["loss"] for line in self.metrics]

    def weights(self, name="latest.h5", group="model"):
        with h5py.File(self.folder / name) as file:
            paths = []
            file[group].visit(paths.append)
            items = {path: file[group][path] for path in paths}
            return {path: item[()] for path, item in items.items() if hasattr(item, "shape")}

    def error(self, status=2):
        """The one message of a run that was meant to fail."""
        assert self.status == status, self.log
        assert self.log.count("lockstep: error:") == 1, self.log
        return self.log.split("lockstep: error:")[1]


class Project:
    def __init__(self, folder):
        self.folder = folder
        self.program = PROGRAM
        self.defaults = dict(DEFAULTS)
        self.environment = dict(ENVIRONMENT)
        self.names = (f"run-{number}" for number in itertools.count())

    def start(self, *words):
        return subprocess.Popen(
            [str(word) for word in words],
            cwd=self.folder,
            env=self.environment,
            text=True,
            errors="backslashreplace",  # A model of bytes may write any.
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )

    def wait(self, process, timeout=600):
        try:
            out, log = process.communicate(timeout=timeout)
        except subprocess.TimeoutExpired:
            process.terminate()  # mpirun passes this on; it could not pass on a kill.
            raise
        return subprocess.CompletedProcess(process.args, process.returncode, out, log)

    def call(self, *words, ranks=1):
        """`ranks` is their number, or a letter for each that names its node."""
        if isinstance(ranks, int):
            return self.wait(self.start(*launcher(ranks), self.program, *words))
        each = [[":", "-np", 1, "env", f"LOCKSTEP_NODE={n}", self.program, *words] for n in ranks]
        return self.wait(self.start(*launcher(2)[:-2], *[*itertools.chain(*each)][1:]))

    def at_sites(self, sites, **settings):
        """Trains with a rank in each of these subfolders, as if each had a file system of its own."""
        data = {
            name: self.folder / value
            for name, value in self.defaults.items()
            if str(value).endswith(".npy")
        }
        words = [self.program, *self.train_words(**{"out": "run"} | data | settings)]
        for site in sites:
            (self.folder / site).mkdir(exist_ok=True)
        each = [[":", "-np", 1, "-wdir", self.folder / site, *words] for site in sites]
        result = self.wait(self.start(*launcher(2)[:-2], *[*itertools.chain(*each)][1:]))
        return Run(result, self.folder / sites[0] / settings.get("out", "run"))

    def json(self, *words, ranks=1):
        result = self.call(*words, "--json", ranks=ranks)
        assert result.returncode == 0, result.stderr
        return json.loads(result.stdout)

    def train_words(self, **settings):
        """Unless told otherwise it asks for fp32, since the default depends on the device."""
        chosen = self.defaults | settings
        return ["train", *flags(chosen if "config" in chosen else {"precision": "fp32"} | chosen)]

    def begin(self, ranks, out="run", start=None, **settings):
        """Starts a run, and returns it and each rank's process id once it has saved anew."""
        latest = self.folder / out / "latest.h5"
        before = set(latest.parent.glob("checkpoint-*"))
        words = self.train_words(out=out, **settings)
        process = self.start(*(start or launcher(ranks)), self.program, *words)
        wait_until(
            lambda: (
                process.poll() is not None
                or (latest.exists() and set(latest.parent.glob("checkpoint-*")) - before)
            )
        )
        assert process.poll() is None, process.communicate()[1]
        return process, {rank: pid for pid, rank in processes_in(self.folder).items()}

    def end(self, process, out="run", timeout=600):
        return Run(self.wait(process, timeout), self.folder / out)

    def attempt(self, ranks=1, out=None, **settings):
        out = out or next(self.names)
        result = self.call(*self.train_words(out=out, **settings), ranks=ranks)
        return Run(result, self.folder / out)

    def train(self, ranks=1, **settings):
        run = self.attempt(ranks, **settings)
        assert run.status == 0, run.log
        return run
