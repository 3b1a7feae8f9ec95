"""Saves small models with the real Keras 3 and Keras 2, and what they predict.

It needs the packages tensorflow-cpu, keras and tf-keras, and writes fixtures.tar.xz beside itself.
"""

import tarfile
import tempfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tf_keras


def models(k: Any) -> dict[str, tuple[tuple[int, ...], list[Any]]]:
    n = k.layers
    return {
        "mlp": (
            (7,),
            [
                n.Dense(9, "relu"),
                n.Dropout(0.2),
                n.LayerNormalization(),
                n.Dense(6, "gelu", use_bias=False),
                n.Dense(4, "softmax"),
            ],
        ),
        "cnn": (
            (12, 11, 3),
            [
                n.Conv2D(5, 3, strides=2, padding="same"),
                n.BatchNormalization(),
                n.ReLU(),
                n.MaxPooling2D(2, padding="same"),
                n.Conv2D(4, (2, 3), use_bias=False, activation="tanh"),
                n.BatchNormalization(scale=False, epsilon=0.01),
                n.Conv2D(6, 5, padding="same"),
                n.AveragePooling2D((2, 1), 1, padding="same"),
                n.Flatten(),
                n.Dense(3),
                n.Activation("softmax"),
            ],
        ),
        "lstm": (
            (8,),
            [
                n.Embedding(20, 6),
                n.LSTM(5, return_sequences=True),
                n.MaxPooling1D(2),
                n.LSTM(4, use_bias=False),
                n.Dense(1, "sigmoid"),
            ],
        ),
        "deep": ((5,), [*(n.Dense(5, "tanh") for _ in range(12)), n.Dense(2)]),
        "pooled": (
            (6, 6, 1),
            [n.Conv2D(4, 3), n.GlobalAveragePooling2D(), n.Dense(3), n.Softmax()],
        ),
    }


def save_refused(k: Any, folder: Path) -> None:
    n = k.layers
    for name, layer in {
        "gru": n.GRU(2, name="odd"),
        "backwards": n.LSTM(2, go_backwards=True, name="odd"),
        "elu": n.Dense(2, "elu", name="odd"),
    }.items():
        k.Sequential([k.Input((3, 2)), layer]).save(folder / f"{name}.h5")
    start = k.Input((3,))
    k.Model(start, [n.Dense(2)(start), n.Dense(2)(start)]).save(folder / "forked.h5")


def save_all(k: Any, folder: Path) -> None:
    folder.mkdir()
    random = np.random.default_rng(0)
    for name, (shape, layers) in models(k).items():
        model = k.Sequential([k.Input(shape), *layers])
        if name == "pooled":
            model = k.Model(model.inputs[0], model.outputs[0])
        x = (
            random.integers(0, 20, (13, *shape))
            if name == "lstm"
            else random.normal(size=(13, *shape)).astype(np.float32)
        )
        if name == "mlp":  # Its files then hold an optimizer's state too.
            model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
            model.fit(x, np.arange(13) % 4, verbose=0)
        for weight in model.weights:
            values = random.normal(scale=0.5, size=weight.shape)
            weight.assign(np.abs(values) + 0.05 if "variance" in weight.name else values)
        np.savez(folder / f"{name}.npz", x=x, y=model.predict(x, verbose=0))
        model.save(folder / f"{name}.h5")
        model.save(folder / f"{name}.keras")
        model.save_weights(str(folder / f"{name}{'.weights' if k is keras else '-weights'}.h5"))
    save_refused(k, folder)
    (folder / "version").write_text(f"{k.__version__}\n")


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as scratch,
        tarfile.open(Path(__file__).with_name("fixtures.tar.xz"), "w:xz") as archive,
    ):
        for version, package in (("keras3", keras), ("keras2", tf_keras)):
            save_all(package, Path(scratch, version))
            archive.add(Path(scratch, version), version)
