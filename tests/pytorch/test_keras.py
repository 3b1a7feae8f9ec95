"""Models that Keras makes on the spot, on PyTorch."""

import importlib
import os

import numpy as np
import pytest
import torch
from launch import Project

os.environ["KERAS_BACKEND"] = "torch"
keras = importlib.import_module("keras")  # It reads that variable as it loads.
layers = keras.layers


def blocks_in_2d():
    start = keras.Input((9, 8, 3))
    x = layers.Conv2D(4, 3)(layers.ZeroPadding2D(((1, 2), (0, 3)))(start))
    x = layers.MaxPooling2D(2)(layers.ZeroPadding2D(1)(x))  # Zeros win over negative values.
    beside = layers.Conv2D(6, 1, strides=2)(x)
    inner = layers.Conv2D(6, 3, strides=2, padding="same", activation="tanh")(x)
    inner = layers.Add()([inner, layers.Conv2D(6, 1)(inner)])
    x = layers.Add()([beside, layers.Conv2D(6, 1)(inner)])
    return keras.Model(start, layers.Dense(3, "softmax")(layers.Flatten()(x)))


def blocks_in_1d():
    start = keras.Input((12, 2))
    x = layers.Conv1D(4, 3, strides=2, padding="same")(layers.ZeroPadding1D((2, 1))(start))
    x = layers.Add()([x, layers.Conv1D(4, 3, padding="causal", activation="relu")(x)])
    branch = layers.Conv1D(5, 2, padding="same")(layers.Conv1D(3, 1, activation="tanh")(x))
    x = layers.Add()([branch, layers.Conv1D(5, 2, padding="causal")(x)])
    return keras.Model(start, layers.Dense(3, "softmax")(layers.GlobalAveragePooling1D()(x)))


def predictions(project, *words):
    for command in (
        ["import", *words, "--out", "m.h5"],
        ["predict", "m.h5", "--data", "x.npy", "--out", "p.npy"],
    ):
        result = project.call(*command)
        assert result.returncode == 0, result.stderr
    return np.load(project.folder / "p.npy")


def samples_for(model, folder, count):
    x = np.random.default_rng(0).normal(size=(count, *model.input_shape[1:])).astype(np.float32)
    np.save(folder / "x.npy", x)
    return x


@pytest.mark.parametrize("make", [blocks_in_1d, blocks_in_2d])
def test_blocks_predict_and_learn_as_in_keras(tmp_path, make):
    keras.utils.set_random_seed(1)
    project, model = Project(tmp_path), make()
    x, y = samples_for(model, tmp_path, 7), np.arange(7) % 3
    np.save(tmp_path / "y.npy", y)
    (tmp_path / "a.json").write_text(model.to_json())
    model.save_weights(tmp_path / "a.weights.h5")
    for name in ("b.keras", "c.h5"):
        model.save(tmp_path / name)
    for words in (["a.json"], ["a.json", "--weights", "c.h5"], ["c.h5"], ["b.keras"]):
        assert predictions(project, *words) == pytest.approx(model.predict(x, verbose=0), abs=1e-5)
    project.defaults = {"init": "m.h5", "train": "x.npy", "train_labels": "y.npy", "device": "cpu"}
    run = project.train(lr=0.1, steps=4, batch=7)
    model.compile(keras.optimizers.SGD(0.1), "sparse_categorical_crossentropy")
    assert run.losses == pytest.approx(
        model.fit(x, y, epochs=4, verbose=0).history["loss"], abs=1e-4
    )


def test_resnet50_agrees(tmp_path):
    keras.utils.set_random_seed(1)
    model = keras.applications.ResNet50(weights=None)
    x = samples_for(model, tmp_path, 2)
    for layer in model.layers:  # Statistics that fit, or every class would get the same chance.
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.0
    with torch.no_grad():
        model(x, training=True)
    for layer in model.layers:
        if isinstance(layer, layers.BatchNormalization):
            layer.momentum = 0.99
    model.save(tmp_path / "resnet50.keras")
    theirs = model.predict(x, verbose=0)
    assert theirs.max() > 3 * theirs.mean()
    ours = predictions(Project(tmp_path), "resnet50.keras")
    assert np.abs(ours - theirs).max() < 1e-4 and np.abs(np.log(ours / theirs)).max() < 5e-3


def test_other_graphs_are_refused_by_name(tmp_path):
    start = keras.Input((4,))
    a = layers.Dense(4)(start)
    b = layers.Dense(4, name="b")(a)
    ends = {
        "overlap": layers.Add()([layers.Add()([b, start]), a]),
        '"three" (Add): it takes 3 inputs': layers.Add(name="three")([start, a, b]),
        "only equal shapes": layers.Add()([a, layers.Dense(1)(a)]),
    }
    for cause, end in ends.items():
        keras.Model(start, end).save(tmp_path / "m.keras")
        result = Project(tmp_path).call("import", "m.keras", "--out", "m.h5")
        assert result.returncode == 2 and cause in result.stderr, result.stderr


def test_bytes_rescaling_and_leaky_relu_predict_and_learn_as_in_keras(tmp_path):
    keras.utils.set_random_seed(2)
    stack = [layers.Rescaling(1 / 127.5, -1), layers.Dense(6), layers.LeakyReLU(0.15)]
    stack += [
        layers.BatchNormalization(trainable=False),
        layers.Dense(5, "leaky_relu", trainable=False),
    ]
    stack += [layers.Dense(5), layers.ReLU(negative_slope=0.4), layers.Dense(3, "softmax")]
    project, model = Project(tmp_path), keras.Sequential([keras.Input((4,)), *stack])
    x, y = np.random.default_rng(0).integers(256, size=(9, 4), dtype="u1"), np.arange(9) % 3
    np.save(tmp_path / "x.npy", x)
    np.save(tmp_path / "y.npy", y)
    model.save(tmp_path / "m.keras")
    divided = predictions(project, "m.keras", "--divide-bytes")
    assert divided == pytest.approx(model.predict(x / 255, verbose=0), abs=1e-5)
    assert predictions(project, "m.keras") == pytest.approx(model.predict(x, verbose=0), abs=1e-5)
    project.defaults = {"init": "m.h5", "train": "x.npy", "train_labels": "y.npy", "device": "cpu"}
    model.compile(keras.optimizers.SGD(0.3), "sparse_categorical_crossentropy")
    assert project.train(lr=0.3, steps=5).losses == pytest.approx(
        model.fit(x, y, epochs=5, verbose=0).history["loss"], abs=1e-4
    )


CHANGES_OF_OUTPUTS = {
    "training": lambda x: layers.Dropout(0.5)(x, training=True),
    "dtype": lambda x: layers.Dense(2, dtype="mixed_bfloat16")(x),
    "threshold": lambda x: layers.ReLU(threshold=0.5)(x),
    "max_value": lambda x: layers.ReLU(max_value=6)(x),
    "one scale": lambda x: layers.Rescaling([1, 2, 3])(x),
}


@pytest.mark.parametrize("cause", CHANGES_OF_OUTPUTS)
def test_a_setting_that_is_not_obeyed_is_refused(tmp_path, cause):
    start = keras.Input((4,))
    model = keras.Model(start, CHANGES_OF_OUTPUTS[cause](layers.Dense(3)(start)))
    for name in ("m.keras", "m.h5"):
        model.save(tmp_path / name)
        done = Project(tmp_path).call("import", name, "--out", "ours.h5")
        assert done.returncode == 2 and cause in done.stderr
