"""Checkpoints of earlier releases; see tests/checkpoints."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from launch import ROOT, Project, Run

KINDS = ["mlp", "vote", "resnet", "table", "nnlm", "lstm", "gpt", "int8", "imported"]


def observe(project, name):
    model = f"{name}/latest.h5"
    described = project.json("inspect", model)
    is_text = described["model"].startswith("embedding")
    data = (
        "text.txt"
        if is_text
        else {"table": "houses.csv", "imported": "grey.npy"}.get(name, "x.npy")
    )
    labels = ["--labels", "y.npy"] if data.endswith(".npy") else []
    seen = {
        "digest": described["weights_digest"],
        "loss": project.json("eval", model, "--data", data, *labels)["loss"],
    }
    if is_text:
        seen["text"] = project.call("generate", model, "--length", 12).stdout
    else:
        project.call("predict", model, "--data", data, "--out", "p.npy")
        seen["predictions"] = np.load(project.folder / "p.npy").ravel().tolist()
        (project.folder / "p.npy").unlink()
    if described["kind"] == "training":
        out = project.folder / "resumed"
        out.mkdir()
        shutil.copy(project.folder / model, out)
        run = Run(project.call("train", "--config", f"{name}/run.ini", "--out", out), out)
        assert "from step 3" in run.log
        seen["losses"] = run.losses
        shutil.rmtree(out)
    return seen


@pytest.mark.parametrize("name", KINDS)
@pytest.mark.parametrize("version", [1])
def test_a_checkpoint_loads_predicts_and_resumes_as_it_did(tmp_path, version, name):
    with tarfile.open(ROOT / f"tests/checkpoints/format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path)
    seen = observe(Project(tmp_path), name)
    for key, expected in json.loads((tmp_path / name / "expected.json").read_text()).items():
        assert seen[key] == pytest.approx(expected, rel=2e-3 if name == "int8" else 1e-4), key
