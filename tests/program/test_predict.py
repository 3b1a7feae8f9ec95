"""predict, quantize and --init."""

import csv

import h5py
import numpy as np
import pytest

CNN = "conv(12,3) tanh conv(16,3,stride=2) batchnorm relu flatten dense(800) relu dense(outputs)"


def predict(project, model, out="p.npy", ranks=1):
    result = project.call("predict", model, "--data", "valid.npy", "--out", out, ranks=ranks)
    assert result.returncode == 0, result.stderr
    return np.load(project.folder / out) if out.endswith(".npy") else project.folder / out


def test_all_formats_and_any_ranks_give_numpy_s_probabilities_in_order(project):
    run = project.train(model="flatten dense(outputs)")
    weights, model = run.weights(), run.folder / "latest.h5"
    x = np.load(project.folder / "valid.npy").reshape(301, -1).astype(float)
    odds = np.exp(x @ weights["dense_1/weight"] + weights["dense_1/bias"])
    found = predict(project, model)
    np.testing.assert_allclose(found, odds / odds.sum(1, keepdims=True), atol=1e-5)
    assert (predict(project, model, ranks=3) == found).all()
    rows = np.loadtxt(predict(project, model, "p.csv"), np.float32, delimiter=",", skiprows=1)
    assert (rows[:, 1:] == found).all() and (rows[:, 0] == found.argmax(1)).all()
    with h5py.File(predict(project, model, "p.h5")) as file:
        assert (file["probabilities"][()] == found).all() and (
            file["class"][()] == found.argmax(1)
        ).all()
        assert list(file["names"].asstr()) == list("01234")


@pytest.mark.parametrize("method", ["range", "entropy"])
def test_int8_is_a_quarter_the_size_and_predicts_nearly_alike(project, method):
    model = project.train(model=CNN, lr=0.01).folder / "latest.h5"
    result = project.call(
        "quantize", model, "--data", "train.npy", "--calibrate", method, "--out", "q.h5"
    )
    assert result.returncode == 0, result.stderr
    described = project.json("inspect", "q.h5")
    assert described["kind"] == "int8"
    assert (project.folder / "q.h5").stat().st_size < 0.3 * 4 * described["parameters"]
    error = np.abs(predict(project, "q.h5") - predict(project, model))
    assert 0 < error.mean() < 0.004
    tuned = project.train(init="q.h5", model=None, stop_after=0).folder / "latest.h5"
    assert np.abs(predict(project, tuned) - predict(project, model)).mean() < 0.004


def test_int8_computes_what_its_file_says(project):
    model = project.train(model="flatten dense(outputs)").folder / "latest.h5"
    project.call("quantize", model, "--data", "train.npy", "--samples", 20, "--out", "q.h5")
    with h5py.File(project.folder / "q.h5") as file:
        layer = {name: array[()] for name, array in file["model/dense_1"].items()}
    step, zero = layer["weight_input"]
    codes = np.clip(
        np.floor(
            np.load(project.folder / "valid.npy").reshape(301, -1) * (1 / step)
            + (zero + np.float32(0.5))
        ),
        0,
        255,
    )
    assert layer["weight"].dtype == np.int8 and codes.max() == 255
    odds = np.exp(
        (codes - zero).astype(float) @ layer["weight"] * step * layer["weight_step"] + layer["bias"]
    )
    np.testing.assert_allclose(
        predict(project, "q.h5"), odds / odds.sum(1, keepdims=True), atol=1e-5
    )


def test_init_takes_all_weights_or_all_but_the_last_layer(project):
    first = project.train()
    project.defaults |= {
        "init": first.folder / "latest.h5",
        "model": None,
        "stop_after": 0,
        "seed": 2,
    }
    assert project.train(2).digest == first.digest
    assert "no place" in project.attempt(model="flatten dense(200) dense(64)").error()
    for name in ("train", "valid"):
        np.save(
            project.folder / f"{name}-labels.npy",
            np.arange(len(np.load(project.folder / f"{name}.npy"))) % 7,
        )
    assert "--replace-last" in project.attempt().error()
    weights = project.train(replace_last=True).weights()
    assert weights["dense_3/weight"].shape == (64, 7)
    assert (weights["dense_2/weight"] == first.weights()["dense_2/weight"]).all()
    assert "[72, 200]" in project.attempt(replace_last=True, model="flatten dense(outputs)").error()


def test_kept_columns_stay_text_and_in_step(project):
    ids = ["007", "=1+1", "a,b", "Zoë", ""] * 8
    with (project.folder / "t.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [["Id", "x", "y"], *([own, i, i % 2] for i, own in enumerate(ids))]
        )
    project.defaults = {"train": "t.csv", "target": "y", "ignore": "id", "model": "dense(outputs)"}
    project.train(out="run", batch=7)
    words = ["predict", "run/latest.h5", "--data", "t.csv", "--keep-columns", "id,2", "--out"]
    for out in ("p.csv", "p.csv", "p.h5", "p.h5"):
        assert project.call(*words, out, ranks=2).returncode == 0
    header, *rows = csv.reader((project.folder / "p.csv").open(encoding="utf-8-sig"))
    assert header == ["Id", "x", "y", "p_0", "p_1"]
    assert [row[:2] for row in rows] == [
        [own.replace("=", "'="), str(i)] for i, own in enumerate(ids)
    ]
    with h5py.File(project.folder / "p.h5") as file:
        assert list(file["kept_0"].asstr()) == ids
    assert "only numbers" in project.call(*words, "p.npy").stderr
    assert 'no column "name"' in project.call(*words[:-2], "name").stderr
