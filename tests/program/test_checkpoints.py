import json
import shutil
import sys

import h5py
import pytest
import xxhash
from launch import launcher


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def spoil(path):
    with h5py.File(path) as file:
        offset = file["model/dense_1/weight"].id.get_offset()
    with path.open("r+b") as file:
        file.seek(offset + 99)
        file.write(b"spoiled")


def test_h5py_reads_a_checkpoint_and_gets_the_same_digest(project):
    run = project.train(2)
    with h5py.File(run.folder / "latest.h5") as file:
        assert dict(file.attrs).keys() == {"format", "format_version", "kind"}
        assert file["model/dense_1/weight"].shape == (72, 200)
        assert file["optimizer/momentum/dense_3/bias"].shape == (5,)
        assert "dense(5, bias=true)" in json.loads(file["settings"][()])["model"]
        names = [f"model/dense_{n}/{name}" for n in (1, 2, 3) for name in ("weight", "bias")]
        digest = xxhash.xxh3_128(b"".join(file[name][()].tobytes() for name in names)).hexdigest()
    inspected = project.json("inspect", run.folder / "latest.h5")
    assert (inspected["weights_digest"], inspected["step"], run.digest) == (digest, 27, digest)


def test_keep_limits_the_numbered_checkpoints(project):
    run = project.train(checkpoint_every=5, keep=2, valid=None, valid_labels=None)
    assert sorted(path.name for path in run.folder.glob("*.h5")) == [
        "best.h5",
        "checkpoint-25.h5",
        "checkpoint-27.h5",
        "latest.h5",
    ]


def test_a_finished_run_stays_as_it_is_and_can_be_extended(project):
    before = contents(project.train(out="run").folder)
    again = project.train(out="run")
    assert "already finished" in again.log and contents(again.folder) == before
    assert project.train(out="run", epochs=4).digest == project.train(epochs=4).digest


def test_a_run_can_move_with_its_data(project):
    project.train(out="run", stop_after=10)
    expected = project.train().digest
    shutil.copytree(project.folder / "run", project.folder / "copy")
    (project.folder / "train.npy").rename(project.folder / "moved.npy")
    assert project.train(out="copy", train="moved.npy").digest == expected


@pytest.mark.parametrize(("name", "value"), [("lr", 0.01), ("seed", 5), ("codec", "1bit")])
def test_a_changed_setting_is_refused_by_name(project, name, value):
    before = contents(project.train(2, out="run", stop_after=10).folder)
    refused = project.attempt(2, out="run", **{name: value})
    assert f"--allow-change {name}" in refused.error() and contents(refused.folder) == before
    assert project.train(2, out="run", allow_change=name, **{name: value}).summary["steps"] == 27


def test_other_data_is_refused(project):
    project.train(out="run", stop_after=10)
    assert (
        "--train"
        in project.attempt(out="run", train="valid.npy", train_labels="valid-labels.npy").error()
    )


def test_a_damaged_checkpoint_is_kept_and_the_one_before_is_used(project):
    run = project.train(2, out="run", stop_after=13)
    spoil(run.folder / "checkpoint-13.h5")
    damaged = (run.folder / "checkpoint-13.h5").read_bytes()
    inspected = project.call("inspect", run.folder / "checkpoint-13.h5")
    assert inspected.returncode == 2 and "dense_1/weight" in inspected.stderr
    spoil(run.folder / "latest.h5")
    resumed = project.train(2, out="run")
    assert "is damaged" in resumed.log and "from step 9" in resumed.log
    assert resumed.digest == project.train(2).digest
    assert damaged in contents(run.folder).values()


def test_a_damaged_copy_costs_no_step(project):
    spoil(project.train(out="run", stop_after=5).folder / "latest.h5")
    assert "from step 5" in project.train(out="run").log


def test_a_run_with_no_whole_checkpoint_is_not_started_again(project):
    run = project.train(out="run", stop_after=5)
    for file in run.folder.glob("*.h5"):
        spoil(file)
    before = contents(run.folder)
    assert "is damaged" in project.attempt(3, out="run").error()
    assert contents(run.folder).items() >= before.items()


def test_a_newer_format_is_refused(project):
    run = project.train(out="run", stop_after=13)
    with h5py.File(run.folder / "latest.h5", "r+") as file:
        file.attrs["format_version"] = 99
    before = contents(run.folder)
    assert "format version 99" in project.attempt(2, out="run").error()
    assert contents(run.folder) == before


def test_a_diverging_run_stops_and_saves_nothing_bad(project):
    run = project.attempt(
        2, lr=1e9, model="flatten dense(99) relu dense(outputs)", checkpoint_every=1
    )
    assert "diverged" in run.error(status=1)
    assert all(abs(values).max() < float("inf") for values in run.weights().values())


PEAK = """
import os, resource, subprocess, sys
status = subprocess.call(sys.argv[1:], close_fds=False)
with open("peak-" + os.environ["OMPI_COMM_WORLD_RANK"], "w") as file:
    print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * 1024, file=file)
sys.exit(status)
"""


def test_a_resume_needs_no_more_memory_than_training_and_a_save_one_copy(project):
    def peaks(**settings):
        model = "flatten dense(4000) dense(4000) dense(outputs)"
        words = project.train_words(
            model=model, optimizer="adam", partition="none", out="big", **settings
        )
        process = project.start(*launcher(2), sys.executable, "-c", PEAK, project.program, *words)
        result = project.wait(process)
        assert result.returncode == 0, result.stderr
        return [int((project.folder / f"peak-{rank}").read_text()) for rank in range(2)]

    writer, training = peaks(stop_after=1)
    state = (project.folder / "big/latest.h5").stat().st_size
    assert training > 4 / 3 * state and writer < training + 1.1 * state
    assert max(peaks(stop_after=1)) < 1.15 * training  # This start only loads the state.
    writer, other = peaks(stop_after=2)
    assert other < 1.15 * training and writer < training + 1.1 * state
