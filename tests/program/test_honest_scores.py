"""What is held out, what best.h5 is, and what a resumed run takes for its settings."""

import json
import shutil

import numpy as np
import pytest
from launch import Project, faulty_disk


@pytest.fixture
def noise(tmp_path):
    """Random labels, which only a leak can predict."""
    random = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", random.normal(size=(400, 40)).astype("f4"))
    np.save(tmp_path / "y.npy", random.integers(2, size=400))
    project = Project(tmp_path)
    project.defaults = {"train": "x.npy", "train_labels": "y.npy", "device": "cpu", "threads": 1}
    project.defaults |= {"model": "dense(64) relu dense(outputs)", "valid_split": 0.25, "steps": 1}
    return project


def held_out(run):
    title, *lines = (run.folder / "held-out.txt").read_text().splitlines()
    assert title.startswith("# ")
    return lines


@pytest.mark.parametrize("seed", range(3))
def test_a_sample_s_side_depends_on_nothing_but_its_inputs(noise, seed):
    x, y = np.load(noise.folder / "x.npy"), np.load(noise.folder / "y.npy")
    first = noise.train()
    held = {int(line) for line in held_out(first)}
    assert len(held) == first.summary["valid"]["samples"] and 70 < len(held) < 130
    random = np.random.default_rng(seed)
    some = random.choice(400, 250)  # Fewer, in another order, and some of them twice.
    np.savez(noise.folder / "other", x=x[some].astype(">f8"), y=1 - y[some])
    other = noise.train(2, train="other.npz:x", train_labels="other.npz:y", seed=seed + 1)
    assert [int(line) for line in held_out(other)] == [i for i, j in enumerate(some) if j in held]
    fifty = {int(line) for line in held_out(noise.train(valid_split=None, valid_size=50))}
    assert len(fifty) == 50 and fifty < held


def test_the_listed_rows_are_those_that_were_scored(noise):
    random = np.random.default_rng(1)
    rows = [f"{a:.4f},{'' if a > 1 else b},{int(a > 0)}" for a, b in random.normal(size=(200, 2))]
    (noise.folder / "t.csv").write_text("\n".join(["a,b,kind", *rows]))
    run = noise.train(train="t.csv", train_labels=None, target="kind", missing="drop")
    listed = [rows[int(line) - 1] for line in held_out(run)]
    (noise.folder / "v.csv").write_text("\n".join(["a,b,kind", *listed]))
    assert noise.json("eval", run.folder / "latest.h5", "--data", "v.csv") == run.summary["valid"]


def test_a_table_of_few_categories_keeps_each_on_both_sides(noise):
    (noise.folder / "t.csv").write_text("site,kind\n" + "a,x\nb,y\nc,z\n" * 100)
    run = noise.train(train="t.csv", train_labels=None, target="kind", steps=100)
    assert run.summary["valid"]["accuracy"] == 1
    assert {int(line) % 3 for line in held_out(run)} == {0, 1, 2}


def test_a_later_stage_never_validates_on_what_an_earlier_one_trained_on(noise):
    first = noise.train(steps=600, valid_split=0.15)
    second = noise.train(init=first.folder / "latest.h5", valid_split=0.6, seed=5, out="second")
    assert held_out(second) == held_out(first) and second.summary["valid"]["accuracy"] < 0.7
    assert held_out(noise.train(out="second", valid_split=None, steps=2)) == held_out(first)
    whole = noise.train(valid_split=None).folder / "latest.h5"
    for other in ({}, {"split_seed": 1}):
        assert "--allow-change valid-split" in noise.attempt(init=whole, **other).error()
    assert "flatters" in noise.train(init=whole, allow_change="valid-split").log
    np.save(noise.folder / "x.npy", np.load(noise.folder / "x.npy") + 1)
    assert len(held_out(noise.train(init=whole))) > 70


