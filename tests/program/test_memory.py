"""What a run says that it needs, what it takes, and how it makes do with less."""

import json
import re
import shutil
import subprocess

import h5py
import numpy as np
import pytest
from launch import MULTIPLIES_BF16, Run, launcher
from simulated import SIMULATED, needs_simulator

MIB = 1 << 20
LLAMA = (
    "embedding({0}) repeat({1}){{residual{{rmsnorm attention(2, kv_heads=1, rope=100)}} "
    "residual{{rmsnorm swiglu({2}) dropout(0.1)}}}} rmsnorm dense(outputs, bias=false, tied=true)"
)
# It mounts a control group's files over the real ones, for this command alone.
IN_CONTROL_GROUP = (
    "mount -t tmpfs none /sys/fs/cgroup && echo $0 >/sys/fs/cgroup/memory.max && "
    'echo "anon $1" >/sys/fs/cgroup/memory.stat && shift && exec "$@"'
)


@pytest.fixture
def text(project):
    np.save(project.folder / "train.npy", np.random.default_rng(0).integers(0, 50, 40_000))
    project.defaults = {
        "train": "train.npy",
        "vocab_size": 50,
        "model": LLAMA.format(32, 6, 256),
        "context": 256,
        "batch": 16,
        "steps": 2,
        "optimizer": "adamw",
        "precision": "fp32",
        "device": "cpu",
    }
    return project


def figures(project, ranks=1, **settings):
    return project.json(*project.train_words(dry_run=True, **settings), ranks=ranks)


def on_device(project, **settings):
    return figures(project, **settings)["memory"]["device"]


def peak_bytes(project, *words):
    result = project.wait(project.start("/usr/bin/time", "-f", "%M", project.program, *words))
    assert result.returncode == 0, result.stderr
    return 1024 * int(result.stderr.split()[-1])


def with_free_memory(project, free, **settings):
    """Trains in a control group that has so many bytes left."""
    command = ["unshare", "--map-root-user", "--mount", "sh", "-c", IN_CONTROL_GROUP]
    if subprocess.run([*command, "0", "0", "true"], check=False).returncode != 0:
        pytest.skip("this needs a mount namespace")
    out = next(project.names)
    words = project.train_words(out=out, **settings)
    started = project.start(*command, free + 500 * MIB, 500 * MIB, project.program, *words)
    return project.end(started, out)


@pytest.mark.parametrize(
    "settings",
    [
        {"micro_batch": 3, "codec": "2bit", "shards": 2},
        {"precision": "bf16", "freeze": "residual_[1-3]"},
        {"model": "embedding(8) repeat(2){lstm(8) dropout(0.2)} dense(outputs)", "steps": 3},
    ],
)
def test_recomputing_changes_no_bit_even_across_a_resume(text, settings):
    text.defaults |= {"context": 32, "valid_split": 0.01} | settings
    kept = text.train(recompute="none")
    paused = text.train(recompute="all", out="moved", stop_after=1)
    assert "recomputed" in paused.log and "recomputed" not in kept.log
    assert text.train(out="moved").digest == kept.digest == text.train(recompute="all").digest


def test_recomputing_keeps_the_statistics_of_batchnorm(project):
    block = "residual{conv(4,3) batchnorm relu dropout(0.1) conv(4,3) batchnorm} relu"
    project.defaults |= {"model": f"repeat(2){{{block}}} globalpool dense(outputs)", "epochs": 1}
    runs = [project.train(2, recompute=way, micro_batch=7) for way in ("none", "all")]
    assert runs[0].digest == runs[1].digest and "2 of 2 blocks" in runs[1].log


def test_auto_recomputes_as_little_as_the_control_group_allows(text):
    least, most = (figures(text, recompute=way)["memory"]["host"] for way in ("all", "none"))
    assert least["total"] < 0.6 * most["total"]
    counts = []
    for share in (1.2, 0.7, 0.4):
        free = least["total"] + share * (most["total"] - least["total"]) - least["program"]
        run = with_free_memory(text, round(free) + 32 * MIB)
        assert run.status == 0, run.log
        counts += [int(found[1]) if (found := re.search(r"(\d+) of 12 blocks", run.log)) else 0]
    assert 0 == counts[0] < counts[1] < counts[2] < 12


