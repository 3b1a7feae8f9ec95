"""Samples in HDF5 and .npz files."""

import zipfile

import h5py
import numpy as np
import pytest


def test_any_storage_of_the_same_numbers_gives_the_same_run(project):
    x = np.random.default_rng(0).integers(-100, 100, (503, 8, 9))
    y = np.load(project.folder / "train-labels.npy")
    np.save(project.folder / "train.npy", x)
    project.defaults |= {"epochs": 1, "lr": 1e-4}
    ways = {kind: {"dtype": kind} for kind in ("i1", ">i2", "f2", ">f4", "f8", "longdouble")}
    ways |= {
        "gzip": {"compression": "gzip", "shuffle": True, "fletcher32": True},
        "lzf": {"compression": "lzf"},
    }
    ways |= {"in/chunks": {"chunks": (7, 3, 9), "dtype": "f2"}}
    with h5py.File(project.folder / "all.h5", "w", userblock_size=512) as file:
        file["y"] = y
        for name, storage in ways.items():
            file.create_dataset(name, data=x, **storage)
    np.savez(project.folder / "plain.npz", x=x, y=y)
    np.savez_compressed(project.folder / "lone.npz", x)
    files = [
        *((f"all.h5:/{name}", "all.h5:y") for name in ways),
        ("plain.npz:x", "plain.npz:/y"),
        ("lone.npz", "plain.npz:y"),
    ]
    assert {project.train(train=a, train_labels=b).digest for a, b in files} == {
        project.train().digest
    }


def test_a_large_packed_file_is_shuffled_by_the_seed_and_read_once_an_epoch(project):
    """More than one window. With no learning, the epoch's loss is that of each sample, once."""
    count = 20_011
    x = np.random.default_rng(0).integers(0, 4, (count, 500)).astype("f8")
    with h5py.File(project.folder / "big.h5", "w") as file:
        file.create_dataset("x", data=x, chunks=(100, 250), compression="lzf")
        file["y"] = y = np.arange(count) / count
    project.defaults = {
        "train": "big.h5:x",
        "train_labels": "big.h5:y",
        "model": "dense(1)",
        "loss": "mse",
    }
    project.defaults |= {
        "lr": 0,
        "epochs": 1,
        "batch": 1000,
        "shards": 2,
        "valid_split": 0.1,
        "device": "cpu",
    }
    run = project.train()
    errors = (x @ run.weights()["dense_1/weight"][:, 0] - y) ** 2
    parts = [*run.metrics, run.summary["valid"]]
    assert sum(part["samples"] for part in parts) == count
    assert sum(part["loss"] * part["samples"] for part in parts) == pytest.approx(
        errors.sum(), rel=1e-6
    )
    project.train(2, out="moved", stop_after=9)
    assert project.train(out="moved").losses == run.losses


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("odd.h5", "several arrays"),
        ("odd.h5:/wordz", "odd.h5:/words"),
        ("odd.h5:/words", "not numbers"),
        ("odd.h5:/group", "is a group"),
        ("odd.h5:/far", "link to somewhere else"),
        ("odd.h5:/outside", "not stored plainly"),
        ("odd.h5:/unwritten", "no values"),
        ("odd.h5:/bomb", "chunks were never written"),
        ("odd.h5:/nan", "sample 2"),
        ("odd.h5:/plugin", "filter 32015"),
        ("cut.h5:/nan", "truncated"),
        ("bomb.npz", "compression bomb"),
        ("cut.npz", "damaged zip"),
        ("train.npy:x", "neither"),
    ],
)
def test_a_refusal_names_the_cause(project, name, cause):
    with h5py.File(project.folder / "odd.h5", "w") as file:
        file["words"] = ["a", "b"]
        file["group/x"] = file["nan"] = [1, 2, np.nan]
        file["far"] = h5py.ExternalLink("other.h5", "x")
        file.create_dataset("outside", (3,), "f4", external=[("train.npy", 0, 12)])
        file.create_dataset("unwritten", (3, 3), "f4")
        file.create_dataset("bomb", (10**9, 1000), "f4", chunks=(1, 1000))[0] = 1
        file.create_dataset("plugin", (3,), "f4", compression=32015, allow_unknown_filter=True)
    (project.folder / "cut.h5").write_bytes((project.folder / "odd.h5").read_bytes()[:3000])
    if name.endswith(".npz"):
        with zipfile.ZipFile(project.folder / "bomb.npz", "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("x.npy", bytes(40 << 20))
        (project.folder / "cut.npz").write_bytes((project.folder / "bomb.npz").read_bytes()[:3000])
    assert cause in project.attempt(train=name).error()
