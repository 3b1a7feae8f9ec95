import json
import os
import pty
import re
import subprocess

import numpy as np
import pytest
import reference
from launch import CODECS, launcher

PLAIN = "flatten dense(100) relu dense(outputs)"


def load(project, name):
    return np.load(project.folder / f"{name}.npy"), np.load(project.folder / f"{name}-labels.npy")


@pytest.mark.parametrize(
    ("ranks", "allreduce"), [(1, "auto"), (2, "native"), (3, "ring"), (4, "tree"), (3, "direct")]
)
def test_training_follows_numpy(project, ranks, allreduce):
    project.defaults |= {"model": PLAIN, "batch": 1000, "epochs": 5, "codec": "fp32"}
    project.defaults |= {"allreduce": allreduce, "clip_norm": 1.5, "weight_decay": 0.01}
    weights = project.train(ranks, out="run", stop_after=0).weights()
    run = project.train(ranks, out="run")
    momentum = dict.fromkeys(weights, 0)
    for loss in run.losses:
        assert loss == pytest.approx(reference.loss(weights, *load(project, "train")), rel=1e-5)
        gradients = reference.gradients(weights, *load(project, "train"))
        shrink = min(1, 1.5 / np.sqrt(sum((g**2).sum() for g in gradients.values())))
        for name, gradient in gradients.items():
            decay = 0.01 * weights[name] if name.endswith("weight") else 0
            momentum[name] = 0.9 * momentum[name] + shrink * gradient + decay
            weights[name] = weights[name] - 0.05 * momentum[name]
    for name, values in run.weights().items():
        np.testing.assert_allclose(values, weights[name], atol=1e-6)


@pytest.mark.parametrize("batch", [61, 2])
def test_the_number_of_ranks_changes_only_rounding(project, batch):
    project.defaults |= {"codec": "fp32", "batch": batch, "epochs": None, "steps": 12, "lr": 0.01}
    alone = project.train(1)
    for run in [project.train(n) for n in (2, 3, 4)] + [project.train(2, micro_batch=7)]:
        assert run.losses == pytest.approx(alone.losses, rel=1e-5)
        assert run.summary["valid"] == pytest.approx(alone.summary["valid"], rel=1e-5)


def test_fewer_samples_than_ranks(project):
    samples, _ = load(project, "train")
    np.save(project.folder / "few.npy", samples[:3])
    np.save(project.folder / "few-labels.npy", [0, 1, 2])
    for name in ("train", "valid"):
        project.defaults |= {name: "few.npy", f"{name}_labels": "few-labels.npy"}
    alone, many = project.train(1), project.train(4, codec="fp32")
    assert many.losses == pytest.approx(alone.losses, rel=1e-5)
    assert many.summary["valid"]["samples"] == 3


def test_every_sample_counts_once(project):
    run = project.train(3, model=PLAIN, lr=0, epochs=1)
    samples, labels = load(project, "valid")
    right = reference.forward(run.weights(), samples)[-1].argmax(axis=1) == labels
    loss = reference.loss(run.weights(), samples, labels)
    expected = pytest.approx({"loss": loss, "accuracy": right.mean(), "samples": 301}, rel=1e-6)
    assert {name: run.summary["valid"][name] for name in expected.expected} == expected
    words = [
        "eval",
        run.folder / "latest.h5",
        "--data",
        "valid.npy",
        "--labels",
        "valid-labels.npy",
    ]
    scores = project.json(*words, ranks=4)
    assert {name: scores[name] for name in expected.expected} == expected
    seen = sum(line["loss"] * line["samples"] for line in run.metrics) / 503
    assert seen == pytest.approx(reference.loss(run.weights(), *load(project, "train")), rel=1e-6)


@pytest.mark.parametrize("codec", CODECS)
def test_every_codec_learns(project, codec):
    assert project.train(3, codec=codec).summary["valid"]["accuracy"] > 0.9


@pytest.mark.parametrize("ranks", [2, 4])
def test_one_bit_sends_under_a_twenty_eighth(project, ranks):
    np.save(project.folder / "train.npy", np.zeros((503, 28, 28), np.uint8))
    project.defaults |= {"valid": None, "valid_labels": None, "epochs": None, "steps": 2}
    project.defaults["model"] = "flatten dense(1024) relu dense(1024) relu dense(outputs)"
    sent = {c: project.train(ranks, codec=c).summary["bytes_sent_per_step"] for c in CODECS}
    parameters = 785 * 1024 + 1025 * 1024 + 1025 * 5
    assert sent["fp32"] == pytest.approx(4 * parameters * 2 * (ranks - 1) / ranks, rel=0.01)
    assert 28 * sent["1bit"] <= sent["fp32"]


def test_clipping_by_norm_leaves_out_the_codecs_noise(project):
    project.defaults |= {"momentum": 0, "lr": 1, "epochs": None, "steps": 1, "clip_norm": 0.01}
    start = project.train(stop_after=0).weights()

    def move(ranks, codec):
        end = project.train(ranks, codec=codec).weights()
        return np.concatenate([(end[name] - start[name]).ravel() for name in start])

    exact = move(1, "fp32")
    assert np.linalg.norm(exact) == pytest.approx(0.01, rel=1e-3)
    for ranks in (2, 4, "aabb", "aabbcc"):
        assert move(ranks, "1bit") @ exact / (exact @ exact) == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("loss", ["mse", "mae", "logistic"])
def test_other_losses_learn_several_targets(project, loss):
    for name in ("train", "valid"):
        targets = np.eye(5, dtype=np.float32)[load(project, name)[1]]
        np.save(project.folder / f"{name}-labels.npy", targets)
    valid = project.train(2, loss=loss, epochs=12, lr=0.1).summary["valid"]
    assert valid["accuracy"] > 0.95 if loss == "logistic" else valid["rmse"] < 0.25


