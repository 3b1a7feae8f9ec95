"""export --format onnx, against ONNX's checker and ONNX Runtime."""

import csv
import json
import random

import numpy as np
import onnx
import onnxruntime
import pytest
import safetensors
from launch import ROOT, Project
from PIL import Image


@pytest.fixture
def project(tmp_path):
    project = Project(tmp_path)
    project.defaults = {"steps": 4, "batch": 8, "lr": 0.02, "device": "cpu"}
    return project


def session_of(project, run):
    result = project.call("export", run.folder / "latest.h5", "--format", "onnx", "--out", "m.onnx")
    assert result.returncode == 0, result.stderr
    onnx.checker.check_model(project.folder / "m.onnx", full_check=True)
    return onnxruntime.InferenceSession(project.folder / "m.onnx")


def predictions(project, run, data, *flags):
    result = project.call("predict", run.folder / "latest.h5", "--data", data, *flags)
    assert result.returncode == 0, result.stderr
    header, *rows = csv.reader(result.stdout.splitlines())
    texts = sum(name in ("file", "class", "kind") for name in header)
    return np.array([row[texts:] for row in rows], float), [row[texts - 1] for row in rows]


def check(project, run, data, samples, *flags):
    outputs = session_of(project, run).run(None, {"input": samples})
    numbers, classes = predictions(project, run, data, *flags)
    assert outputs[0] == pytest.approx(numbers, rel=1e-5, abs=1e-5)
    assert len(outputs) == 1 or list(outputs[1]) == classes


def random_model(chance):
    def pointwise():
        return chance.choice(
            ["relu", "tanh", "sigmoid", "gelu", "gelu(approx=true)", "leaky_relu(0.2)", "batchnorm"]
            + ["rescale(-2, 0.5)", "dropout(0.3)", "layernorm", "rmsnorm(eps=0.1)", "dense(6)"]
        )

    def spatial():
        size = chance.choice(["1", "2", "3", "2x3"])
        window = f"{size}, stride={chance.choice(['1', '2', '1x2'])}"
        pad = chance.choice(["same", "valid", "0" if size == "1" else "1"])
        kind = chance.choice(["conv(5, ", "conv(4, ", "maxpool(", "avgpool("])
        return f"zeropad(1,1,2,1) {kind}{window}, pad={pad})"

    def sequential():
        return chance.choice(
            ["lstm(6)", "swiglu(5)", "geglu(5, bias=true)", "positions(max=999)"]
            + ["attention(2, head_size=4, causal=false)", "attention(4, kv_heads=2, head_size=2)"]
            + ["attention(1, window=3)"]
        )

    image = f"conv(4,3) {pointwise()} {spatial()} {pointwise()} {spatial()}"
    block = f"residual{{conv(6,1,stride=2) {pointwise()}}}"
    sequence = f"flatten dense(30) reshape(5x6) {sequential()} residual{{{sequential()}}}"
    end = chance.choice(["flatten", "globalpool", "globalpool(max=true)"])
    tail = chance.choice([end, f"{sequence} {end}", f"{sequence} lstm(3, last=true)"])
    return f"{image} {block} {tail} dense(outputs)"


@pytest.mark.parametrize("seed", range(30))
def test_a_random_model_gives_what_predict_does(project, seed):
    chance, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = chance.choice([(9, 8), (9, 8, 3), (2, 9, 8)])
    x = numbers.integers(0, 256, (12, *shape), np.uint8)
    x = x if seed % 2 else (x / 50).astype(np.float32)
    loss = chance.choice(["softmax", "mse", "logistic"])
    np.save(project.folder / "x.npy", x)
    np.save(project.folder / "y.npy", np.arange(12) % 3 if loss == "softmax" else np.eye(12, 2))
    run = project.train(
        train="x.npy",
        train_labels="y.npy",
        model=random_model(chance),
        loss=loss,
        normalize=chance.choice([True, None]),
        crop=chance.choice([None, "6x7"]),
        precision=chance.choice(["fp32", "bf16"]),
    )
    check(project, run, "x.npy", x)


