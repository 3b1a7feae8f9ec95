"""Muon and local steps, against torch.optim."""

import numpy as np
import pytest
import torch
from launch import BUILD, Project
from torch.nn import functional as f

SIMULATED = BUILD / "tests/gpu/lockstep_simulated"
HIDDEN = ["dense_1/weight", "dense_2/weight", "dense_3/weight"]


@pytest.fixture
def project(tmp_path):
    random = np.random.default_rng(0)
    np.save(tmp_path / "x.npy", random.normal(size=(200, 45)).astype(np.float32))
    np.save(tmp_path / "y.npy", np.arange(200) % 5)
    project = Project(tmp_path)
    model = "dense(131) tanh dense(37) tanh dense(21) tanh dense(outputs)"
    project.defaults = {
        "train": "x.npy",
        "train_labels": "y.npy",
        "model": model,
        "device": "cpu",
        "codec": "fp32",
    }
    return project


def loss_of(w, x, y):
    for i in range(1, 5):
        x = (x.tanh() if i > 1 else x) @ w[f"dense_{i}/weight"] + w[f"dense_{i}/bias"]
    return f.cross_entropy(x, y)


def trainable(weights):
    return {name: torch.tensor(values, requires_grad=True) for name, values in weights.items()}


def samples_of(project):
    return [torch.tensor(np.load(project.folder / name)) for name in ("x.npy", "y.npy")]


@pytest.mark.parametrize(("device", "ranks"), [("cpu", 1), ("cpu", 3), ("cuda", 1)])
def test_muon_is_pytorchs(project, device, ranks):
    if device == "cuda":
        if not SIMULATED.exists():
            pytest.skip("the build has no simulated GPU")
        project.program = SIMULATED
    project.defaults |= {
        "optimizer": "muon",
        "lr": 0.03,
        "momentum": 0.6,
        "weight_decay": 0.3,
        "clip_norm": 0.2,
    }
    project.defaults |= {"batch": 200, "steps": 6, "device": device, "out": "run"}
    start = project.train(ranks, stop_after=0).weights()
    run = project.train(ranks)
    w = trainable(start)
    others = [
        {"params": [w[name]], "weight_decay": 0.3 * (w[name].ndim == 2)}
        for name in w
        if name not in HIDDEN
    ]
    optimizers = [
        torch.optim.Muon(
            [w[name] for name in HIDDEN], 0.03, 0.3, 0.6, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(others, 0.03),
    ]
    for ours in run.losses:
        loss = loss_of(w, *samples_of(project))
        assert ours == pytest.approx(loss.item(), abs=3e-3)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(w.values(), 0.2)
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    for name, values in run.weights().items():
        theirs = w[name].detach().numpy()
        # Both orthogonalise in bf16, and round at different places.
        assert np.linalg.norm(values - theirs) < 0.1 * np.linalg.norm(theirs - start[name]), name
    assert set(run.weights(group="optimizer/second_moment")) == set(w) - set(HIDDEN)


@pytest.mark.parametrize("delay", [0, 2])
def test_local_steps_are_dilocos(project, delay):
    """Two samples make a batch, so each worker has one. Its logged loss tells which the first had."""
    x, y = (part[:2] for part in samples_of(project))
    np.save(project.folder / "x.npy", x)
    np.save(project.folder / "y.npy", y + 3)
    project.defaults |= {"lr": 0.02, "momentum": 0.8, "batch": 2, "steps": 11, "out": "run"}
    project.defaults |= {
        "sync_every": 3,
        "sync_delay": delay,
        "outer_lr": 0.7,
        "outer_momentum": 0.9,
    }
    start = project.train(2, stop_after=0).weights()
    run = project.train(2)
    shared, workers = trainable(start), [trainable(start), trainable(start)]
    outer = torch.optim.SGD(shared.values(), 0.7, 0.9, nesterov=True)
    inner = [torch.optim.SGD(w.values(), 0.02, 0.8) for w in workers]
    sent = []

    @torch.no_grad()
    def take_in():
        for w, then in zip(workers, sent, strict=False):
            for name in w:
                w[name] += shared[name] - then[name]
        sent.clear()

    for step, logged in enumerate(run.losses, 1):
        errors = [abs(loss_of(workers[0], x[i], y[i] + 3).item() - logged) for i in (0, 1)]
        assert min(errors) < 1e-5
        for w, optimizer, i in zip(workers, inner, np.argsort(errors), strict=True):
            optimizer.zero_grad()
            loss_of(w, x[i], y[i] + 3).backward()
            optimizer.step()
        if step % 3 == 0 or step == 11:
            take_in()
            sent += [{name: value.detach().clone() for name, value in w.items()} for w in workers]
            for name, value in shared.items():
                value.grad = value.detach() - (sent[0][name] + sent[1][name]) / 2
            outer.step()
        if step % 3 == delay:
            take_in()
    for name, values in run.weights().items():
        assert values == pytest.approx(shared[name].detach().numpy(), abs=1e-5)
