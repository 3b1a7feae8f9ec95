"""Values mean what their file says, flags are obeyed or refused, and text stays text."""

import csv
import glob
import json
import os
import re

import h5py
import numpy as np
import pytest
from launch import Project, launcher

TEXT_MODEL = "embedding(4) flatten dense(outputs)"


@pytest.fixture
def plain(tmp_path):
    project = Project(tmp_path)
    project.defaults = {"device": "cpu", "threads": 1, "model": "dense(outputs)", "steps": 3}
    return project


def write(project, name, lines, encoding="utf-8"):
    path = project.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("\n".join(lines) + "\n", encoding=encoding)
    return name


def arrays(project, x, y):
    np.savez(project.folder / "d", x=x, y=y)
    return {"train": "d.npz:x", "train_labels": "d.npz:y"}


def test_targets_and_small_counts_are_not_pixels(plain):
    x = np.random.default_rng(0).integers(17, size=(40, 3, 3, 1))
    plain.defaults |= {"loss": "mse", "model": "conv(1,1)"}
    floats = plain.train(**arrays(plain, x.astype("f4"), 15 * x.astype("f4"))).digest
    assert plain.train(**arrays(plain, x.astype("u1"), 15 * x.astype("u1"))).digest == floats
    divided = plain.train(pixel_labels=True, **arrays(plain, x.astype("u1"), 15 * x.astype("u1")))
    assert divided.digest == plain.train(**arrays(plain, x, (15 * x).astype("f4") / 255)).digest


def test_pixels_of_another_scale_are_refused(plain):
    x = np.random.default_rng(0).integers(256, size=(40, 5), dtype="u1")
    run = plain.train(**arrays(plain, x, np.arange(40) % 2))
    np.save(plain.folder / "blurred.npy", 0.99 * x)
    assert (
        "divided by 255"
        in plain.call("predict", run.folder / "best.h5", "--data", "blurred.npy").stderr
    )


def test_amounts_are_not_taken_for_classes(plain):
    ages = 20 + np.arange(300) % 60
    table = {
        "train": write(plain, "t.csv", ["a,age", *(f"0.5,{age}" for age in ages)]),
        "target": "age",
    }
    for data in (table, arrays(plain, np.ones((300, 2)), ages)):
        assert "--loss mse" in plain.attempt(**data).error()
        plain.train(loss="softmax", **data)
    plain.train(**arrays(plain, np.ones((300, 2)), ages - 20))


@pytest.mark.parametrize(
    ("shape", "axis"), [((30, 4), 0), ((4, 30), 1), ((5, 6, 30), 2), ((30, 5, 6), 0)]
)
def test_matlab_s_axes(plain, shape, axis):
    x, y = np.random.default_rng(0).normal(size=shape), np.arange(30.0) % 3
    with h5py.File(plain.folder / "d.mat", "w", userblock_size=512) as file:
        for name, values in (("X", x), ("y", y[:, None] if axis == 0 else y[None])):
            file[name] = values.T
            file[name].attrs["MATLAB_class"] = np.bytes_("double")
    plain.defaults["model"] = "flatten dense(outputs)"
    run = plain.train(train="d.mat:/X", train_labels="d.mat:/y")
    assert run.digest == plain.train(**arrays(plain, np.moveaxis(x, axis, 0), y)).digest
    ours, theirs = (
        plain.call("predict", run.folder / "best.h5", "--data", data)
        for data in ("d.mat:/X", "d.npz:x")
    )
    assert ours.returncode == 0 and ours.stdout == theirs.stdout


@pytest.mark.parametrize(
    ("name", "value", "is_id"),
    [
        ("sample_id", lambda i: 7 * i, True),
        ("PassengerId", lambda i: i, True),
        ("n", lambda i: 99 - i, True),
        ("name", lambda i: f"p{i}", True),
        ("year", lambda i: 1900 + i, False),
        ("valid", lambda i: i * i, False),
        ("site_id", lambda i: i % 3, False),
    ],
)
def test_an_id_is_no_feature(plain, name, value, is_id):
    rows = [f"{value(i)},{i % 7 / 2},{i // 50}" for i in range(100)]
    plain.defaults |= {"train": write(plain, "t.csv", [f"{name},a,kind", *rows]), "target": "kind"}
    without = plain.train(ignore=name).digest
    assert (plain.train().digest == without) == is_id
    assert name == "name" or plain.train(numeric=name).digest != without


