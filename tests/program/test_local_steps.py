"""--sync-every. tests/pytorch/test_local_steps.py checks its arithmetic."""

import json
import os
import re
import signal

import h5py
import numpy as np
import pytest
from simulated import SIMULATED, needs_simulator

MODEL = "flatten dense(200) batchnorm relu dropout(0.2) dense(64) tanh dense(outputs)"
TEXT = {
    "train": "text.txt",
    "train_labels": None,
    "valid": None,
    "valid_labels": None,
    "tokens": "bytes",
}
CASES = {
    "muon": {},
    "fp16": {"precision": "fp16", "optimizer": "adamw", "codec": "1bit", "batch": 100},
    "lstm": TEXT
    | {"model": "embedding(20) lstm(40) dense(outputs)", "optimizer": "sgd", "batch": 5},
    "sparse": {"codec": "sparse"},
    "frozen": {"freeze": "dense_2", "precision": "bf16", "codec": "fp32", "sync_delay": 0},
}


@pytest.fixture
def project(project):
    (project.folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    project.defaults |= {
        "model": MODEL,
        "optimizer": "muon",
        "lr": 0.01,
        "epochs": None,
        "steps": 27,
    }
    project.defaults |= {"sync_every": 6, "sync_delay": 3, "codec": "2bit"}
    return project


@pytest.mark.parametrize("case", CASES)
def test_the_bits_are_the_same_on_any_ranks_and_across_stops(project, case):
    project.defaults |= CASES[case] | {"shards": 4}
    whole = project.train()
    assert whole.losses[-1] < whole.losses[0]
    # It stops as an average leaves, while one is under way, and after one is taken in.
    for ranks, stop in ((4, 6), (3, 14), (2, 22), (1, None)):
        run = project.train(ranks, out="run", stop_after=stop)
        assert "must start from" not in run.log
    assert run.digest == whole.digest and run.losses == whole.losses


def test_validating_and_saving_change_no_bit_and_use_the_shared_weights(project):
    run = project.train(2, valid_every=1, checkpoint_every=1, keep=2)
    assert run.digest == project.train(2, valid_every=100, checkpoint_every=100).digest
    losses = [line["valid"]["loss"] for line in run.metrics]
    assert [step for step in range(2, 28) if losses[step - 1] != losses[step - 2]] == [
        6,
        12,
        18,
        24,
        27,
    ]
    scores = project.json(
        "eval", run.folder / "best.h5", "--data", "valid.npy", "--labels", "valid-labels.npy"
    )
    assert scores["loss"] == min(losses)
    steps = {int(part.name.split("-")[1]) for part in (run.folder / "workers").iterdir()}
    assert steps == {run.summary["best"]["step"], 26, 27}


def test_a_node_is_one_worker(project):
    project.defaults |= {
        "model": "flatten dense(200) relu dense(outputs)",
        "optimizer": "sgd",
        "batch": 100,
        "steps": 5,
    }
    project.defaults |= {"sync_every": 2, "sync_delay": 1, "codec": "fp32"}
    project.train("aabb", out="run", stop_after=2)
    nodes = project.train("aabb", out="run")
    assert "in 2 workers, which are nodes" in nodes.log and "must start from" not in nodes.log
    expected = project.train(shards=2).weights()
    for name, values in nodes.weights().items():
        assert values == pytest.approx(expected[name], abs=1e-6)


def test_only_averages_are_sent_and_workers_state_stays_in_their_parts(project):
    run = project.train(2)
    sent = {line["step"]: line["bytes_sent"] for line in run.metrics if line["bytes_sent"]}
    assert list(sent) == [6, 12, 18, 24, 27]
    assert run.summary["bytes_sent_per_step"] == pytest.approx(sent[6] / 6, abs=1)
    with h5py.File(run.folder / "latest.h5") as file:
        assert "optimizer" not in file and "outer/momentum" in file
        parts = [run.folder / part["file"] for part in json.loads(file["workers"][()])]
    with h5py.File(parts[1]) as part:
        assert "optimizer/first_moment/dense_1/weight" in part
    assert "only a part of a checkpoint" in project.call("inspect", parts[0]).stderr


def test_a_signal_stops_all_at_the_next_average_and_a_kill_loses_nothing(project):
    project.defaults |= {"steps": 600, "shards": 2}
    process, pids = project.begin(2)
    os.kill(pids[1], signal.SIGUSR1)
    run = project.end(process)  # Requests come with an average, or with the save of an epoch.
    assert run.status == 75 and run.summary["steps"] % 18 in (0, 3, 9, 15)
    process, pids = project.begin(2)
    os.kill(pids[1], signal.SIGKILL)
    assert project.end(process).status != 0
    assert (
        project.train(out="run").digest
        == project.train(checkpoint_every=600, valid_every=600).digest
    )


def test_a_bad_step_is_skipped_by_its_worker_alone(project):
    samples = np.load(project.folder / "train.npy")
    samples[7] = 3e38
    np.save(project.folder / "train.npy", samples)
    project.defaults |= {"model": "flatten dense(64) relu dense(outputs)", "shards": 3, "steps": 18}
    run = project.train(3)
    assert run.summary["skipped_steps"] == 2 == run.log.count("is not finite. The step was skipped")
    assert project.train().digest == run.digest
    assert "training diverged" in project.attempt(3, optimizer="sgd", lr=1e20).error(1)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_run_that_is_made_longer_has_the_bits_of_one_that_was_that_long(project, ranks):
    project.defaults |= {"shards": 2, "optimizer": "adam", "codec": ["2bit", "sparse"][ranks - 1]}
    # It ends with an average, while one is under way, and after one was applied.
    for steps in (6, 8, 10, 17):
        run = project.train(ranks, out="run", steps=steps)
        assert (
            run.digest
            == project.train(steps=steps).digest
            == project.train(out="run", steps=steps).digest
        )


def test_a_pause_loses_no_report_and_bad_steps_put_no_save_off_for_long(project):
    samples = np.load(project.folder / "train.npy")
    samples[[7, 100, 200]] = 3e38
    np.save(project.folder / "train.npy", samples)
    project.defaults |= {
        "model": "flatten dense(outputs)",
        "shards": 2,
        "valid": None,
        "valid_labels": None,
    }
    project.defaults |= {"steps": 1000, "keep": 99}
    whole = project.train(stop_after=18, checkpoint_every=1)
    saved = sorted(int(path.stem.split("-")[1]) for path in whole.folder.glob("checkpoint-*"))
    skipped = {int(step) for step in re.findall(r"at step (\d+), ", whole.log)}
    assert skipped and saved == sorted({*range(1, 19)} - skipped | {18})
    for stop in range(1, 19):
        run = project.train(out="run", stop_after=stop, checkpoint_every=100)
        assert ("was skipped" in run.log) == (stop in skipped)
    assert (run.digest, run.summary["skipped_steps"]) == (
        whole.digest,
        whole.summary["skipped_steps"],
    )


def test_a_run_may_take_up_local_steps_and_leave_them(project):
    project.train(2, out="run", sync_every=None, sync_delay=None, stop_after=9)
    assert "--sync-every was 1 and is now 6" in project.attempt(2, out="run").error()
    project.train(2, out="run", allow_change="sync-every", stop_after=18)
    assert (
        project.train(2, out="run", allow_change="sync-every", sync_every=1).summary["valid"][
            "accuracy"
        ]
        > 0.9
    )


def test_a_sparse_update_is_a_fiftieth_of_the_weights(project):
    model = "flatten dense(512) layernorm relu dense(512) layernorm relu dense(outputs)"
    run = project.train(2, model=model, codec="sparse", steps=60, lr=0.003)
    weights = sum(values.nbytes for values in run.weights().values())
    assert 50 < weights / run.metrics[5]["bytes_sent"] < 64
    assert run.summary["valid"]["accuracy"] > 0.9


@pytest.mark.parametrize(("optimizer", "momentum"), [("muon", 0.5), ("adamw", 0), ("sgd", 0)])
def test_only_muon_gets_outer_momentum_by_default(project, optimizer, momentum):
    project.defaults |= {"optimizer": optimizer, "shards": 2}
    digest = project.train(out="default").digest
    assert digest == project.train(out="same", outer_momentum=momentum).digest
    assert digest != project.train(out="other", outer_momentum=0.25).digest


def test_what_cannot_work_is_refused(project):
    assert "a vote gives signs" in project.attempt(codec="vote", optimizer="signum").error()
    assert "less than --sync-every" in project.attempt(sync_delay=6).error()
    assert "no samples" in project.attempt(shards=4, batch=3).error()
    assert "stand still" in project.attempt(patience=2, valid_every=2).error()


@needs_simulator
def test_the_simulated_gpu_agrees_and_keeps_its_bits(project):
    project.defaults |= {
        "shards": 3,
        "steps": 8,
        "sync_every": 3,
        "sync_delay": 1,
        "codec": "fp16",
        "valid_size": 20,
    }
    on_cpu = project.train()
    project.program = SIMULATED
    project.defaults["device"] = "cuda"
    whole = project.train()
    assert whole.losses == pytest.approx(on_cpu.losses, abs=0.05)
    project.train(2, out="run", stop_after=3)
    assert project.train(3, out="run").digest == whole.digest
    project.defaults |= {"sync_every": None, "sync_delay": None, "steps": 3}
    assert project.train(2).digest == project.train().digest  # The two share Muon's work.
