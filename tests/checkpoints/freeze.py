"""Writes an archive of small checkpoints in the built program's format."""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from launch import ROOT, Project
from test_compatibility import observe

IMAGES = "train = ../x.npy\ntrain-labels = ../y.npy\n"
TEXT = "train = ../text.txt\ncontext = 4\n"
CONFIGS = {
    "mlp": IMAGES + "model = flatten dense(9) gelu dropout(0.2) dense(outputs)\nmomentum = 0.9",
    "vote": IMAGES + "model = flatten dense(outputs)\noptimizer = lion\ncodec = vote\nshards = 2",
    "resnet": IMAGES + "crop = 5\nflip = true\nnormalize = true\nlabel-smoothing = 0.1\n"
    "model = conv(3,3) tanh residual{conv(4,3,stride=2) batchnorm} avgpool(2) maxpool(1) globalpool dense(outputs)",
    "table": "train = ../houses.csv\ntarget = price,rent\nloss = mse\nmodel = dense(5) sigmoid dense(outputs)",
    "nnlm": TEXT + "model = embedding(3) flatten softmax_tree(branching=3)\noptimizer = adagrad",
    "lstm": TEXT
    + "model = embedding(3) lstm(4) softmax_forest(branching=3,gate=2)\noptimizer = adam",
    "gpt": TEXT + "optimizer = adamw\nepsilon = 1e-4\n"
    "model = embedding(4) positions residual{layernorm attention(2)} dense(outputs,tied=true)",
}


def freeze(folder: Path) -> int:
    project = Project(folder)
    random = np.random.default_rng(0)
    np.save(folder / "x.npy", random.integers(0, 256, (20, 6, 6, 2), np.uint8))
    np.save(folder / "y.npy", np.arange(20) % 3)
    (folder / "text.txt").write_text("one two three four five six\nseven two one\n" * 12)
    houses = (ROOT / "examples/houses.csv").read_text().splitlines(keepends=True)
    (folder / "houses.csv").write_text("".join(houses[:21]))
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "run.ini").write_text(f"{config}\nbatch = 6\nsteps = 6\nlr = 0.05\n")
        project.call("train", "--config", f"{name}/run.ini", "--stop-after", 3, "--out", "run")
        shutil.copy(folder / "run/latest.h5", folder / name)
        shutil.rmtree(folder / "run")
    with tarfile.open(ROOT / "tests/keras/fixtures.tar.xz") as archive:
        archive.extract("keras3/pooled.keras", folder)
    for name in ("int8", "imported"):
        (folder / name).mkdir()
    project.call("quantize", "resnet/latest.h5", "--data", "x.npy", "--out", "int8/latest.h5")
    project.call("import", "keras3/pooled.keras", "--out", "imported/latest.h5")
    shutil.rmtree(folder / "keras3")
    np.save(folder / "grey.npy", np.load(folder / "x.npy")[..., 0])
    for name in [*CONFIGS, "int8", "imported"]:
        (folder / name / "expected.json").write_text(json.dumps(observe(project, name)))
    return int(project.json("inspect", "mlp/latest.h5")["format_version"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        version = freeze(Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz"), "x:xz") as out:
            out.add(scratch, ".")
