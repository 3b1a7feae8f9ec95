"""The whole program on simulated GPUs."""

import json
import os
import re

import h5py
import numpy as np
import pytest
from launch import PROGRAM, Run, launcher, long
from simulated import SIMULATED, needs_simulator

pytestmark = needs_simulator


@pytest.fixture
def gpus(project):
    project.program = SIMULATED
    project.defaults |= {"device": "cuda", "epochs": None, "steps": 12}
    project.defaults["model"] = "flatten dense(90) gelu dropout(0.2) dense(64) tanh dense(outputs)"
    return project


@pytest.mark.parametrize(
    ("ranks", "settings"),
    [
        (1, {"micro_batch": 25}),
        (2, {"allreduce": "ring"}),
        (2, {"allreduce": "native"}),
        (3, {"allreduce": "tree", "transport": "mpi"}),
        ("aabb", {"optimizer": "adamw", "lr": 0.002, "clip_norm": 1}),
        ("abaa", {"transport": "mpi"}),
    ],
)
def test_gpus_match_the_cpu(gpus, ranks, settings):
    gpu = gpus.train(ranks, codec="fp32", **settings)
    cpu = gpus.train(ranks, codec="fp32", device="cpu", **settings)
    assert gpu.losses == pytest.approx(cpu.losses, rel=1e-4)
    assert gpu.summary["valid"] == pytest.approx(cpu.summary["valid"], rel=1e-4)
    for name, values in gpu.weights().items():
        np.testing.assert_allclose(values, cpu.weights()[name], atol=1e-4)


@pytest.mark.parametrize("codec", ["fp32", "fp16", "1bit"])
def test_shards_give_the_same_bits_on_any_gpus(gpus, codec):
    gpus.defaults |= {"codec": codec, "shards": 4}
    gpus.train("aabb", out="moved", stop_after=10, allreduce="tree")
    runs = [gpus.train(1), gpus.train(2, transport="mpi"), gpus.train("aabb", allreduce="ring")]
    assert {run.digest for run in runs} == {gpus.train(3, out="moved").digest}


def test_two_nodes_repeat_resume_and_learn(gpus):
    gpus.environment["SIMULATED_NVLINK"] = "2"
    straight = gpus.train("aabb", codec="1bit")
    assert re.search(r"by hierarchical \(NVLink.*over NCCL", straight.log)
    assert len(set(re.findall("GPU-[-0-9a-f]{36}", straight.log))) == 4
    gpus.train("aabb", codec="1bit", out="paused", stop_after=10)
    assert gpus.train("aabb", codec="1bit", out="paused").digest == straight.digest
    assert straight.summary["valid"]["accuracy"] > 0.9


@pytest.mark.parametrize(
    ("ranks", "joined", "chosen"), [("aabb", 1, "direct"), (4, 2, "direct"), (4, 4, "hierarchical")]
)
def test_auto_drops_the_codec_only_where_nvlink_joins_all(gpus, ranks, joined, chosen):
    gpus.environment["SIMULATED_NVLINK"] = str(joined)
    assert gpus.train(ranks, codec="1bit", steps=1).summary["allreduce"] == chosen


def test_a_scaled_loss_is_kept_from_bare_halves(gpus):
    assert "bf16" in gpus.attempt(2, allreduce="native", codec="fp16", precision="fp16").error()


def test_a_vote_on_gpus_repeats_and_resumes(gpus):
    gpus.defaults |= {"codec": "vote", "optimizer": "signum", "lr": 0.003, "shards": 3}
    gpus.train(2, out="paused", stop_after=5)
    assert gpus.train(3, out="paused").digest == gpus.train(1).digest


def test_a_trace_has_the_streams_of_a_gpu(gpus):
    gpus.train(2, trace="trace.json")
    events = json.loads((gpus.folder / "trace.json").read_text())["traceEvents"]
    tracks = {event["name"]: event["tid"] for event in events if event["ph"] == "X"}
    assert tracks["step"] == 0 < tracks["dense_1 forward"] != tracks["encode"] > 0