def test_a_text_is_split_by_documents_whatever_files_are_beside_them(noise):
    (noise.folder / "corpus").mkdir()
    for name in "ab":
        lines = [json.dumps({"text": f"words of {name} number {i}"}) for i in range(100)]
        (noise.folder / f"corpus/{name}.jsonl").write_text("\n".join(lines))
    noise.defaults |= {"train_labels": None, "model": "embedding(4) flatten dense(outputs)"}
    both = held_out(noise.train(train="corpus"))
    documents = [int(line.removesuffix(" 0-5")) for line in both]
    alone = held_out(noise.train(train="corpus/b.jsonl", seed=3))
    assert alone == [f"{number - 100} 0-5" for number in documents if number > 100]
    (noise.folder / "long.txt").write_text("word " * 9999)
    assert held_out(noise.train(train="long.txt")) == ["1 7500-9999"]


def test_the_test_is_of_best_h5_which_always_exists(noise):
    test = {"test": "x.npy", "test_labels": "y.npy", "steps": 300, "valid_every": 20}
    score = ["--data", "x.npy", "--labels", "y.npy"]
    done = noise.call(*noise.train_words(out="run", **test), ranks=2)
    summary = json.loads((noise.folder / "run/summary.json").read_text())
    assert summary["test_step"] == summary["best"]["step"] < 300
    assert summary["test"] == noise.json("eval", "run/best.h5", *score)
    assert f"run/best.h5 has step {summary['test_step']}" in done.stdout
    plain = noise.train(valid_split=None, steps=9, stop_after=4).folder
    assert (plain / "best.h5").read_bytes() == (plain / "latest.h5").read_bytes()


@pytest.mark.parametrize("damage", ["removed", "cut"])
def test_a_resume_restores_best_h5(noise, damage):
    best = noise.train(out="run", steps=200, valid_every=20, keep=99).folder / "best.h5"
    before = best.read_bytes()
    best.unlink() if damage == "removed" else best.write_bytes(before[:3000])
    assert "best.h5 was missing or damaged" in noise.train(out="run", steps=200).log
    assert best.read_bytes() == before


@pytest.mark.parametrize(
    "line", ["lr = 0.5", "batch = 7", "precision = bf16", "clip-norm = 1", "init = base/best.h5"]
)
def test_a_key_that_has_left_the_config_is_a_change(noise, line):
    noise.train(out="base")
    config = noise.folder / "my.ini"
    config.write_text(line)
    noise.train(out="run", config=config)
    assert noise.call("train", "--out", "run", "--steps", 2).returncode == 0
    config.write_text("seed = 0")
    key = line.split()[0]
    assert f"--allow-change {key}" in noise.attempt(out="run", config=config, steps=3).error()
    noise.train(out="run", config=config, steps=3, allow_change=key)
    noise.train(out="run", config=config, steps=4)


def test_a_start_that_is_killed_before_it_saves_is_repeated_with_its_changes(noise):
    noise.train(out="run", steps=3, lr=0.1)
    shutil.copytree(noise.folder / "run", noise.folder / "whole")
    changes = {"steps": 6, "lr": 0.01, "allow_change": "lr"}
    whole = noise.train(out="whole", **changes)
    harmed = Project(noise.folder)
    harmed.defaults = noise.defaults
    harmed.environment |= faulty_disk("names", 1, "kill", "checkpoint-6")
    assert harmed.attempt(out="run", **changes).status == -9
    assert whole.digest in noise.call("train", "--out", "run").stdout


def test_a_resume_keeps_as_many_checkpoints_and_goes_back_in_the_run_s_own_folder(noise):
    run = noise.train(out="run", steps=6, checkpoint_every=1, keep=20)
    noise.train(out="run", steps=7)
    assert len(list(run.folder.glob("checkpoint-*"))) == 7
    noise.call("train", "--from", "run/checkpoint-2.h5", "--stop-after", 3)
    abandoned = sorted(run.folder.glob("abandoned/*"))
    done = noise.call("train", "--from", "run/abandoned/checkpoint-6.h5")
    assert done.returncode == 0 and run.summary["steps"] == 6, done.stderr
    assert sorted(run.folder.glob("abandoned/*")) == abandoned


