"""--partition changes no bit, and a run resumes with it or without, on any ranks."""

import json
import random

import h5py
import numpy as np
import pytest
from launch import CODECS, LONG, ROOT, Project, faulty_disk, long, parts_of
from simulated import SIMULATED, needs_simulator

TRANSFORMER = "embedding(72) positions(max=64) repeat(2){residual{layernorm attention(2)} residual{rmsnorm swiglu(50)}} "
MODELS = {
    "arrays": [
        "flatten dense(600) batchnorm relu dense(300) dropout(0.1) tanh dense(70) dense(outputs)"
    ],
    "text": [
        TRANSFORMER + "dense(outputs, tied=true)",
        TRANSFORMER + "dense(outputs)",
        "embedding(40) lstm(48) softmax_tree(8)",
    ],
}


def with_data(folder):
    chance = np.random.default_rng(0)
    np.savez(folder / "d", x=chance.normal(size=(50, 8, 9)).astype("f4"), y=np.arange(50) % 5)
    np.save(folder / "ids.npy", chance.integers(90, size=400))
    project = Project(folder)
    project.defaults = {"train": "d.npz:x", "train_labels": "d.npz:y", "model": MODELS["arrays"][0]}
    project.defaults |= {"device": "cpu", "threads": 1, "batch": 12, "steps": 6}
    return project


@pytest.fixture
def project(tmp_path):
    return with_data(tmp_path)


def random_setup(seed):
    """Returns the ranks of a run, those that it resumes on, and its flags."""
    chance = random.Random(seed)
    pick, sometimes = chance.choice, lambda value: value if chance.random() < 0.3 else None
    kind = pick(list(MODELS))
    flags = {"model": pick(MODELS[kind]), "seed": seed, "valid_split": sometimes(0.2)}
    if kind == "text":
        flags |= {"train": "ids.npy", "train_labels": None, "context": 6}
    flags["optimizer"] = pick(
        ["sgd", "adam", "adamw", "adamw", "muon", "adagrad", "signum", "lion"]
    )
    flags["allreduce"] = pick(
        ["auto", "direct", "hierarchical", "hierarchical", "ring", "tree", "butterfly"]
    )
    flags |= {"codec": pick(CODECS), "precision": pick(["fp32", "bf16", "fp16"])}
    flags |= {
        "clip_norm": sometimes(0.1),
        "clip_value": sometimes(0.01),
        "max_norm": sometimes(0.5),
    }
    flags |= {
        "freeze": sometimes("embedding" if kind == "text" else "dense_1"),
        "micro_batch": sometimes(2),
    }
    flags |= {"part_size": sometimes(0.05), "transport": sometimes("mpi")}
    ranks = later = pick(["aa", "aa", "aaa", "aab", "abab", "aabbcc"])
    if flags["allreduce"] == "hierarchical":
        flags["sync_every"] = pick([1, 2])
    elif chance.random() < 0.6:
        flags["shards"], later = (
            len(ranks) + pick([0, 1]),
            pick(["a", "aa", "ab", "aaa"][: len(ranks) + 1]),
        )
    if (
        flags["optimizer"] in ("signum", "lion")
        and "sync_every" not in flags
        and flags["allreduce"] != "hierarchical"
    ):
        flags["codec"] = pick([flags["codec"], "vote"])
    return ranks, later, flags


def train_in_two_starts(project, seed, ranks, later, flags):
    """The first start is partitioned, and is paused or killed."""
    chance = random.Random(seed)
    flags = flags | {"out": "parted", "checkpoint_every": 2}
    first = project.train(ranks, partition="node", stop_after=3, **flags)
    assert "partition: node" in first.log
    if chance.random() < 0.5:
        harmed = Project(project.folder)
        harmed.defaults = project.defaults
        harmed.environment |= faulty_disk("names", chance.randint(5, 12), "kill", "parted/")
        assert harmed.attempt(ranks, partition="node", **flags).status != 0
    return project.train(later, partition=chance.choice(["node", "node", "none"]), **flags)


@pytest.mark.parametrize("seed", range(200 if LONG else 8))
def test_random_setups_keep_their_bits(project, seed):
    ranks, later, flags = random_setup(seed)
    whole = project.train(ranks, partition="none", **flags)
    parted = train_in_two_starts(project, seed, ranks, later, flags)
    assert (parted.digest, parted.losses) == (whole.digest, whole.losses), flags
    assert [line.get("grad_norm") for line in parted.metrics] == [
        line.get("grad_norm") for line in whole.metrics
    ]


@needs_simulator
@pytest.mark.parametrize("seed", range(300, 340) if LONG else (300, 301, 320))
def test_random_setups_keep_their_bits_on_gpus(project, seed):
    ranks, _, flags = random_setup(seed)
    ranks = ranks if len(ranks) <= 4 else "aa"
    flags |= {
        "device": "cuda",
        "steps": 4,
        "precision": ["bf16", "fp16", "bf16", "fp32"][seed % 4],
        "shards": None,
    }
    if seed % 2:  # A gather is then under way when a validation begins.
        flags |= {"transport": "mpi", "valid_split": 0.2, "valid_every": 1}
    project.program = SIMULATED
    whole = project.train(ranks, partition="none", **flags)
    project.train(ranks, partition="node", stop_after=2, out="run", **flags)
    assert project.train(ranks, partition="node", out="run", **flags).digest == whole.digest, flags