def test_patience_stops_and_best_holds_the_best(project):
    labels = np.random.default_rng(1).integers(5, size=301)
    np.save(project.folder / "valid-labels.npy", labels)
    run = project.train(2, epochs=50, patience=3)
    scores = {line["step"]: line["valid"]["loss"] for line in run.metrics if "valid" in line}
    best = min(scores, key=scores.get)
    assert run.summary["stopped_early"] and run.summary["steps"] == best + 3 * 9
    assert project.json("inspect", run.folder / "best.h5")["step"] == best


def test_a_split_holds_samples_out(project):
    run = project.train(valid=None, valid_labels=None, valid_split=0.2, epochs=1)
    assert run.summary["valid"]["samples"] == pytest.approx(0.2 * 503, abs=25)
    assert run.summary["valid"]["samples"] + sum(line["samples"] for line in run.metrics) == 503


def test_a_config_file_has_its_own_folder_and_yields_to_flags(project):
    (project.folder / "configs").mkdir()
    settings = project.defaults | {"seed": 9}
    lines = [f"{k} = {'../' * str(v).endswith('.npy')}{v}" for k, v in settings.items()]
    text = "\ufeff# A comment\r\n" + "\r\n".join(lines).replace("_", "-")
    (project.folder / "configs/my.ini").write_text(text)
    result = project.call("train", "--config", "configs/my.ini", "--seed", "1", "--out", "ini")
    assert result.returncode == 0, result.stderr
    summary = json.loads((project.folder / "ini/summary.json").read_text())
    assert summary["weights_digest"] == project.train().digest


def test_a_log_gets_plain_lines_and_a_terminal_a_bar(project):
    log = project.train(2).log
    assert "\r" not in log and "\x1b" not in log
    assert all(text in log for text in ("2 ranks", "dense_1", "14,600", "a step"))
    ours, theirs = pty.openpty()
    words = [project.program, *project.train_words(out="bar", epochs=None, steps=10**6)]
    with subprocess.Popen(words, cwd=project.folder, stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b" left" not in shown:
            shown += os.read(ours, 4096)
        process.kill()
    assert b"samples/s" in shown and b"\r" in shown.replace(b"\r\n", b"")


@pytest.mark.parametrize("command", ["train", "eval", "generate", "inspect", "selftest", "bench"])
def test_help_has_an_example(project, command):
    assert command in project.call("--help").stdout
    assert f"lockstep {command} " in project.call(command, "--help").stdout.split("\nExample")[-1]


@pytest.mark.parametrize("nodes", ["aabb", "abbab", "abc"])
def test_hierarchical_sums_over_any_nodes(project, nodes):
    run = project.train(nodes, codec="fp32", allreduce="hierarchical", epochs=1)
    assert run.losses == pytest.approx(project.train(epochs=1).losses, rel=1e-5)


def test_fp16_precision_finds_a_scale_that_does_not_overflow(project):
    np.save(project.folder / "train-labels.npy", 300.0 * load(project, "train")[1])
    project.defaults |= {"valid": None, "valid_labels": None, "loss": "mse", "epochs": 6}
    project.defaults |= {"model": PLAIN, "precision": "fp16", "lr": 1e-3, "clip_norm": 300}
    run = project.train(2)
    assert all(line.get("skipped") for line in run.metrics[:6]) and "skipped" not in run.log
    assert np.mean(run.losses[-5:]) < run.losses[0] / 3
    project.train(2, out="paused", stop_after=3)
    assert project.train(2, out="paused").digest == run.digest


def test_selftest_passes_and_times_kernels(project):
    result = project.call("selftest", "--device", "cpu", "--timed-mib", 1, ranks="aab")
    assert result.returncode == 0, result.stdout + result.stderr
    assert all(text in result.stdout for text in ("GB/s", "hierarchical 1bit", "run repeats"))


@pytest.mark.parametrize("ranks", [1, 2])
def test_selftest_prints_each_result_as_it_comes(project, ranks):
    words = ["selftest", "--device", "cpu", "--timed-mib", 128]
    process = project.start(*launcher(ranks), project.program, *words)
    first = next(line for line in process.stdout if line.endswith("  ok\n"))
    process.terminate()
    rest = process.stdout.read()
    project.wait(process)
    # The whole table of kernels has over a hundred rows.
    assert first.startswith("copy") and rest.count("  ok") < 20


def test_a_dry_run_tells_the_costs_and_writes_nothing(project):
    before = sorted(project.folder.rglob("*"))
    words = project.train_words(dry_run=True, trace="t.json", codec="1bit")
    for more in ([], ["--out", "run"]):
        dry = project.call(*words, *more, ranks=2)
        assert dry.returncode == 0 and sorted(project.folder.rglob("*")) == before, dry.stderr
    run = project.train(2, out="run", codec="1bit", stop_after=7)
    # What the process itself holds differs a little from start to start.
    steady = [line for line in dry.stdout.splitlines() if not re.search("memory:|program", line)]
    assert all(line in run.log for line in steady[:-3]) and "for the activations" in dry.stdout
    assert f"{run.summary['flops_per_step'] / 1e6:.3g} MFLOP" in dry.stdout
    assert f"{run.summary['bytes_sent_per_step'] / 1024:.1f} KiB sent" in dry.stdout
    times = {path: path.stat().st_mtime_ns for path in project.folder.rglob("*")}
    assert "to go: 20 steps" in project.call("train", "--out", "run", "--dry-run").stdout
    assert times == {path: path.stat().st_mtime_ns for path in project.folder.rglob("*")}