@pytest.mark.parametrize(
    ("mib", "settings", "advice"),
    [
        (100, {"recompute": "none"}, "--recompute auto."),
        (70, {"batch": 64}, "--micro-batch "),
        (75, {"context": 8192, "batch": 1, "steps": 1}, "--precision bf16"),
    ],
)
def test_the_flags_that_a_refusal_names_make_the_run_fit(text, mib, settings, advice):
    refused = with_free_memory(text, mib * MIB, **settings)
    flags = re.search(r"does not fit in memory.* It would fit with (.*)\.$", refused.error())
    assert advice in flags[0] and not (refused.folder / "latest.h5").exists()
    words = flags[1].split()
    given = {name[2:]: value for name, value in zip(words[::2], words[1::2], strict=True)}
    assert with_free_memory(text, mib * MIB, **settings | given).status == 0


def test_a_model_that_no_flag_makes_fit_still_gets_its_figures(text):
    words = text.train_words(model=LLAMA.format(8192, 200, 65536), dry_run=True, json=True)
    result = text.call(*words)
    told = json.loads(result.stdout)
    assert "--freeze" in Run(result, None).error() and not told["fits"]
    state = sum(told["memory"]["device"][part] for part in ("weights", "gradients", "optimizer"))
    assert state == pytest.approx(16 * told["parameters"], rel=1e-3)


@pytest.mark.parametrize(
    "settings",
    [
        {"recompute": "all", "batch": 64},
        {"recompute": "none", "precision": "bf16", "batch": 32},
        {"model": LLAMA.format(256, 2, 512), "vocab_size": 30_000, "batch": 4, "optimizer": "muon"},
    ],
)
def test_the_printed_memory_is_the_measured_peak(text, settings):
    peak = peak_bytes(text, *text.train_words(out="run", **settings))
    assert peak == pytest.approx(on_device(text, **settings)["total"], rel=0.15)


@pytest.mark.parametrize("freeze", [None, "residual_[1-3]"])
def test_bf16_takes_no_more_memory_than_fp32(text, freeze):
    text.defaults |= {"model": LLAMA.format(512, 2, 2048), "batch": 1, "context": 4}
    wide, narrow = (on_device(text, precision=p, freeze=freeze) for p in ("fp32", "bf16"))
    assert all(narrow[part] <= wide[part] for part in wide.keys() - {"total", "available"})
    assert (narrow["weights"] < 0.8 * wide["weights"]) == (freeze is not None)


def test_no_tensor_grows_as_tokens_times_vocabulary(text):
    text.defaults |= {"model": "embedding(8) dense(outputs)", "vocab_size": 20_000, "steps": 1}
    few, many = (on_device(text, batch=batch)["activations"] for batch in (4, 64))
    assert many - few < 60 * 256 * 200
    text.train(batch=16, out="run")
    assert peak_bytes(text, "eval", "run/latest.h5", "--data", "train.npy") < 16 * 256 * 20_000 * 2


def test_chunks_give_the_loss_and_the_gradient_of_the_whole(text):
    """With one sample in a micro-batch there is one chunk, and with all nine there are five."""
    text.defaults |= {"vocab_size": 5003, "batch": 9, "optimizer": "sgd", "lr": 1, "steps": 1}
    text.defaults |= {"model": "embedding(8) dense(outputs, tied=true)", "label_smoothing": 0.1}
    chunked, whole = text.train(), text.train(micro_batch=1)
    assert chunked.losses == pytest.approx(whole.losses, rel=1e-6)
    for name, weights in whole.weights().items():
        assert chunked.weights()[name] == pytest.approx(weights, abs=1e-7)


def test_frozen_weights_are_saved_as_they_came_though_their_source_goes(text):
    text.defaults |= {"context": 8, "model": LLAMA.format(16, 1, 16)}
    base = text.train(out="base").weights()
    text.defaults |= {"freeze": "embedding,residual_1", "precision": "bf16", "steps": 5, "keep": 1}
    text.defaults |= {"init": "base/latest.h5", "checkpoint_every": 1}
    unbroken = text.train(2)
    text.train(2, out="moved", stop_after=1)
    shutil.rmtree(text.folder / "base")
    assert text.train(2, out="moved").digest == unbroken.digest
    assert text.json("inspect", "moved/latest.h5")["weights_digest"] == unbroken.digest
    for name, weights in unbroken.weights().items():
        assert np.array_equal(weights, base[name]) == name.startswith(("embedding", "residual_1"))