def test_bench_stands_beside_nccl(gpus):
    results = gpus.json("bench", "--sizes", "8KiB", "--time", "0.001s", ranks=2)["results"]
    assert [r["codec"] for r in results if r["allreduce"] == "ncclAllReduce"] == ["fp32", "fp16"]


@pytest.mark.parametrize("codec", ["fp16", "bf16"])
def test_nccl_sums_halves(gpus, codec):
    exact = gpus.train(2, codec="fp32")
    halves = gpus.train(2, codec=codec, allreduce="native")
    assert halves.losses == pytest.approx(exact.losses, rel=0.01) and halves.digest != exact.digest


@pytest.mark.parametrize("precision", ["tf32", "bf16", "fp16"])
def test_precisions_round_and_resume(gpus, precision):
    exact, rounded = gpus.train(2), gpus.train(2, precision=precision)
    assert rounded.losses == pytest.approx(exact.losses, rel=0.02)
    assert rounded.digest != exact.digest
    gpus.train(2, precision=precision, out="paused", stop_after=5)
    assert gpus.train(2, precision=precision, out="paused").digest == rounded.digest


def test_a_checkpoint_moves_between_devices(gpus):
    gpus.train(2, out="run", stop_after=5)
    moved = gpus.train(2, out="run", device="cpu")
    assert "written on Simulated GPU" in moved.log
    words = ["eval", "run/latest.h5", "--data", "valid.npy", "--labels", "valid-labels.npy"]
    assert gpus.json(*words, ranks=2) == pytest.approx(moved.summary["valid"], rel=1e-5)


def test_each_rank_may_see_only_its_own_gpu(gpus):
    words = [SIMULATED, *gpus.train_words(out="run", device="auto")]
    own = [["env", f"CUDA_VISIBLE_DEVICES={number}", *words] for number in (3, 1, "")]
    good = gpus.wait(gpus.start(*launcher(2)[:-1], 1, *own[0], ":", "-np", 1, *own[1]))
    assert good.returncode == 0 and "over NCCL" in good.stderr, good.stderr
    lost = gpus.wait(gpus.start(*launcher(2)[:-1], 1, *own[0], ":", "-np", 1, *own[2]))
    assert "found no GPU: on rank 1" in Run(lost, None).error()


def test_sharing_a_gpu_must_be_asked_for(gpus):
    gpus.environment["SIMULATED_GPUS"] = "2"
    assert re.search("rank 0 .* and rank 2 .* would share GPU-", gpus.attempt(3).error())
    assert "through pinned host memory" in gpus.train(3, share_gpus=True).log


def test_ranks_that_pose_as_two_hosts_share_a_gpu_through_nccl(gpus):
    gpus.environment["SIMULATED_GPUS"] = "1"
    first, second = (
        ["env", f"NCCL_HOSTID={host}", SIMULATED, *gpus.train_words(out="run", steps=1)]
        for host in "ab"
    )
    result = gpus.wait(gpus.start(*launcher(2)[:-1], 1, *first, ":", "-np", 1, *second))
    assert result.returncode == 0 and "over NCCL" in result.stderr, result.stderr


@pytest.mark.parametrize("allreduce", ["ring", "native"])
def test_nccl_may_be_told_not_to_block(gpus, allreduce):
    gpus.defaults |= {"allreduce": allreduce, "steps": 3}
    blocking = gpus.train(2)
    gpus.environment["NCCL_COMM_BLOCKING"] = "0"
    assert gpus.train(2).digest == blocking.digest


def test_bench_sees_the_first_of_its_communicators_fail(gpus):
    gpus.environment["SIMULATED_NCCL_FAILS"] = "2"
    result = gpus.call("bench", "--sizes", "8KiB", "--timeout", 20, ranks=2)
    assert result.returncode == 1 and "network error" in result.stderr, result.stderr


def test_one_core_for_a_gpu_gets_a_warning(gpus):
    core = min(os.sched_getaffinity(0))
    result = gpus.wait(
        gpus.start("taskset", "-c", core, SIMULATED, *gpus.train_words(out="run", steps=1))
    )
    assert "bound to one core" in result.stderr