def test_the_optimizer_follows_from_the_flags(noise):
    def optimizer(**given):
        return noise.json(*noise.train_words(dry_run=True, **given))["settings"]["optimizer"][
            "value"
        ]

    assert [optimizer(), optimizer(weight_decay=0.1)] == ["adamw"] * 2
    assert [optimizer(lr=0.1), optimizer(momentum=0.9), optimizer(schedule="2:0.1")] == ["sgd"] * 3


def test_samples_that_were_trained_on_are_found_after_an_export_and_in_other_files(noise):
    first = noise.train(valid_split=0.1)
    noise.call("export", first.folder / "best.h5", "--format", "checkpoint", "--out", "m.h5")
    assert held_out(noise.train(init="m.h5", valid_split=0.5)) == held_out(first)
    run = noise.train(valid_split=None, test="x.npy", test_labels="y.npy")
    assert "at least 400 samples of --test are trained on" in run.log
    (noise.folder / "m.json").write_text("{}")
    assert "would overwrite" in noise.call("import", "m.json", "--out", "m.h5").stderr


def test_an_oversampled_row_stays_on_one_side(noise):
    some = np.concatenate([np.arange(400), np.arange(20).repeat(30)])
    np.savez(noise.folder / "d", x=np.load(noise.folder / "x.npy")[some], y=some % 2)
    held = [int(line) for line in held_out(noise.train(train="d.npz:x", train_labels="d.npz:y"))]
    assert not set(some[held]) & set(np.delete(some, held))


def test_another_validation_keeps_the_old_best_and_a_length_may_not_just_vanish(noise):
    (noise.folder / "my.ini").write_text("steps = 100")
    noise.defaults |= {"out": "run", "config": "my.ini", "valid_every": 10, "steps": None}
    best = (noise.train(out="run").folder / "best.h5").read_bytes()
    (noise.folder / "my.ini").write_text("seed = 0")
    assert "--allow-change steps" in noise.attempt(out="run").error()
    noise.train(out="run", steps=101, valid_split=0.1, allow_change="valid-split")
    assert (noise.folder / "run/best-until-100.h5").read_bytes() == best


@pytest.mark.parametrize("seed", range(3))
def test_the_rows_of_a_group_stay_on_one_side_of_the_split(project, seed):
    random = np.random.default_rng(seed)
    patients = random.integers(0, 40, 600)
    marks, kinds = random.normal(size=(40, 4)), random.integers(0, 2, 40)
    rows = [
        [*(marks[p] + random.normal(size=4) / 100).round(4), p if i % 2 else f"{p}.0", kinds[p]]
        for i, p in enumerate(patients)
    ]
    rows[5][0] = ""
    text = "\n".join(",".join(map(str, row)) for row in [["a,b,c,d,patient,kind"], *rows])
    (project.folder / "t.csv").write_text(text)
    project.defaults = {"train": "t.csv", "target": "kind", "missing": "drop", "valid_split": 0.3}
    project.defaults |= {"model": "dense(64) relu dense(outputs)", "steps": 400, "lr": 0.3}
    run = project.train(valid_by="patient")
    held = [int(line) - 1 for line in (run.folder / "held-out.txt").read_text().splitlines()[1:]]
    assert held == [i for i, p in enumerate(patients) if p in patients[held] and i != 5]
    assert f"{len(set(patients[held]))} of 40 groups by patient" in run.log
    assert "numbers: a, b, c, d\n" in run.log
    mixed = project.train()  # It knows each patient's marks by heart.
    assert run.summary["valid"]["accuracy"] < 0.85 < mixed.summary["valid"]["accuracy"]
    later = project.attempt(valid_by="patient", init=mixed.folder / "best.h5")
    assert "was trained on" in later.error()
    assert "both name" in project.attempt(valid_by="kind").error()
