import gzip
import struct

import numpy as np
import pytest
from launch import Run, launcher

BAD_FILES = {
    "is empty": lambda good: b"",
    "is truncated": lambda good: gzip.compress(good)[:-999],
    "header claims": lambda good: good[:-4],
    "header claims more": lambda good: gzip.compress(struct.pack(">4I", 0x803, *[2**16] * 3)),
    "neither an IDX nor a .npy": lambda good: b"\x89???" + good,
    "is a picture": lambda good: b"\x89PNG\r\n\x1a\n" + good,
    "holds a NaN": lambda good: good[:-4] + struct.pack("f", float("nan")),
}


@pytest.mark.parametrize("cause", BAD_FILES)
def test_a_bad_file_is_named_once(project, cause):
    good = (project.folder / "train.npy").read_bytes()
    (project.folder / "bad.data").write_bytes(BAD_FILES[cause](good))
    error = project.attempt(3, train="bad.data").error()
    assert "bad.data" in error and cause.removesuffix(" more") in error


@pytest.mark.parametrize(
    ("name", "labels", "cause"),
    [
        ("train", [-1] + [0] * 502, "out of range"),
        ("train", [0.5] + [0] * 502, "0.5"),
        ("train", [0, 1] * 250, "has 500 labels"),
        ("valid", [0] * 300 + [5], "out of range"),
    ],
)
def test_bad_labels(project, name, labels, cause):
    np.save(project.folder / f"{name}-labels.npy", labels)
    error = project.attempt(2).error()
    assert f"{name}-labels.npy" in error and cause in error


@pytest.mark.parametrize(
    ("settings", "causes"),
    [
        ({"train": "missing.npy"}, ["missing.npy", "No such file"]),
        ({"train": "."}, [". is a folder"]),
        ({"model": "dense(outputs)"}, ["does not fit the data"]),
        ({"model": "flatten dense(900000) dense(900000) dense(5)"}, ["does not fit in memory"]),
        ({"model": "flatten dense(9) rellu dense(5)"}, ["layer 3", "relu"]),
        ({"out": "train.npy/run"}, ["--out", "train.npy/run"]),
        ({"out": "/proc"}, ["--out", "/proc"]),
        ({"epoch": 3}, ["--epoch", "Did you mean --epochs"]),
        ({"BATCH": 3}, ["Did you mean --batch"]),
        ({"codec": "fp61"}, ["--codec", "fp16"]),
        ({"lr": "fast"}, ["--lr", "fast"]),
        ({"batch": 0}, ["--batch"]),
        ({"shards": 1}, ["--shards", "2 ranks"]),
        ({"allreduce": "native", "codec": "1bit"}, ["native", "1bit"]),
        ({"allreduce": "native", "shards": 2}, ["native", "--shards"]),
    ],
)
def test_bad_flags(project, settings, causes):
    run = project.attempt(2, **settings)
    assert all(cause in run.error() for cause in causes), run.log
    assert "epoch 1" not in run.log


def test_bad_input_on_one_rank_ends_the_job(project):
    first, second = (project.train_words(out="run", train=name) for name in ("train.npy", "gone"))
    words = [*launcher(2), project.program, *first, ":", "-np", 1, project.program, *second]
    error = Run(project.wait(project.start(*words), timeout=60), None).error()
    assert "rank 2" in error and "gone" in error


def test_a_failure_of_one_rank_in_mid_run_ends_the_job(project):
    words = project.train_words(out="run", epochs=10**5)
    process = project.start(*launcher(3), project.program, *words)
    while not (project.folder / "run/latest.h5").exists():
        assert process.poll() is None
    (project.folder / "run").rename(project.folder / "away")
    assert "run/" in Run(project.wait(process, timeout=60), None).error(status=1)
    assert project.json("inspect", "away/latest.h5")["step"] > 0