@pytest.mark.parametrize("stored", ["plain", "fortran", "compressed"])
def test_bytes_that_other_threads_read_give_the_bits_of_floats(gpus, stored):
    images = np.random.default_rng(0).integers(0, 256, (41, 60, 61, 3), np.uint8)
    np.save(gpus.folder / "labels.npy", np.arange(41) % 3)
    for name, values in (("bytes", images), ("floats", images.astype(np.float32) / 255)):
        np.save(
            gpus.folder / f"{name}.npy",
            np.asfortranarray(values) if stored == "fortran" else values,
        )
        with h5py.File(gpus.folder / f"{name}.h5", "w") as file:
            file.create_dataset("x", data=values, chunks=(41, 60, 61, 3), compression="gzip")
    gpus.defaults |= {"train_labels": "labels.npy", "valid": None, "valid_labels": None, "steps": 3}
    gpus.defaults |= {"crop": 56, "crop_pad": 3, "flip": True, "normalize": True}
    gpus.defaults |= {"model": "avgpool(8) flatten dense(outputs)", "batch": 24, "micro_batch": 15}
    ending = "h5:x" if stored == "compressed" else "npy"
    as_bytes = gpus.train(train=f"bytes.{ending}", threads=3)
    assert as_bytes.digest == gpus.train(train=f"floats.{ending}", threads=1).digest


def test_a_model_too_large_for_the_gpu(gpus):
    gpus.environment["SIMULATED_MEMORY"] = "64"
    assert (
        "does not fit in GPU memory" in gpus.attempt(model="flatten dense(99999) dense(5)").error()
    )


@pytest.mark.parametrize(
    ("fault", "message"),
    [("FAILS", "network error"), ("HANGS", "for the GPU"), ("BLOCKS", "ncclGroupEnd did not")],
)
def test_a_failing_nccl_ends_the_job(gpus, fault, message):
    gpus.environment[f"SIMULATED_NCCL_{fault}"] = "5"
    run = gpus.attempt(2, timeout=3)
    assert run.status == 1 and message in run.log, run.log


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("counts", "counts do not match"),
        ("no-group", "would deadlock"),
        ("own-id", "would deadlock"),
        ("host-pointer", "host pointer"),
        ("shared-gpu", ""),
    ],
)
def test_the_simulator_catches_misuse_of_nccl(gpus, mistake, message):
    gpus.program = SIMULATED.with_name("nccl_misuse")
    assert gpus.call("none", ranks=2).returncode == 0
    gpus.environment["SIMULATED_NCCL_PATIENCE"] = "2"
    result = gpus.call(mistake, ranks=2)
    assert result.returncode != 0 and message in result.stderr, result.stderr


@pytest.mark.parametrize(
    "ranks, only, shown",
    [
        pytest.param("a", [], "layer", marks=long),
        ("ab", ["--only", "allreduce,training"], "native bf16"),
    ],
)
def test_selftest_passes_on_gpus(gpus, ranks, only, shown):
    result = gpus.call("selftest", "--timed-mib", 0, *only, ranks=ranks)
    assert result.returncode == 0 and "Simulated GPU" in result.stderr, (
        result.stdout + result.stderr
    )
    assert shown in result.stdout and "1bit run learns" in result.stdout
    assert "All checks hold" in result.stdout


def launched(gpus, name):
    lines = (gpus.folder / "launches.jsonl").open()
    return sum(json.loads(line)["name"] == name for line in lines)


def test_muons_batches_do_not_depend_on_the_ranks(gpus):
    # The seven square matrices lie in two runs, and the others come in pairs.
    block = "dense(72) tanh dense(72) tanh dense(72) tanh dense(64) tanh dense(72)"
    gpus.defaults |= {"model": f"flatten dense(72) repeat(2){{{block}}} dense(outputs)", "steps": 2}
    gpus.defaults |= {"optimizer": "muon", "lr": 0.01, "shards": 3, "codec": "fp32"}
    assert gpus.train(2).digest == gpus.train(3).digest == gpus.train().digest
    gpus.defaults["steps"] = 1
    gpus.environment["SIMULATED_LOG"] = "launches.jsonl"
    batched = gpus.train().weights()
    # Three batches take 9 each between their products, and their four runs 3 each.
    assert launched(gpus, "Axpby") == 3 * 9 + 4 * 3
    # With the others frozen, a matrix is alone in its batch. The simulator rounds it the same way.
    for number in (2, 5, 6, 8):
        others = ",".join(f"dense_{other}" for other in range(1, 13) if other != number)
        name = f"dense_{number}/weight"
        np.testing.assert_array_equal(gpus.train(freeze=others).weights()[name], batched[name])
        assert launched(gpus, "Axpby") == 9 + 3