@pytest.mark.parametrize(
    ("row", "cause"),
    [("{site},,x", "is empty"), ("{site}x,1,x", "never saw"), ("{SITE},1,x", "Spell them")],
)
def test_a_later_file_that_has_lost_a_column_is_refused(plain, row, cause):
    sites = ["oslo", "bonn"] * 10
    rows = [f"{site},{i / 2},{'xy'[i % 2]}" for i, site in enumerate(sites)]
    run = plain.train(
        train=write(plain, "t.csv", ["site,a,kind", *rows]), target="kind", missing="fill"
    )
    later = write(
        plain,
        "l.csv",
        ["site,a,kind", *(row.format(site=site, SITE=site.upper()) for site in sites)],
    )
    for command in ("eval", "predict"):
        words = [command, run.folder / "best.h5", "--data", later]
        assert cause in plain.call(*words).stderr and plain.call(*words).returncode == 2
        assert plain.call(*words, "--ignore", "a" if "empty" in cause else "site").returncode == 0


@pytest.mark.parametrize(
    ("encoding", "names"),
    [("windows-1251", "да нет"), ("shift_jis", "はい 表"), ("windows-1252", "café thé")],
)
def test_an_encoding_is_stated_and_never_guessed(plain, encoding, names):
    lines = ["a,kind", *(f"{i / 2},{names.split()[i % 2]}" for i in range(20))]
    plain.defaults["target"] = "kind"
    clean = plain.train(train=write(plain, "clean.csv", lines))
    assert "--encoding" in plain.attempt(train=write(plain, "t.csv", lines, encoding)).error()
    run = plain.train(train="t.csv", encoding=encoding)
    assert run.digest == clean.digest
    for table in ("t.csv", "clean.csv"):
        assert plain.call("eval", run.folder / "best.h5", "--data", table).returncode == 0
    plain.defaults |= {"target": None, "model": TEXT_MODEL}
    documents = [json.dumps({"text": line, "score": np.nan}, ensure_ascii=False) for line in lines]
    clean = plain.train(train=write(plain, "clean.jsonl", documents))
    assert (
        plain.train(train=write(plain, "t.jsonl", documents, encoding), encoding=encoding).digest
        == clean.digest
    )
    assert plain.train(train=write(plain, "t.jsonl", documents, "utf-16")).digest == clean.digest


@pytest.mark.parametrize(
    "pattern", ["c/**/*.txt", "c/**/b/*.txt", "c/*/**/x*", "**/b/**/*.md", "c/**"]
)
def test_patterns_match_as_python_s_do(plain, pattern):
    random = np.random.default_rng(0)
    for number in range(12):
        folders = "/".join(random.choice(["a", "b"], random.integers(4)))
        name = f"c/{folders}/{'xy'[number % 2]}{number}.{random.choice(['txt', 'md'])}"
        write(plain, name, ["w " * (8 * 2**number - 1)])
    files = {
        plain.folder / name for name in glob.glob(pattern, root_dir=plain.folder, recursive=True)
    }
    tokens = sum(len(file.read_text().split()) + 1 for file in files if file.is_file())
    log = plain.call(*plain.train_words(train=pattern, model=TEXT_MODEL, dry_run=True)).stdout
    assert f": {tokens:,} tokens" in log


def test_a_flag_that_does_not_apply_is_refused(plain):
    np.save(plain.folder / "ids.npy", np.arange(50))
    table = {"train": write(plain, "t.csv", ["a,kind", "0.5,x", "1.5,y"]), "target": "kind"}
    text = {"train": write(plain, "t.txt", ["a b c d e f g"]), "model": TEXT_MODEL}
    ids, array = text | {"train": "ids.npy"}, arrays(plain, np.eye(2), np.arange(2))
    for data, flag, value in [
        (table, "context", 9),
        (table, "flip", True),
        (array, "ignore", "a"),
        (array, "encoding", "utf-8"),
        (array, "transparency", "white"),
        (text, "missing", "drop"),
        (text, "text-field", "body"),
        (text | {"tokens": "bytes"}, "min-count", 2),
        (ids, "tokens", "words"),
        (ids, "encoding", "utf-8"),
        (text | {"init": plain.train(**text).folder / "best.h5"}, "vocab-size", 5),
    ]:
        assert f"--{flag} " in plain.attempt(**data, **{flag: value}).error()
    model = plain.train(**array).folder / "best.h5"
    assert (
        "--delimiter"
        in plain.call("predict", model, "--data", "d.npz:x", "--delimiter", "tab").stderr
    )


def test_a_frozen_batchnorm_trains_as_it_predicts(plain):
    x = np.random.default_rng(0).normal(size=(30, 4))
    plain.defaults |= arrays(plain, x, np.arange(30) % 2) | {
        "model": "dense(4) batchnorm dense(outputs)"
    }
    base = plain.train()
    arrays(plain, x + 5, np.arange(30) % 2)
    run = plain.train(2, init=base.folder / "best.h5", freeze="batchnorm")
    assert (run.weights()["batchnorm_1/running"] == base.weights()["batchnorm_1/running"]).all()
    before = plain.json("eval", base.folder / "best.h5", "--data", "d.npz:x", "--labels", "d.npz:y")
    assert run.losses[0] == pytest.approx(before["loss"], rel=1e-5)


