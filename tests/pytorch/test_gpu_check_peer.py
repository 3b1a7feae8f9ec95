"""The parts of scripts/gpu-check that need PyTorch."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest
import torch
from launch import PROGRAM, ROOT, Project, long
from packed import check, needs_bundle, unpacked

BENCH = ROOT / "tests/bench"
sys.path.extend([str(BENCH), str(ROOT / "packaging/gpu_check")])
from peer_models import Gpt, Llama, ResNet50
from speed import llama_model


def test_the_models_have_their_published_sizes():
    with torch.device("meta"):
        models = [Gpt(768, 12, 12, 1024, 50257), ResNet50(), Llama()]
    sizes = [sum(weight.numel() for weight in model.parameters()) for model in models]
    assert sizes == [124_439_808, 25_557_032, 1_235_814_400]


def test_the_llama_is_the_one_that_lockstep_trains(tmp_path):
    np.save(tmp_path / "ids.npy", np.zeros(100, np.uint32))
    words = ["--train", "ids.npy", "--context", 8, "--vocab-size", 131]
    dry = Project(tmp_path).call("train", *words, "--model", llama_model(2, True), "--dry-run")
    size = sum(weight.numel() for weight in Llama(32, 2, 2, 1, 64, 8, 131).parameters())
    assert f"{size:,}" in dry.stdout, dry.stdout + dry.stderr


@pytest.mark.parametrize("name", ["llama", "gpt2", "resnet50"])
def test_the_peer_takes_steps(name):
    peer = [sys.executable, "-B", ROOT / "packaging/gpu_check/peer.py", name, "eager", "cpu"]
    printed = subprocess.check_output(["env", f"PYTHONPATH={BENCH}", *peer, "4", "2", "8", "1"])
    assert json.loads(printed)["step_ms"] > 0


def test_the_check_of_two_sites_holds_on_the_cpu(tmp_path):
    script = ROOT / "packaging/gpu_check/local_sites.py"
    subprocess.run([sys.executable, "-B", script, "cpu"], cwd=tmp_path, check=True)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return unpacked(PROGRAM, tmp_path_factory.mktemp("real"))


@long
@needs_bundle
def test_the_packed_check_runs_the_stages_that_need_pytorch(real, tmp_path):
    """Dynamo is off, since compiling would take minutes."""
    stages = ["llama", "hook", "sites", "compiled"]
    _, verdicts, report = check(real, tmp_path, "--device", "cpu", *stages, TORCHDYNAMO_DISABLE="1")
    assert verdicts == dict.fromkeys(["node", *stages], "ok"), report
    for mode in ("eager", "compiled"):
        assert re.search(rf"llama, PyTorch {mode} .* tokens/s.*\n.*times as fast", report), report
