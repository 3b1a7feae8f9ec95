"""The models that scripts/gpu-check times in PyTorch are those of Lockstep's examples."""

import json
import subprocess
import sys

import pytest
import torch
from launch import ROOT

BENCH = ROOT / "tests/bench"
sys.path.append(str(BENCH))
from peer_models import Gpt, ResNet50


def test_the_models_have_their_published_sizes():
    with torch.device("meta"):
        models = [Gpt(768, 12, 12, 1024, 50257), ResNet50()]
    sizes = [sum(weight.numel() for weight in model.parameters()) for model in models]
    assert sizes == [124_439_808, 25_557_032]


@pytest.mark.parametrize("name", ["gpt2", "resnet50"])
def test_the_peer_takes_steps(name):
    peer = [sys.executable, "-B", ROOT / "packaging/gpu_check/peer.py", name, "eager", "cpu"]
    printed = subprocess.check_output(["env", f"PYTHONPATH={BENCH}", *peer, "2", "8", "1"])
    assert json.loads(printed)["step_ms"] > 0


def test_the_check_of_the_hook_holds_on_the_cpu(tmp_path):
    check = [sys.executable, "-B", ROOT / "packaging/gpu_check/two_ranks.py", "cpu", "gloo"]
    assert subprocess.run(check, cwd=tmp_path, check=False).returncode == 0
