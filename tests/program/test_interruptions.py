"""A run is killed, or its disk fills or stalls, at each of its calls that change files."""

import itertools
import json
import random
import shutil

import pytest
from launch import LONG, faulty_disk, long, parts_in, parts_of

KINDS = {
    "plain": {},
    "parts": {"part_size": 0.002},
    "local": {"sync_every": 3, "sync_delay": 2, "shards": 2},
}


@pytest.fixture
def project(project):
    project.defaults |= {
        "model": "flatten dense(outputs)",
        "epochs": None,
        "steps": 8,
        "threads": 1,
    }
    project.defaults |= {"checkpoint_every": 2, "valid_every": 4, "valid_size": 20, "keep": 2}
    return project


def points(calls, rarity=1):
    """Every call that changes a name. Of the writes, the quick tests take a seeded sample."""
    chance = random.Random(calls)
    longest_gap = 1 if LONG else rarity if calls == "names" else 40
    return itertools.accumulate(chance.randint(1, longest_gap) for _ in itertools.count())


def harmed(project, ranks, harm, **settings):
    environment = project.environment
    project.environment = environment | harm
    run = project.attempt(ranks, out="run", **settings)
    project.environment = environment
    return run


def check_truthful(folder, finished_digests):
    for checkpoint in [*folder.glob("*.h5"), *folder.glob("abandoned*/*.h5")]:
        assert all(part.exists() for part in parts_of(checkpoint)), checkpoint
    if (folder / "summary.json").exists():
        summary = json.loads((folder / "summary.json").read_text())
        assert summary["status"] != "finished" or summary["weights_digest"] in finished_digests


def check_like(run, calm):
    assert (run.digest, run.losses) == (calm.digest, calm.losses), run.log
    assert "damaged" not in run.log and "must start" not in run.log, run.log
    checkpoints = list(run.folder.glob("*.h5"))
    assert parts_in(run.folder) == set().union(*map(parts_of, checkpoints))
    assert (run.folder / "best.h5").read_bytes() == (calm.folder / "best.h5").read_bytes()
    assert not [path for path in run.folder.rglob(".*") if not path.name.startswith(".probe")]


@pytest.mark.parametrize("calls", ["names", "writes"])
@pytest.mark.parametrize(
    ("kind", "ranks"), [*((kind, 1) for kind in KINDS), pytest.param("local", 2, marks=long)]
)
def test_a_kill_at_any_point_of_a_save_or_its_clean_up_loses_nothing(project, kind, ranks, calls):
    project.defaults |= KINDS[kind]
    calm = project.train(ranks, out="calm")
    kills = 0
    for at in points(calls, rarity=3 if kind == "parts" else 1):
        shutil.rmtree(project.folder / "run", ignore_errors=True)
        killed = harmed(project, ranks, faulty_disk(calls, at, "kill"))
        if "harming" not in killed.log:
            break
        kills += 1
        assert killed.status != 0
        check_truthful(killed.folder, [calm.digest])
        check_like(project.train(ranks, out="run"), calm)
    assert kills > 5


@pytest.mark.parametrize("calls", ["names", "writes"])
@pytest.mark.parametrize("source", ["run", "first"])
@pytest.mark.parametrize("kind", ["plain", pytest.param("parts", marks=long), "local"])
def test_a_kill_at_any_point_of_going_back_or_branching_loses_nothing(project, kind, source, calls):
    project.defaults |= KINDS[kind] | {"keep": 4, "checkpoint_every": 4, "steps": 12}
    first = project.train(out="first")
    project.defaults |= {"lr": 0.01, "allow_change": "lr", "stop_after": 5}
    shutil.copytree(first.folder, project.folder / "calm")
    calm = project.train(out="calm", **{"from": "calm/checkpoint-4.h5"})
    project.defaults["from"] = f"{source}/checkpoint-4.h5"
    project.environment["SLURM_JOB_ID"] = "7"
    kills = 0
    for at in points(calls):
        shutil.rmtree(project.folder / "run", ignore_errors=True)
        if source == "run":
            shutil.copytree(first.folder, project.folder / "run")
        killed = harmed(project, 1, faulty_disk(calls, at, "kill"))
        if "harming" not in killed.log:
            break
        kills += 1
        check_truthful(killed.folder, [first.digest])
        requeued = harmed(project, 1, {"SLURM_RESTART_COUNT": "1"})
        assert requeued.status == 0, requeued.log
        check_like(requeued, calm)
        if source == "run":
            (kept,) = requeued.folder.glob("abandoned*/checkpoint-12.h5")
            assert kept.read_bytes() == (first.folder / kept.name).read_bytes()
            check_truthful(requeued.folder, [])
    assert kills > 1


@pytest.mark.parametrize("kind", ["plain", "local"])
def test_a_disk_that_fills_at_any_write_is_called_full_and_loses_nothing(project, kind):
    project.defaults |= KINDS[kind]
    calm = project.train(out="calm")
    for at in itertools.chain(range(1, 12), (11 + gap for gap in points("writes"))):
        shutil.rmtree(project.folder / "run", ignore_errors=True)
        failed = harmed(project, 1, faulty_disk("writes", at, "full"))
        if failed.status == 0:
            break
        assert "No space left" in failed.error(failed.status) and failed.status in (1, 2)
        check_like(project.train(out="run"), calm)
    assert at > 50


@pytest.mark.parametrize(
    ("name", "kind"),
    [("metrics.jsonl", "plain"), (".checkpoint-2", "plain"), ("worker-1", "local")]
    + [
        pytest.param(name, "plain", marks=long)
        for name in ("summary.json", "starts.json", "events")
    ],
)
def test_a_disk_that_stalls_for_longer_than_the_time_outs_is_no_lost_rank(project, name, kind):
    project.defaults |= KINDS[kind] | {"timeout": 1, "heartbeat_timeout": 1}
    run = harmed(project, 2, faulty_disk("writes", 1, 2.5, folder=name))
    assert "harming" in run.log and run.status == 0, run.log
