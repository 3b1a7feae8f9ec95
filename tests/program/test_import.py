"""Files that the real Keras wrote; see tests/keras."""

import json
import shutil
import tarfile

import h5py
import numpy as np
import pytest
from launch import ROOT

TOLD = {
    "mlp": ["--model", "dense(9) relu layernorm dense(6,bias=false) gelu dense(outputs)"],
    "deep": ["--model", "repeat(12){dense(5) tanh} dense(outputs)", "--loss", "mse"],
    "pooled": ["--model", "conv(4,3,pad=valid) globalpool dense(3)", "--input-shape", "6x6x1"],
}


@pytest.fixture(scope="module")
def fixtures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    with tarfile.open(ROOT / "tests/keras/fixtures.tar.xz") as archive:
        archive.extractall(folder)
    return folder


@pytest.mark.parametrize("version", ["keras2", "keras3"])
@pytest.mark.parametrize("name", ["mlp", "cnn", "lstm", "deep", "pooled"])
def test_predictions_match_keras(project, fixtures, version, name):
    stem = fixtures / version / name
    files = [[f"{stem}.h5"], [f"{stem}.keras"]]
    if name in TOLD:
        files.append([f"{stem}{'.' if version == 'keras3' else '-'}weights.h5", *TOLD[name]])
    for words in files:
        for command in (
            ["import", *words, "--out", "m.h5"],
            ["predict", "m.h5", "--data", f"{stem}.npz:x", "--out", "p.npy"],
        ):
            result = project.call(*command)
            assert result.returncode == 0, result.stderr
        np.testing.assert_allclose(
            np.load(project.folder / "p.npy"), np.load(f"{stem}.npz")["y"], rtol=0, atol=1e-5
        )


@pytest.mark.parametrize("version", ["keras2", "keras3"])
def test_what_cannot_be_imported_is_refused_by_name(project, fixtures, version):
    weights = "deep.weights.h5" if version == "keras3" else "deep-weights.h5"
    for file, words, cause in (
        ("gru.h5", [], '"odd" (GRU)'),
        ("backwards.h5", [], '"odd" (LSTM): go_backwards'),
        ("elu.h5", [], '"odd" (Dense): activation="elu"'),
        ("forked.h5", [], "plain chain"),
        (weights, [], "--model"),
        (weights, ["--model", "repeat(11){dense(5)}"], "no place for the weights"),
        (weights, ["--model", "repeat(13){dense(5)}"], "has weights of [5, 2], [2]"),
        ("mlp.npz", [], "config.json is missing"),
    ):
        result = project.call("import", fixtures / version / file, *words, "--out", "m.h5")
        assert result.returncode == 2 and cause in result.stderr, result.stderr
    assert not (project.folder / "m.h5").exists()


def test_a_description_nested_without_end_is_refused(project, fixtures):
    shutil.copy(fixtures / "keras2/mlp.h5", project.folder)
    with h5py.File(project.folder / "mlp.h5", "r+") as file:
        assert json.loads(file.attrs["model_config"])
        file.attrs["model_config"] = "[" * 1_000_000
    assert "limit of 64" in project.call("import", "mlp.h5", "--out", "m.h5").stderr


def test_an_imported_lstm_fine_tunes_on_several_ranks(project, fixtures):
    project.call("import", fixtures / "keras3/lstm.keras", "--out", "m.h5")
    ids = np.random.default_rng(0).integers(0, 20, (400, 8), np.uint8)
    np.savez(project.folder / "d.npz", x=ids, y=ids[:, -1] % 2)
    project.defaults = {
        "init": "m.h5",
        "train": "d.npz:x",
        "train_labels": "d.npz:y",
        "valid_split": 0.2,
        "device": "cpu",
    }
    run = project.train(2, optimizer="adam", lr=0.05, batch=32, epochs=20)
    assert run.summary["valid"]["accuracy"] > 0.9
