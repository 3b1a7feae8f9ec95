"""Scores against scikit-learn, and schedules, weights and norms against PyTorch and transformers."""

import numpy as np
import pytest
import torch
from launch import Project
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight
from torch.nn import functional as f
from transformers import get_linear_schedule_with_warmup, get_wsd_schedule


def project_with(folder, classes):
    """Rare classes, and samples that repeat, so that scores tie."""
    random = np.random.default_rng(0)
    y = np.minimum(random.geometric(0.6, 403) - 1, classes - 1)
    x = np.round(random.normal(size=(403, 3)) + y[:, None] / 2).astype(np.float32)
    np.save(folder / "x.npy", x)
    np.save(folder / "y.npy", y)
    project = Project(folder)
    project.defaults = {"train": "x.npy", "train_labels": "y.npy", "device": "cpu"}
    project.defaults |= {"model": "dense(outputs)", "lr": 0.3, "batch": 50, "steps": 20}
    return project, x, y


@pytest.mark.parametrize(("classes", "loss"), [(2, "softmax"), (2, "logistic"), (6, "softmax")])
def test_scores_are_scikit_learns_on_any_number_of_ranks(tmp_path, classes, loss):
    project, _, y = project_with(tmp_path, classes)
    run = project.train(2, out="run", loss=loss, valid="x.npy", valid_labels="y.npy")
    project.call("predict", "run/latest.h5", "--data", "x.npy", "--out", "p.npy")
    chances = np.load(tmp_path / "p.npy")
    predicted = chances.argmax(1) if loss == "softmax" else chances[:, 0] > 0.5
    words = ["eval", "run/latest.h5", "--data", "x.npy", "--labels", "y.npy"]
    ours = project.json(*words)
    assert ours == project.json(*words, ranks=3) == run.summary["valid"]
    assert ours["macro_f1"] == pytest.approx(metrics.f1_score(y, predicted, average="macro"), 1e-12)
    assert ours["macro_f1"] == run.metrics[-1]["valid"]["macro_f1"]
    assert ours["confusion"] == metrics.confusion_matrix(y, predicted).tolist()
    theirs = metrics.precision_recall_fscore_support(y, predicted, zero_division=0)
    for name, values in zip(("precision", "recall", "f1", "samples"), theirs, strict=True):
        assert [own[name] for own in ours["classes"]] == pytest.approx(values, 1e-12)
    if classes == 2:
        assert ours["auc"] == pytest.approx(metrics.roc_auc_score(y, chances[:, -1]), 1e-12)
    shown = project.call(*words).stderr
    assert f"{theirs[0][0]:.4f}  {theirs[1][0]:.4f}" in shown and "confusion matrix" in shown


@pytest.mark.parametrize(("ranks", "weights"), [(1, "balanced"), (3, "0.5, 2,0")])
def test_class_weights_and_the_gradients_norm(tmp_path, ranks, weights):
    project, x, y = project_with(tmp_path, 3)
    project.defaults |= {"class_weights": weights, "batch": 403, "steps": 4, "codec": "fp32"}
    start = project.train(ranks, stop_after=0).weights()
    w, b = (
        torch.tensor(start[f"dense_1/{name}"], requires_grad=True) for name in ("weight", "bias")
    )
    factors = (
        compute_class_weight("balanced", classes=np.arange(3), y=y) if ranks == 1 else [0.5, 2, 0]
    )
    optimizer = torch.optim.SGD([w, b], 0.3)
    for line in project.train(ranks, out="run").metrics:
        optimizer.zero_grad()
        loss = f.cross_entropy(
            torch.tensor(x) @ w + b,
            torch.tensor(y),
            torch.tensor(factors).float(),
            reduction="none",
        ).mean()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_([w, b], np.inf)
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), 1e-4)
        optimizer.step()
    assert "there are 3 classes" in project.attempt(class_weights="1,2", out="other").error()
    assert "--class-weights was" in project.attempt(class_weights="1,2,3", out="run").error()


@pytest.mark.parametrize(("schedule", "floor"), [("linear", None), ("wsd", 0.03)])
def test_schedules_are_those_of_transformers(tmp_path, schedule, floor):
    project, _, _ = project_with(tmp_path, 2)
    optimizer = torch.optim.SGD([torch.zeros(1)], 0.3)
    if schedule == "linear":
        theirs = get_linear_schedule_with_warmup(optimizer, 5, 20)
    else:
        theirs = get_wsd_schedule(optimizer, 5, 4, 20, decay_type="linear", min_lr_ratio=0.1)
    rates = [
        line["lr"] for line in project.train(schedule=schedule, min_lr=floor, warmup=5).metrics
    ]
    assert rates[5:] == pytest.approx([0.3 * theirs.lr_lambdas[0](step) for step in range(5, 20)])
    assert (
        "above the learning rate" in project.attempt(schedule=schedule, min_lr=1, out="b").error()
    )