@pytest.mark.parametrize("sync_every", [1, 2])
def test_rows_that_had_no_gradient_get_none(plain, sync_every):
    ids = 2 * np.random.default_rng(0).integers(64, size=(64, 5))
    plain.defaults |= arrays(plain, ids, np.arange(64) % 2) | {"steps": 6, "weight_decay": 0}
    plain.defaults |= {
        "model": "embedding(72, tokens=128) positions(max=64) flatten dense(outputs)"
    }
    first = plain.train(stop_after=0).weights()
    last = plain.train(2, codec="2bit", sync_every=sync_every).weights()
    moved = {name: np.abs(last[name] - first[name]).max(-1) > 0 for name in first}
    assert moved["embedding_1/weight"][::2].any() and not moved["embedding_1/weight"][1::2].any()
    assert sync_every > 1 or list(np.flatnonzero(moved["positions_1/weight"])) == [0, 1, 2, 3, 4]


def test_predictions_replace_only_untouched_predictions(plain):
    table = write(plain, "t.csv", ["a,kind", *(f"{i / 2},{'+-'[i % 2]}" for i in range(20))])
    words = ["predict", plain.train(train=table, target="kind").folder / "best.h5", "--data", table]
    out = plain.folder / "p.csv"
    assert [plain.call(*words, "--out", out).returncode for _ in range(2)] == [0, 0]
    assert {row["kind"] for row in csv.DictReader(out.open())} <= {"+", "-"}
    out.write_text(out.read_text() + "+,1,0\n")
    assert "would overwrite" in plain.call(*words, "--out", out).stderr
    for start in (launcher(2), [*launcher(2)[:-1], 1]):
        assert "--out is needed" in plain.wait(plain.start(*start, plain.program, *words)).stderr
    words[0] = "eval"
    full = plain.wait(plain.start("bash", "-c", '"$@" >/dev/full', "-", plain.program, *words))
    assert full.returncode == 1 and "standard output" in full.stderr


def test_no_name_can_steer_a_terminal(plain):
    name = "\x1b]0;t\x07\x9b2J\r"
    table = write(plain, name + ".csv", ["a\x1b[1m,kind", "0.5,\x1b[2J", "1.5,y"])
    for words in (
        plain.train_words(train=table, target="kind", out=name),
        plain.train_words(train=name + "missing", target="kind", out="other"),
        ["eval", name + "/best.h5", "--data", table],
        ["predict", name + "/best.h5", "--data", table],
        ["inspect", name + "/best.h5"],
        ["report", name, "--out", name + ".html"],
        ["export", name + "/best.h5", "--format", "checkpoint", "--out", name + ".h5"],
    ):
        done = plain.call(*words)
        printed = done.stdout + done.stderr
        assert "?" in printed and not re.search("[\x00-\x08\x0b-\x1f\x7f-\x9f]", printed), words
    assert os.path.exists(plain.folder / (name + ".h5"))


def test_headers_of_numbers_and_names_with_commas(plain):
    rows = [f"{i / 7:.3f},{i / 3:.3f},{i % 2}.0" for i in range(9)]
    plain.defaults["train"] = write(plain, "t.csv", ["2019,2020,2021", *rows])
    assert "--header" in plain.attempt(target=3).error()
    write(plain, "t.csv", ['a,b,"price, USD"', *rows])
    assert plain.train(target="price, USD").digest == plain.train(target=3).digest


def test_an_array_in_other_units_is_refused(plain):
    x = np.random.default_rng(0).random((20, 3))
    model = plain.train(**arrays(plain, x, np.arange(20) % 2)).folder / "best.h5"
    np.save(plain.folder / "later.npy", 255 * x)
    assert "Scale them alike" in plain.call("predict", model, "--data", "later.npy").stderr


def test_an_array_whose_digits_fp32_would_lose_is_refused(project):
    x = np.random.default_rng(0).normal(size=(503, 5))
    project.defaults |= {"train": "x.npy", "valid": None, "valid_labels": None, "normalize": True}
    np.save(project.folder / "x.npy", x + [0, 0, 1.7e9, 0, 0])
    assert "of column 2" in project.attempt().error()
    np.save(project.folder / "x.npy", x * [1, 1, 1e6, 0, 1e-20] + [300, 0, 1.7e9, 7, 0])
    project.train()
