"""Launches and bytes decide the time of a step on a GPU, and need none to be counted."""

from collections import Counter

import numpy as np
import pytest
from launch import ROOT
from long_contexts import OTHER_SHAPES, llama_flags
from simulated import SIMULATED, count_steps, needs_simulator, steps_in

pytestmark = needs_simulator
CHUNKS = 4  # Of the logits of 16,384 tokens, in a vocabulary of about 50,000.


def totals(step):
    assert [launch["name"] for launch in step if launch["bytes"] < 0] == [], "see traffic.h"
    launches, moved = Counter(), Counter()
    for launch in step:
        launches[launch["name"]] += launch["launches"]
        moved[launch["name"]] += launch["bytes"]
    for name, size in moved.most_common():
        print(f"{name:32}{launches[name]:5}{size / 1e9:9.2f} GB")
    print(f"{'all':32}{launches.total():5}{moved.total() / 1e9:9.2f} GB")
    return launches, moved


def test_gpt2(project):
    (step,) = count_steps(project, "gpt2", 0, "--batch", 16, "--micro-batch", 16)
    launches, moved = totals(step)
    assert launches.total() <= 500 and moved.total() <= 60e9
    assert (
        launches["cuBLASLt product"] == 3 * (4 * 12 + CHUNKS) and launches["cuDNN attention"] == 12
    )
    assert all(launch["aligned"] for launch in step)


def test_llama(project):
    (step,) = count_steps(project, "llama", 0, "--batch", 16, "--micro-batch", 16)
    launches, moved = totals(step)
    assert launches.total() <= 950 and moved.total() <= 95e9
    assert (
        launches["cuBLASLt product"] == 3 * (4 * 30 + CHUNKS) and launches["cuDNN attention"] == 30
    )
    assert all(launch["aligned"] for launch in step)


def attention_backward(step):
    """The calls of cuDNN's backward pass in a step with no fallback, and their workspace in MiB."""
    assert not {"AttentionSoftmax", "cuBLAS product"} & {launch["name"] for launch in step}
    calls = [launch for launch in step if launch["name"] == "cuDNN attention backward"]
    return len(calls), max(call["workspace"] for call in calls) >> 20


@pytest.mark.parametrize("recompute", ["none", "all"])
@pytest.mark.parametrize(("context", "most_mib"), [(2048, 272), (8192, 520), (16384, 1032)])
def test_llama_1b_stays_on_cudnn(project, context, most_mib, recompute):
    flags = llama_flags(context, 16384 // context, layers=16, hidden=8192, vocabulary=128256)
    flags += ["--recompute", recompute]
    (step,) = count_steps(project, "llama", 0, *flags)
    launches, _ = totals(step)
    assert launches.total() <= 2000
    assert attention_backward(step)[1] <= most_mib
    project.program = SIMULATED
    del project.environment["SIMULATED_LOG"]
    config = ["--config", ROOT / "examples/llama.ini", "--train", "ids.npy"]
    memory = project.json("train", *config, *flags, "--dry-run")["memory"]["device"]
    print({part: round(size / 2**30, 2) for part, size in memory.items()})
    assert memory["activations"] <= {"none": 20, "all": 5}[recompute] * 2**30


@pytest.mark.parametrize(("shape", "calls", "mib"), OTHER_SHAPES)
def test_other_long_contexts_stay_on_cudnn(project, shape, calls, mib):
    (step,) = count_steps(project, "llama", 0, *llama_flags(*shape))
    assert attention_backward(step) == (calls, mib)


def test_muon_adds_few_launches_to_gpt2(project):
    flags = ["--batch", 16, "--micro-batch", 16, "--optimizer", "muon"]
    (step,) = count_steps(project, "gpt2", 0, *flags)
    launches, _ = totals(step)
    assert launches["cuBLAS product"] == 7 * 5 * 3, "seven batches of matrices"
    assert launches.total() <= 800


def test_resnet50(project):
    (step,) = count_steps(project, "resnet50", 512, "--batch", 128)
    launches, moved = totals(step)
    assert launches.total() <= 700 and "Patches" not in launches
    assert moved["upload"] < 1.01 * 128 * 224 * 224 * 3
    # The first convolution has three channels, and its input needs no gradient.
    unaligned = [launch["name"] for launch in step if not launch["aligned"]]
    assert unaligned == ["cuDNN convolution to weights", "cuDNN convolution"]


@pytest.mark.parametrize(
    "model",
    [
        (
            "embedding(32) positions residual{layernorm attention(2)} residual{layernorm dense(64) "
            "gelu(approx=true) dense(32)} layernorm dense(outputs, bias=false, tied=true)"
        ),
        (
            "embedding(32) repeat(2){residual{rmsnorm attention(2, kv_heads=1, rope=100)} "
            "residual{rmsnorm swiglu(64)}} rmsnorm dense(outputs, bias=false, tied=true)"
        ),
        (
            "conv(8,3,bias=false) batchnorm relu maxpool(3,stride=2,pad=1) "
            "residual{conv(16,3,stride=2,bias=false) batchnorm} relu globalpool dense(outputs)"
        ),
    ],
)
def test_the_counted_bytes_are_those_that_kernels_touch(project, model):
    project.program = SIMULATED
    project.environment["SIMULATED_LOG"] = "launches.jsonl"
    data = {"valid": None, "valid_labels": None, "batch": 8}
    if model.startswith("embedding"):
        np.save(project.folder / "train.npy", np.arange(1001))
        data |= {"train_labels": None, "context": 16, "vocab_size": 1001}
    else:
        np.save(project.folder / "train.npy", np.ones((503, 8, 8, 8), np.uint8))
    project.train(model=model, device="cuda", precision="bf16", epochs=None, steps=2, **data)
    (step,) = steps_in((project.folder / "launches.jsonl").open(), 1)
    own = [launch for launch in step if not launch["name"].startswith("cu")]
    assert len(own) > 30
    for launch in own:
        assert launch["bytes"] == pytest.approx(launch["touched"], rel=0.02, abs=16), launch