def test_ids_go_through_their_embedding(project):
    x = np.random.default_rng(0).integers(0, 9, (12, 5))
    np.save(project.folder / "x.npy", x)
    np.save(project.folder / "y.npy", x[:, 0] % 2)
    project.defaults |= {"train": "x.npy", "train_labels": "y.npy"}
    model = "embedding(4, tokens=9) attention(2) dense(9, tied=true) globalpool dense(outputs)"
    check(project, project.train(model=model), "x.npy", x)
    run = project.train(model=model.replace("(2)", "(2, rope=100)"))
    result = project.call("export", run.folder / "latest.h5", "--format", "onnx", "--out", "m.onnx")
    assert "the layer attention_1/rotary cannot be exported" in result.stderr
    result = project.call("export", run.folder / "latest.h5", "--format", "onnx", "--out", "x.npy")
    assert result.returncode == 2 and np.load(project.folder / "x.npy").shape == x.shape


def test_a_table_keeps_its_scaling_its_categories_and_its_units(project):
    run = project.train(config=ROOT / "examples/regression.ini", lr=None, steps=50, batch=None)
    with open(ROOT / "examples/houses.csv") as file:
        rows = list(csv.DictReader(file))
    rows[0]["area"], rows[1]["district"], rows[2]["district"] = "", "", "elsewhere"
    with open(project.folder / "new.csv", "w") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(rows)
    card = session_of(project, run).get_modelmeta().custom_metadata_map
    names = [column["name"] for column in json.loads(card["columns"])["features"]]
    cells = np.array([[row[name] for name in names] for row in rows])
    check(project, run, "new.csv", cells, "--missing", "fill")


@pytest.mark.parametrize("loss", ["softmax", "logistic"])
def test_a_table_of_numbers_gives_its_class_names_and_safetensors_tells_of_them(project, loss):
    x = np.random.default_rng(0).normal(size=(40, 2)).round(3) + [0, 1.7e9]
    lines = [f"{a},{b},{'high' if a > 0 else 'low'}" for a, b in x]
    (project.folder / "t.csv").write_text("\n".join(["size,time,kind", *lines]))
    run = project.train(
        train="t.csv", target="kind", model="dense(4) tanh dense(outputs)", loss=loss
    )
    check(project, run, "t.csv", x)
    project.call(
        "export", run.folder / "latest.h5", "--format", "safetensors", "--out", "m.safetensors"
    )
    with safetensors.safe_open(project.folder / "m.safetensors", "np") as file:
        card, w = file.metadata(), {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    columns = json.loads(card["columns"])["features"]
    scaled = (x - [one["mean"] for one in columns]) / [one["deviation"] for one in columns]
    logits = np.tanh(scaled @ w["dense_1.weight"] + w["dense_1.bias"]) @ w["dense_2.weight"]
    logits = logits + w["dense_2.bias"]
    best = logits.argmax(1) if loss == "softmax" else (logits[:, 0] > 0).astype(int)
    assert [json.loads(card["classes"])[i] for i in best] == predictions(project, run, "t.csv")[1]


def test_a_date_as_text_fails_and_is_not_taken_for_its_year(project):
    lines = [f"2024-06-{day:02},{'ab'[day % 2]},{day % 3}" for day in range(1, 29)]
    (project.folder / "t.csv").write_text("\n".join(["when,place,kind", *lines]))
    run = project.train(train="t.csv", target="kind", model="dense(outputs)")
    cells = [[str(1717200000 + 86400 * (day - 1)), "ab"[day % 2]] for day in range(1, 29)]
    check(project, run, "t.csv", np.array(cells))
    with pytest.raises(Exception, match="a date must be given in seconds"):
        session_of(project, run).run(None, {"input": np.array([["2024-06-01", "a"]])})


@pytest.mark.parametrize("size", [(12, 10), (31, 57), (40, 13), (5, 7)])
def test_pictures_of_any_size_are_scaled_as_predict_does(project, size):
    pictures = np.random.default_rng(0).integers(0, 256, (6, *size, 3), np.uint8)
    for number, pixels in enumerate(pictures):
        path = project.folder / f"photos/{'cat' if number < 3 else 'dog'}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path)
    run = project.train(
        train="photos",
        crop="12x10",
        random_resized_crop=size[0] > 35 or None,
        normalize=True,
        model="conv(4,3) relu flatten dense(outputs)",
    )
    check(project, run, "photos", pictures)
