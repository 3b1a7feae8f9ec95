"""Checkpoints in parts, and the parts of workers whose sites share no file system."""

import os
import shutil

import h5py
import numpy as np
import pytest
import xxhash
from launch import parts_in, parts_of, wait_until

LOCAL = {"sync_every": 6, "sync_delay": 3, "codec": "2bit", "checkpoint_every": 7}
# In MiB. The weights are 0.106 of them, and under Adam the state is three times that.
WEIGHTS_FIT, NOTHING_FITS = 0.11, 0.02


@pytest.fixture
def project(project):
    project.defaults |= {"optimizer": "adam", "lr": 0.003, "momentum": None}
    return project


def bytes_in(folder):
    return sum({path.stat().st_ino: path.stat().st_size for path in folder.rglob("*.h5")}.values())


@pytest.mark.parametrize("size", [WEIGHTS_FIT, NOTHING_FITS])
@pytest.mark.parametrize("settings", [{}, {"codec": "vote", "optimizer": "lion"}, LOCAL])
def test_parts_resume_on_other_ranks_and_serve_every_reader(project, size, settings):
    project.defaults |= settings | {"shards": 3}
    whole = project.train()
    project.train(3, out="run", stop_after=13, part_size=size)
    run = project.train(2, out="run", part_size=size)
    assert run.digest == whole.digest == project.json("inspect", "run/latest.h5")["weights_digest"]
    assert parts_in(run.folder) == set().union(*map(parts_of, run.folder.glob("*.h5")))
    assert list(run.folder.glob("parts/step-27-*"))
    with h5py.File(run.folder / "latest.h5") as file:  # It follows the links to the parts.
        assert (file["model/dense_1/weight"][()] == whole.weights()["dense_1/weight"]).all()
    scoring = ["--data", "valid.npy", "--labels", "valid-labels.npy"]
    assert project.json("eval", "run/best.h5", *scoring)["loss"] == whole.summary["best"]["loss"]


def test_a_large_runs_folder_holds_its_kept_checkpoints_and_little_else(project):
    one = (project.train(stop_after=1).folder / "latest.h5").stat().st_size
    for size in (1, WEIGHTS_FIT, NOTHING_FITS):
        run = project.train(part_size=size)
        assert run.summary["best"]["step"] in (9, 18, 27) and bytes_in(run.folder) < 3.5 * one
    assert bytes_in(project.train().folder) > 4.9 * one  # A small run's names are copies.


def test_a_checkpoint_that_is_copied_away_serves_as_a_model_or_says_what_it_needs(project):
    for name, size in (("fits", WEIGHTS_FIT), ("large", NOTHING_FITS)):
        run = project.train(out=name, part_size=size)
        shutil.copy(run.folder / "latest.h5", project.folder / f"{name}.h5")
    assert project.call("predict", "fits.h5", "--data", "valid.npy").returncode == 0
    refused = project.call("predict", "large.h5", "--data", "valid.npy")
    assert refused.returncode == 2 and "parts/step-27-" in refused.stderr
    project.call("export", "large/latest.h5", "--format", "checkpoint", "--out", "alone.h5")
    shutil.rmtree(run.folder / "parts")
    assert project.json("inspect", "alone.h5")["weights_digest"] == run.digest


def test_a_copy_inside_the_folder_keeps_its_parts(project):
    project.defaults |= {"part_size": NOTHING_FITS, "keep": 1}
    process, _ = project.begin(1, epochs=10**5, keep=5, checkpoint_every=50, valid_every=10**6)
    mine = project.folder / "run/mine.h5"
    shutil.copy(project.folder / "run/latest.h5", mine)
    step = project.json("inspect", mine)["step"]
    wait_until(lambda: not (project.folder / f"run/checkpoint-{step}.h5").exists())
    process.terminate()
    assert project.end(process).status == 75 and project.json("inspect", mine)["step"] == step


