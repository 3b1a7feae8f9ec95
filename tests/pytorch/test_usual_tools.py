"""Default settings and random files, beside scikit-learn, pandas and netCDF4."""

import json
import unicodedata
import warnings

import h5py
import netCDF4
import numpy as np
import pandas as pd
import pytest
from launch import Project
from PIL import Image
from sklearn import datasets, model_selection, neural_network, pipeline, preprocessing


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.defaults = {"device": "cpu", "threads": 1, "model": "dense(100) relu dense(outputs)"}
    return project


def their_score(estimator, x, y, test_x, test_y):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # It seldom converges in its default number of epochs.
        model = pipeline.make_pipeline(preprocessing.StandardScaler(), estimator(random_state=0))
        return model.fit(x, y).score(test_x, test_y)


@pytest.mark.parametrize("name", ["digits", "wine", "breast_cancer", "iris", "friedman"])
def test_defaults_learn_a_table_as_scikit_learn_s_do(project, name):
    regresses = name == "friedman"
    data = (
        datasets.make_friedman1(1000, noise=1, random_state=0)
        if regresses
        else getattr(datasets, f"load_{name}")(return_X_y=True)
    )
    x, test_x, y, test_y = model_selection.train_test_split(*data, random_state=0)
    for file, features, target in (("t.csv", x, y), ("test.csv", test_x, test_y)):
        pd.DataFrame(features).add_prefix("x").assign(y=target).to_csv(project.folder / file)
    run = project.train(
        train="t.csv", test="test.csv", target="y", loss="mse" if regresses else None
    )
    scores = run.summary["test"]
    ours = 1 - scores["rmse"] ** 2 / test_y.var() if regresses else scores["accuracy"]
    estimator = neural_network.MLPRegressor if regresses else neural_network.MLPClassifier
    theirs = their_score(estimator, x, y, test_x, test_y)
    print(f"{name}: {ours:.3f} against {theirs:.3f}")
    assert ours > theirs - 0.03


def test_defaults_learn_a_small_folder_of_pictures(project):
    x, y = (part[:600] for part in datasets.load_digits(return_X_y=True))
    for number, (pixels, label) in enumerate(zip(x, y, strict=True)):
        path = project.folder / f"{'train' if number % 4 else 'test'}/{label}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(15 * pixels.reshape(8, 8).astype("u1")).save(path)
    run = project.train(train="train", test="test", model="flatten dense(100) relu dense(outputs)")
    trains = np.arange(600) % 4 > 0
    theirs = their_score(neural_network.MLPClassifier, x[trains], y[trains], x[~trains], y[~trains])
    assert run.summary["test"]["accuracy"] > theirs - 0.03


@pytest.mark.parametrize("seed", range(12))
def test_a_random_table_has_the_columns_that_pandas_finds(project, seed):
    random = np.random.default_rng(seed)
    names = [*random.choice(["t", "T", "größe", "a b"], 3), "code", "y"]
    words = [
        "3.1",
        "3.10",
        "03",
        "é",
        unicodedata.normalize("NFD", "é"),
        "a,b",
        'say "x"',
        "1e3",
        "1000",
    ]
    columns = [*random.normal(size=(3, 40)).round(3), random.choice(words, 40), np.arange(40) % 2]
    options = {
        "sep": str(random.choice([",", ";", "\t"])),
        "encoding": str(random.choice(["utf-8", "utf-8-sig", "utf-16"])),
    }
    options["decimal"] = "," if options["sep"] == ";" else "."
    frame = pd.DataFrame(dict(enumerate(columns))).set_axis(names, axis=1)
    frame.to_csv(
        project.folder / "t.csv", index_label=False, index=seed % 3 == 0, **options
    )  # As R does.
    theirs = pd.read_csv(project.folder / "t.csv", dtype={"code": str}, **options)
    run = project.train(train="t.csv", target="y", categorical="code", steps=1)
    with h5py.File(run.folder / "best.h5") as file:
        *numbers, code = json.loads(file["columns"][()])["features"]
    assert [column["name"] for column in numbers] == list(theirs.columns[:3])
    assert [column["mean"] for column in numbers] == pytest.approx(
        list(theirs.iloc[:, :3].mean()), abs=1e-6
    )
    assert set(code["categories"]) == set(theirs["code"].str.normalize("NFC"))


@pytest.mark.parametrize("seed", range(24))
def test_netcdf_values_are_missing_exactly_where_netcdf4_masks_them(project, seed):
    random = np.random.default_rng(seed)
    kind = np.dtype(random.choice(["f4", "f8", "i2", "i4"]))
    marks = [
        {},
        {"valid_range": [-50, 50]},
        {"valid_min": -50},
        {"valid_max": 50},
        {"missing_value": [-99, 99]},
    ]
    stored = random.integers(-50, 51, (20, 3)).astype(kind)
    stored[3, 1] = random.choice([0, -99, 99, netCDF4.default_fillvals[kind.str[1:]]])
    with netCDF4.Dataset(project.folder / "x.nc", "w") as file:
        axes = [
            file.createDimension(name, size) for name, size in zip("nm", stored.shape, strict=True)
        ]
        x = file.createVariable("x", kind, axes, zlib=seed % 2 == 0)
        x[:] = stored
        x.setncatts({name: np.array(value, kind) for name, value in marks[seed % 5].items()})
        x.setncatts({"scale_factor": 0.25, "add_offset": 0.125})
    with netCDF4.Dataset(project.folder / "x.nc") as file:
        theirs = file["x"][:]
    np.savez(project.folder / "d", x=theirs.data, y=np.arange(20) % 2)
    project.defaults |= {"train_labels": "d.npz:y", "steps": 1}
    if np.ma.is_masked(theirs):
        assert "sample 3" in project.attempt(train="x.nc:/x").error()
    else:
        assert project.train(train="x.nc:/x").digest == project.train(train="d.npz:x").digest
