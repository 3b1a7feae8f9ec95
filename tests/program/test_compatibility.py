"""Checkpoints of earlier releases; see tests/checkpoints."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from launch import MULTIPLIES_BF16, ROOT, Project, Run

KINDS = {
    1: ["mlp", "vote", "resnet", "table", "nnlm", "lstm", "gpt", "int8", "imported"],
    2: ["llama", "frozen", "local", "dates", "pictures", "imported"],
}
DATA = {"table": "houses.csv", "imported": "grey.npy", "dates": "dated.csv", "pictures": "photos"}


def observe(project, name):
    model = f"{name}/latest.h5"
    described = project.json("inspect", model)
    is_text = described["model"].startswith("embedding")
    data = "text.txt" if is_text else DATA.get(name, "x.npy")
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
        shutil.copytree(project.folder / name, out)
        run = Run(project.call("train", "--config", f"{name}/run.ini", "--out", out), out)
        assert f"from step {described['step']}" in run.log and "must start" not in run.log
        seen["losses"] = run.losses
        seen["final loss"] = project.json("eval", out / "latest.h5", "--data", data, *labels)[
            "loss"
        ]
        shutil.rmtree(out)
    return seen


@pytest.mark.parametrize(("version", "name"), [(v, name) for v in KINDS for name in KINDS[v]])
def test_a_checkpoint_loads_predicts_and_resumes_as_it_did(tmp_path, version, name):
    with tarfile.open(ROOT / f"tests/checkpoints/format-{version}.tar.xz") as archive:
        archive.extractall(tmp_path)
    seen = observe(Project(tmp_path), name)
    # Muon iterates in bf16 on a CPU that multiplies it, and the archive comes from one that does not.
    tolerance = {"int8": 2e-3, "local": 1e-2 if MULTIPLIES_BF16 else 1e-4}.get(name, 1e-4)
    for key, expected in json.loads((tmp_path / name / "expected.json").read_text()).items():
        # Workers count by their samples, and format 2 counted them alike. An epoch's short batch
        # makes them differ in the last two averages, which only the final weights contain.
        is_reweighted = (name, key) == ("local", "final loss")
        assert seen[key] == pytest.approx(expected, rel=tolerance + 1e-3 * is_reweighted), key


def old_readings(folder, name):
    with tarfile.open(ROOT / "tests/checkpoints/as-stored.tar.xz") as archive:
        archive.extractall(folder)
    return Project(folder), json.loads((folder / name / "expected.json").read_text())


@pytest.mark.parametrize("name", ["table", "packed", "planes", "lines"])
def test_a_run_keeps_the_reading_that_it_was_trained_with_in_todays_format(tmp_path, name):
    project, expected = old_readings(tmp_path, name)
    scored = project.json("eval", f"{name}/latest.h5", *expected["eval"])
    assert scored["loss"] == pytest.approx(expected["loss"], rel=1e-4)
    for flags in (["--stop-after", 4], []):
        run = Run(project.call("train", *expected["train"], "--out", name, *flags), tmp_path / name)
        assert run.status == 0, run.log
    assert run.losses == pytest.approx(expected["losses"], rel=1e-4)
    saved = project.json("inspect", f"{name}/latest.h5")
    assert saved["format_version"] == 3 and "as_stored" not in saved["data"]


@pytest.mark.parametrize(
    ("name", "finding"), [("packed", "never written"), ("lines", "JSON Lines")]
)
def test_a_new_run_does_not_inherit_an_old_reading(tmp_path, name, finding):
    project, expected = old_readings(tmp_path, name)
    result = project.call("train", *expected["train"], "--init", f"{name}/latest.h5", "--dry-run")
    assert finding in result.stdout + result.stderr


@pytest.mark.parametrize("codec", ["2bit", "sparse"])
def test_a_store_replays_to_the_same_bits_on_any_machine(tmp_path, codec):
    with tarfile.open(ROOT / "tests/checkpoints/store-1.tar.xz") as archive:
        archive.extractall(tmp_path)
    result = Project(tmp_path).call("replay", codec, "--out", "model.h5")
    assert (tmp_path / f"{codec}.digest").read_text() in result.stdout, result.stderr