def test_a_run_outlives_a_change_to_the_file_of_its_frozen_weights(text):
    text.defaults |= {"context": 8, "model": LLAMA.format(16, 1, 16), "batch": 2}
    base = text.train(out="base").weights()
    text.defaults |= {"freeze": "embedding", "precision": "bf16", "steps": 1000, "epoch_size": 2000}
    process, _ = text.begin(1, init="base/latest.h5")
    (text.folder / "base/latest.h5").write_bytes(b"")
    run = text.end(process)
    assert run.status == 0 and (run.folder / "checkpoint-0.h5").exists(), run.log
    assert np.array_equal(run.weights()["embedding_1/weight"], base["embedding_1/weight"])


def test_a_dry_run_takes_none_of_the_memory_that_it_counts(text):
    words = text.train_words(model=LLAMA.format(1024, 4, 4096), dry_run=True)
    assert peak_bytes(text, *words) < 100 * MIB


def test_a_checkpoint_is_read_within_a_limit_on_addresses_below_its_size(text):
    model = LLAMA.format(1024, 2, 4096)
    text.train(model=model, context=2, batch=1, steps=1, out="run")
    kib = (text.folder / "run/latest.h5").stat().st_size // 1024
    limited = ["sh", "-c", f'ulimit -v {kib}; exec "$@"', "sh", text.program]
    result = text.wait(text.start(*limited, "inspect", "run/latest.h5"))
    assert result.returncode == 0, result.stderr


def test_frozen_weights_from_the_seed_are_those_of_fp32(text):
    text.defaults |= {"context": 8, "freeze": "embedding"}
    wide, narrow = (text.train(precision=p).weights() for p in ("fp32", "bf16"))
    assert np.array_equal(wide["embedding_1/weight"], narrow["embedding_1/weight"])


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
def test_a_16_bit_model_is_imported_and_run_in_two_bytes_a_parameter(text, dtype):
    model = LLAMA.format(512, 2, 1024).replace("rope=100", "rope=100, bias=false")
    text.train(model=model, vocab_size=40_000, context=8, batch=1, optimizer="sgd", out="run")
    np.save(text.folder / "few.npy", np.arange(40))
    text.train(model=model.replace("512", "8"), context=8, batch=1, out="small")
    for run, folder in (("run", "hub"), ("small", "tiny")):
        text.call("export", f"{run}/latest.h5", "--dtype", dtype, "--out", folder)

    def peaks(name):
        return [
            peak_bytes(text, "import", name, "--out", f"{name}.h5"),
            peak_bytes(text, "eval", f"{name}.h5", "--data", "few.npy", "--device", "cpu"),
            peak_bytes(text, "generate", f"{name}.h5", "--length", 2, "--device", "cpu"),
            peak_bytes(
                text, "quantize", f"{name}.h5", "--data", "few.npy", "--out", f"q-{name}.h5"
            ),
            peak_bytes(text, "eval", f"q-{name}.h5", "--data", "few.npy", "--device", "cpu"),
        ]

    extra = np.subtract(peaks("hub"), peaks("tiny"))
    count = text.json("inspect", "hub.h5")["parameters"]
    assert max(extra) < 2 * count + 20 * MIB < 3 * count
    assert (text.folder / "hub.h5").stat().st_size < 2.02 * count
    with (
        h5py.File(text.folder / "hub.h5") as narrow,
        h5py.File(text.folder / "run/latest.h5") as wide,
    ):
        name = "model/residual_2/swiglu_1/gate_up/weight"
        assert np.allclose(narrow[name][()], wide[name][()], rtol=2**-8, atol=1e-7)