def test_frozen_weights_are_written_once_for_a_run(project):
    project.defaults |= {"freeze": "dense_1", "part_size": NOTHING_FITS}
    project.train(out="run", stop_after=5)
    before = {path: path.stat().st_mtime_ns for path in project.folder.glob("run/parts/frozen-*")}
    run = project.train(out="run")
    assert before and before == {p: p.stat().st_mtime_ns for p in run.folder.glob("parts/frozen-*")}
    assert run.digest == project.train(part_size=None).digest


@pytest.mark.parametrize("damage", [os.remove, lambda path: os.truncate(path, 999)])
@pytest.mark.parametrize(
    ("pattern", "settings"),
    [("parts/step-14-*", {"part_size": NOTHING_FITS}), ("workers/step-14-worker-1-*", LOCAL)],
)
def test_a_lost_part_is_named_and_the_checkpoint_before_it_is_taken(
    project, pattern, settings, damage
):
    project.defaults |= settings | {"checkpoint_every": 7, "valid_every": 100, "shards": 2}
    part = min(project.train(out="run", stop_after=14).folder.glob(pattern))
    damage(part)
    run = project.train(out="run")
    assert (
        part.name in run.log and "from step 7" in run.log and run.digest == project.train().digest
    )


def test_a_part_reaches_no_file_outside_its_folder(project):
    path = project.train(part_size=NOTHING_FITS).folder / "latest.h5"
    with h5py.File(path, "r+") as file:
        contents = file["contents"][()].replace(b"link parts/", b"link parts/../parts/")
        del file["contents"]
        file["contents"] = np.bytes_(contents)
        file["contents"].attrs["xxh3_128"] = xxhash.xxh3_128(contents).hexdigest()
    assert "not the name of a part" in project.call("inspect", path).stderr


def test_abandoned_and_branched_checkpoints_have_their_workers_at_every_site(project):
    project.defaults |= LOCAL | {"shards": 2, "keep": 2}
    whole = project.train().digest
    project.at_sites("AB", stop_after=22)
    assert (
        project.at_sites(
            "AB", out="branch", stop_after=21, **{"from": "run/checkpoint-21.h5"}
        ).status
        == 0
    )
    assert (
        project.at_sites("AB", lr=0.1, allow_change="lr", **{"from": "run/checkpoint-21.h5"}).digest
        != whole
    )
    back = project.at_sites("AB", **{"from": "run/abandoned/checkpoint-22.h5"})
    assert back.digest == whole and back.losses == project.train().losses, back.log
    for site in "AB":
        shutil.rmtree(project.folder / site / "run")
    assert project.at_sites("AB", out="branch").digest == whole


def test_sites_that_change_places_send_each_other_their_parts_and_keep_no_others(project):
    project.defaults |= LOCAL | {"shards": 3, "keep": 1, "valid": None, "valid_labels": None}
    project.at_sites("ABC", stop_after=14)
    run = project.at_sites("ACB")
    assert run.digest == project.train().digest, run.log
    kept = [
        part.name.split("-")[:4]
        for site in "ACB"
        for part in parts_in(project.folder / site / "run")
    ]
    assert kept == [["step", "27", "worker", worker] for worker in "012"]


@pytest.mark.parametrize("order", ["BA", "CA", "CB"])
def test_a_first_site_without_the_checkpoints_starts_nothing_anew(project, order):
    project.defaults |= LOCAL
    project.at_sites("AB", stop_after=14)
    before = set(project.folder.rglob("*.h5"))
    assert "belongs to a run" in project.at_sites(order).error()
    assert set(project.folder.rglob("*.h5")) == before


def test_a_site_that_cannot_write_is_refused_before_the_first_step(project):
    (project.folder / "B").mkdir()
    (project.folder / "B/run").write_text("no folder")
    run = project.at_sites("AB", **LOCAL)
    assert "rank 1" in run.error() and "cannot write in run/workers" in run.error()


def test_a_site_that_is_lost_for_good_starts_from_the_global_weights(project):
    project.defaults |= LOCAL
    project.at_sites("AB", stop_after=14)
    run = project.at_sites("AC")
    assert "1 of 2 workers must start from the global weights" in run.log
    assert "worker 1 on rank 1" in run.log and "from step 14" in run.log
    assert run.summary["valid"]["accuracy"] > 0.9