@pytest.mark.parametrize("tied", [False, True])
def test_an_embedding_sums_frequent_tokens_in_two_levels(gpus, tied):
    # Among 512 tokens, a sum of more than 32 rows takes two levels.
    counts = [299, 65, 64, 33, 32, 17, 1, 0]
    shuffled = np.random.default_rng(1).permutation(np.repeat(np.arange(8), counts))
    ids = np.concatenate([[0], shuffled, [7]])  # The first input is the start token, which is 0.
    np.save(gpus.folder / "ids.npy", ids[1:])
    gpus.defaults |= {"train": "ids.npy", "train_labels": None, "valid": None, "valid_labels": None}
    gpus.defaults |= {"context": 256, "batch": 2, "vocab_size": 8, "steps": 1, "momentum": 0}
    gpus.defaults["model"] = f"embedding(24) dense(outputs, bias=false, tied={str(tied).lower()})"
    start = gpus.train(device="cpu", lr=1e-12).weights()
    gpus.environment["SIMULATED_LOG"] = "launches.jsonl"
    found = gpus.train(lr=1).weights()["embedding_1/weight"]
    assert launched(gpus, "SumRows") == 3

    table = start["embedding_1/weight"].astype(np.float64)
    head = table.T if tied else start["dense_1/weight"]
    hidden = table[ids[:-1]]
    odds = np.exp(hidden @ head)
    grad_logits = (odds / odds.sum(axis=1, keepdims=True) - np.eye(8)[ids[1:]]) / 512
    gradient = grad_logits.T @ hidden if tied else np.zeros_like(table)
    np.add.at(gradient, ids[:-1], grad_logits @ head.T)
    np.testing.assert_allclose(table - found, gradient, atol=1e-7)


def test_the_real_program_does_without_a_gpu(gpus):
    gpus.program = PROGRAM
    gpus.environment["CUDA_VISIBLE_DEVICES"] = ""
    assert "using the CPU" in gpus.train(2, device="auto").log
    assert "found no GPU" in gpus.attempt(2).error()
    libraries = gpus.wait(gpus.start("ldd", PROGRAM)).stdout
    assert "libc.so" in libraries and not re.search("cuda|cublas|cudnn|nccl|simulated", libraries)


def test_checkpoints_cross_between_gpu_and_cpu(gpus):
    layers = "residual{conv(6,3,stride=2) batchnorm} maxpool(2) reshape(4x6) attention(2) layernorm"
    gpus.defaults |= {
        "model": f"{layers} flatten dense(outputs)",
        "steps": 4,
        "batch": 16,
        "valid_size": 20,
        "lr": 0.01,
    }
    whole = gpus.train(device="cpu")
    for first, second in (("cuda", "cpu"), ("cpu", "cuda")):
        gpus.train(device=first, out=first, stop_after=2)
        assert gpus.train(device=second, out=first).losses == pytest.approx(whole.losses, rel=1e-4)
    np.save(gpus.folder / "few.npy", np.load(gpus.folder / "valid.npy")[:20])
    gpus.call("quantize", "cuda/latest.h5", "--data", "few.npy", "--out", "q.h5")
    for model, tolerance in (("cuda/latest.h5", 1e-5), ("cpu/latest.h5", 1e-5), ("q.h5", 0.01)):
        for device in ("cpu", "cuda"):
            gpus.call(
                "predict", model, "--data", "few.npy", "--device", device, "--out", f"{device}.npy"
            )
        on_cpu, on_gpu = (gpus.folder / f"{device}.npy" for device in ("cpu", "cuda"))
        np.testing.assert_allclose(np.load(on_cpu), np.load(on_gpu), atol=tolerance)
        on_cpu.unlink()