@needs_simulator
@pytest.mark.parametrize(
    "settings",
    [
        {"vocab_size": 20_011, "model": LLAMA.format(256, 2, 512), "precision": "bf16"},
        {"context": 2048, "batch": 4, "precision": "bf16", "optimizer": "muon"},
        {"shards": 2, "codec": "2bit", "sync_every": 2, "model": LLAMA.format(256, 2, 512)},
    ],
)
def test_a_gpu_with_the_printed_memory_is_enough_and_one_with_less_is_not(text, settings):
    text.program = SIMULATED
    text.environment["SIMULATED_COUNT_ONLY"] = "1"
    text.defaults |= {"device": "cuda", "recompute": "none"} | settings
    needed = on_device(text)["total"] // MIB
    text.environment["SIMULATED_MEMORY"] = str(needed + 8)
    assert "fallback" not in text.train().log or text.defaults["precision"] == "fp32"
    text.environment["SIMULATED_MEMORY"] = str(needed - 1)
    assert "does not fit in GPU memory" in text.attempt().error()


@needs_simulator
@pytest.mark.parametrize(
    ("ranks", "settings"), [(1, {}), (2, {"partition": "node", "allreduce": "hierarchical"})]
)
def test_local_steps_take_no_memory_of_a_gpu(text, ranks, settings):
    text.program = SIMULATED
    text.defaults |= {"device": "cuda", "precision": "bf16", "codec": "2bit"} | settings
    # Each is compared with a plain run that sums its gradients as a worker's ranks do.
    site = {"store": "store", "sites": 1, "site": 0}
    for local, sums in (({"sync_every": 5}, {"allreduce": "direct"}), (site, {})):
        plain = figures(text, ranks, codec="fp32", **sums)["memory"]
        memory = figures(text, ranks, **local)["memory"]
        assert memory["device"] == plain["device"]
        assert memory["host"]["local_steps"] > 0


@needs_simulator
def test_a_gpus_save_waits_where_the_host_has_no_room_for_a_copy(text):
    text.program = SIMULATED
    text.defaults |= {"device": "cuda", "model": "embedding(8) dense(outputs)", "batch": 1}
    text.defaults |= {"context": 2, "steps": 1}
    told = figures(text, vocab_size=1_000_000)
    assert told["saves_in_background"]
    assert told["memory"]["host"]["save"] == pytest.approx(12 * told["parameters"], rel=0.1)
    waited = with_free_memory(text, 30 * MIB)
    assert waited.status == 0 and waited.digest == text.train().digest
    assert text.json("inspect", waited.folder / "latest.h5")["weights_digest"] == waited.digest


@pytest.mark.parametrize(
    ("model", "on_gpu"),
    [
        ("embedding(16) attention(2) dense(outputs)", "bf16"),
        ("embedding(16) lstm(4) dense(outputs)", "fp32"),
        ("embedding(4) conv(4,1) reshape(4x16) dense(outputs)", "bf16"),
    ],
)
def test_auto_takes_bf16_only_where_it_pays(text, model, on_gpu):
    text.defaults |= {"model": model, "context": 4, "precision": None}
    assert figures(text)["precision"] == (on_gpu if MULTIPLIES_BF16 else "fp32")
    text.train(out="run", stop_after=1)
    if not SIMULATED.exists():
        return
    text.program = SIMULATED
    assert figures(text, device="cuda")["precision"] == on_gpu
    resumed = figures(text, device="cuda", out="run", precision="auto")
    assert resumed["precision"] == (on_gpu if MULTIPLIES_BF16 else "fp32")


@needs_simulator
def test_recomputing_changes_no_bit_on_gpus(text):
    block = (
        "residual{layernorm attention(2)} residual{layernorm dense(32) gelu(approx=true) dense(16)}"
    )
    text.program = SIMULATED
    text.defaults |= {"model": f"embedding(16) positions {block} dense(outputs, tied=true)"}
    text.defaults |= {
        "device": "cuda",
        "precision": None,
        "context": 16,
        "batch": 4,
        "codec": "2bit",
    }
    kept, recomputed = (text.train(2, recompute=way) for way in ("none", "all"))
    assert "2 of 2 blocks" in recomputed.log and "fallback" not in recomputed.log
    assert recomputed.digest == kept.digest


def test_ranks_refuse_a_model_far_too_large_without_planning_its_partition(project):
    words = project.train_words(out="run", model="flatten dense(900000) dense(900000) dense(5)")
    job = project.start("/usr/bin/time", "-f", "%M", *launcher(2), project.program, *words)
    printed = project.wait(job).stderr
    assert "does not fit in memory" in printed and 1024 * int(printed.split()[-1]) < 500 * MIB
