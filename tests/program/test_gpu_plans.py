"""The plans of cuBLASLt and cuDNN, and the fallback path that takes over where they fail."""

import json

import h5py
import numpy as np
import pytest
from launch import Run, launcher
from simulated import SIMULATED, needs_simulator

pytestmark = needs_simulator
PLAIN = "taking the slower fallback path"


@pytest.fixture
def gpus(project):
    project.program = SIMULATED
    project.defaults |= {
        "model": "reshape(2x4x9) conv(16,3,pad=1) relu residual{conv(16,3,stride=2,pad=1)} reshape(2x16) "
        "attention(2) dense(24) gelu(approx=true) flatten dense(outputs)",
        "device": "cuda",
        "precision": "bf16",
        "epochs": None,
        "steps": 4,
        "batch": 14,
        "micro_batch": 4,
        "shards": 2,
        "valid": None,
        "valid_labels": None,
    }
    return project


def plain_ops(run):
    with h5py.File(run.folder / "latest.h5") as file:
        return json.loads(bytes(file["origin"][()]))["plain_ops"]


def test_plans_are_taken_and_match_the_cpu(gpus):
    gpus.environment["SIMULATED_LOG"] = "launches.jsonl"
    gpu, cpu = gpus.train(), gpus.train(device="cpu")
    assert PLAIN not in gpu.log and plain_ops(gpu) == []
    assert gpu.losses == pytest.approx(cpu.losses, rel=0.01)
    names = [json.loads(line)["name"] for line in (gpus.folder / "launches.jsonl").open()]
    in_training = set(names[names.index("SoftmaxLoss") :])
    assert {"cuBLASLt product", "cuDNN attention backward", "cuDNN convolution"} <= in_training
    assert not {"cuBLAS product", "Patches"} & in_training


@pytest.mark.parametrize(
    ("fault", "op", "reason"),
    [
        ("WRONG", "product", "differs from the fallback's"),
        ("WRONG", "convolution to weights", "differs from the fallback's"),
        ("WRONG", "attention backward", "differs from the fallback's"),
        ("UNSTEADY", "convolution", "changes from run to run"),
    ],
)
def test_a_bad_plan_is_never_used(gpus, fault, op, reason):
    gpus.environment["SIMULATED_MISSING"] = op
    without = gpus.train()
    del gpus.environment["SIMULATED_MISSING"]
    gpus.environment[f"SIMULATED_{fault}"] = op
    run = gpus.train()
    assert PLAIN in without.log and PLAIN in run.log and reason in run.log
    assert run.digest == without.digest
    assert plain_ops(run) and all(op in name for name in plain_ops(run))


def test_one_ranks_bad_plan_sends_all_the_plain_way(gpus):
    words = [SIMULATED, *gpus.train_words(out="run")]
    faulty = ["env", "SIMULATED_WRONG=convolution", *words]
    result = gpus.wait(gpus.start(*launcher(2)[:-1], 1, *words, ":", "-np", 1, *faulty))
    assert "on rank 1" in result.stderr and result.stderr.count(PLAIN) == 1
    planned = gpus.train()
    gpus.environment["SIMULATED_MISSING"] = "convolution"
    assert planned.digest != gpus.train().digest == Run(result, gpus.folder / "run").digest


def test_a_resumed_run_keeps_its_choice(gpus):
    gpus.train(out="planned", stop_after=2)
    gpus.environment["SIMULATED_MISSING"] = "convolution"
    straight = gpus.train()
    gpus.train(out="plain", stop_after=2)
    assert "the bits may differ" in gpus.train(out="planned").log
    del gpus.environment["SIMULATED_MISSING"]
    resumed = gpus.train(out="plain")
    assert resumed.digest == straight.digest and "may differ" not in resumed.log


def test_attention_goes_in_groups_where_its_workspace_would_be_large(gpus):
    whole = gpus.train()
    gpus.environment |= {"SIMULATED_HUNGRY": "attention backward", "SIMULATED_MEMORY": "700"}
    grouped = gpus.train()
    assert PLAIN not in grouped.log and grouped.digest == whole.digest
    gpus.environment["SIMULATED_MEMORY"] = "150"
    assert "MiB for workspaces" in gpus.attempt().error()


def test_selftest_splits_attention_as_a_long_context_would(gpus):
    gpus.environment["SIMULATED_LOG"] = "launches.jsonl"
    # Each runs three times: twice for the plan's check, and once for the comparison with the CPU.
    for split, calls, sums in [("by group", 2 * 2, 0), ("by head", 2 * 4, 2)]:
        result = gpus.call("selftest", "--only", f"attention back {split}")
        assert result.returncode == 0 and "fallback" not in result.stdout, result.stdout
        names = [json.loads(line)["name"] for line in (gpus.folder / "launches.jsonl").open()]
        assert names.count("cuDNN attention backward") == 3 * calls
        assert names.count("SumSlices") == 3 * sums


def test_cudnn_is_optional(gpus):
    gpus.environment["SIMULATED_MISSING"] = "libcudnn"
    run = gpus.train()
    assert "no cuDNN" in run.log and "cannot load libcudnn" in run.log
    assert run.losses == pytest.approx(gpus.train(device="cpu").losses, rel=0.01)


@pytest.mark.parametrize("precision", ["bf16", "tf32"])
@pytest.mark.parametrize(
    "model",
    [
        "embedding(16) dense(outputs, bias=false, tied=true)",
        "embedding(16) dense(outputs) gelu(approx=true)",
        "embedding(16) dense(131) dense(133) tanh dense(outputs)",
    ],
)
def test_padded_products_match_the_cpu_in_fp32(gpus, model, precision):
    np.save(gpus.folder / "ids.npy", np.arange(2000) * 7 % 37)
    gpus.defaults |= {"model": model, "train": "ids.npy", "train_labels": None, "context": 33}
    gpus.defaults |= {"vocab_size": 37, "batch": 8, "shards": None, "steps": 3, "lr": 1}
    gpu, cpu = gpus.train(precision=precision), gpus.train(device="cpu", precision="fp32")
    assert PLAIN not in gpu.log
    for name, values in gpu.weights().items():
        np.testing.assert_allclose(values, cpu.weights()[name], atol=0.005, err_msg=name)


def test_selftest_fails_a_wrong_plan_and_remarks_on_a_missing_one(gpus):
    gpus.environment |= {"SIMULATED_WRONG": "attention backward", "SIMULATED_MISSING": "product"}
    result = gpus.call("selftest", "--only", "fused,logits in")
    assert result.returncode == 1 and "2 checks failed" in result.stderr
    assert "ok; the fallback path is taken: cuBLASLt has no algorithm" in result.stdout
    assert gpus.call("selftest", "--only", "nothing").returncode == 2