@needs_simulator
@pytest.mark.parametrize("kind", MODELS)
def test_a_rank_with_nothing_to_score_or_to_train_still_hands_its_weights_on(project, kind):
    """Over MPI, a gather moves only while every rank attends to it."""
    np.save(project.folder / "ids.npy", np.arange(6 * 4 + 1))
    np.savez(project.folder / "d", x=np.eye(4, 72, dtype="f4"), y=np.arange(4))
    flags = {"valid": "d.npz:x", "valid_labels": "d.npz:y"}
    if kind == "text":
        flags = {"train": "ids.npy", "train_labels": None, "valid": "ids.npy", "context": 6}
    project.defaults |= flags | {"model": MODELS[kind][0].replace("batchnorm", ""), "batch": 3}
    project.defaults |= {"device": "cuda", "transport": "mpi", "steps": 4, "valid_every": 2}
    project.program = SIMULATED
    parted, whole = (project.train(3, partition=way) for way in ("node", "none"))
    assert parted.digest == whole.digest


def test_each_rank_writes_parts_and_a_damaged_one_is_named(project):
    flags = {"partition": "node", "part_size": 2, "checkpoint_every": 2}
    whole = project.train(3, **flags | {"partition": "none"})
    run = project.train(3, out="run", stop_after=4, **flags)
    parts = sorted(parts_of(run.folder / "latest.h5"))
    assert len(parts) > len(parts_of(whole.folder / "latest.h5"))
    with (
        h5py.File(run.folder / "latest.h5") as ours,
        h5py.File(whole.folder / "checkpoint-4.h5") as theirs,
    ):
        name = "optimizer/mean_square/dense_2/weight"
        assert (ours[name][()] == theirs[name][()]).all()
    assert project.json("inspect", "run/latest.h5")["weights_digest"] == run.digest
    parts[-1].write_bytes(parts[-1].read_bytes()[:-9000])
    resumed = project.train(3, out="run", **flags)
    assert parts[-1].name in resumed.log and "from step 2" in resumed.log
    assert resumed.digest == whole.digest


def test_a_best_whose_part_is_late_keeps_its_other_parts(project):
    project.defaults |= {
        "part_size": 0.5,
        "keep": 1,
        "valid_split": 0.2,
        "valid_every": 1,
        "lr": 0,
        "model": "flatten dense(600) dense(300) dense(outputs)",
    }
    run = project.train(2, partition="node", out="run", stop_after=3, checkpoint_every=1)
    late = min(parts_of(run.folder / "best.h5"))
    late.rename(project.folder / "late")
    assert late.name in project.train(2, out="run").log
    (project.folder / "late").rename(late)
    assert project.json("inspect", "run/best-damaged-1.h5")["step"] == 1


def test_ranks_that_do_not_share_the_folder_write_nothing(project):
    data = {"train": f"{project.folder}/d.npz:x", "train_labels": f"{project.folder}/d.npz:y"}
    run = project.at_sites("aab", partition="node", part_size=0.5, **data)
    assert "not all ranks see one --out" in run.log and not (project.folder / "b/run").exists()
    assert project.json("inspect", "a/run/latest.h5")["weights_digest"] == project.train(3).digest


def test_auto_takes_it_for_a_large_model_and_the_state_shrinks(project):
    def figures(ranks, **flags):
        return project.json(*project.train_words(dry_run=True, **flags), ranks=ranks)

    large = {"model": "flatten repeat(4){dense(2048)} dense(outputs)"}
    parted, whole = figures(4, **large), figures(4, partition="none", **large)
    assert (figures(4)["partition"], parted["partition"], whole["partition"]) == (
        "none",
        "node",
        "none",
    )
    assert parted["memory"]["device"]["optimizer"] < 0.26 * whole["memory"]["device"]["optimizer"]


@needs_simulator
@pytest.mark.parametrize(
    ("nodes", "codec"), [("a" * 8, "fp16"), pytest.param("a" * 8 + "b" * 8, "2bit", marks=long)]
)
def test_eight_billion_parameters_fit_on_a_node(project, nodes, codec):
    project.program = SIMULATED
    project.environment |= {
        "SIMULATED_COUNT_ONLY": "1",
        "SIMULATED_MEMORY": str(66 << 10),
        "SIMULATED_GPUS": "8",
        "SIMULATED_NVLINK": "8",
    }
    np.save(project.folder / "ids.npy", np.zeros(2049 * 1024 * 2, np.uint16))
    words = [
        "train",
        "--config",
        ROOT / "examples/llama-8b.ini",
        "--train",
        "ids.npy",
        "--dry-run",
        "--codec",
        codec,
    ]
    figures = project.json(*words, ranks=nodes)
    print(json.dumps(figures["memory"]), figures["recomputed_blocks"])
    assert figures["parameters"] == 8_030_261_248 and figures["partition"] == "node"
    assert figures["memory"]["device"]["total"] <= 66 << 30
