"""Each model is written again with PyTorch's own functions, over the arrays of our checkpoint."""

import numpy as np
import pytest
import torch
from launch import BUILD, Project
from torch.nn import functional as f

SIMULATED = BUILD / "tests/gpu/lockstep_simulated"
SAMPLES = 11
CONTEXT = 53


def dense(w, name, x):
    return f.linear(x, w[f"{name}/weight"].T, w.get(f"{name}/bias"))


def on_images(function, x, *arguments, **named):
    return function(x.permute(0, 3, 1, 2), *arguments, **named).permute(0, 2, 3, 1)


def conv(w, name, x, stride=1, pad=(0, 0, 0, 0)):
    weight = w[f"{name}/weight"].permute(3, 2, 0, 1)
    return on_images(f.conv2d, on_images(f.pad, x, pad), weight, w.get(f"{name}/bias"), stride)


def batchnorm(w, name, x):
    mean, variance = w[f"{name}/running"]
    return on_images(f.batch_norm, x, mean, variance, w[f"{name}/gain"], w[f"{name}/bias"], True)


def layernorm(w, name, x):
    return f.layer_norm(x, x.shape[-1:], w[f"{name}/gain"], w.get(f"{name}/bias"))


def attention(w, name, x, heads, causal=True):
    q, k, v = dense(w, f"{name}/qkv", x).unflatten(-1, (3, heads, -1)).permute(2, 0, 3, 1, 4)
    mixed = f.scaled_dot_product_attention(q, k, v, is_causal=causal)
    return dense(w, f"{name}/output", mixed.transpose(1, 2).flatten(2))


def lstm(w, name, x):
    """Keras's order of gates is PyTorch's."""
    weights = [w[f"{name}/weight"].T, w[f"{name}/recurrent"].T, w[f"{name}/bias"]]
    weights = [t.contiguous() for t in (*weights, torch.zeros_like(weights[2]))]
    state = x.new_zeros(1, len(x), weights[1].shape[1])
    return torch.lstm(x, (state, state), weights, True, 1, 0.0, True, False, True)[0]


def post_norm(w, x):
    x = dense(w, "dense_1", x)
    x = layernorm(w, "layernorm_1", x + f.gelu(dense(w, "residual_1/dense_1", x)))
    return x + f.relu(batchnorm(w, "residual_2/batchnorm_1", x))


def resnet(w, x):
    one = (1, 1, 1, 1)
    x = f.relu(batchnorm(w, "batchnorm_1", conv(w, "conv_1", x, pad=one)))
    for number, stride in enumerate((1, 1, 2), 1):
        at = f"residual_{number}"
        y = f.relu(batchnorm(w, f"{at}/batchnorm_1", conv(w, f"{at}/conv_1", x, stride, one)))
        y = batchnorm(w, f"{at}/batchnorm_2", conv(w, f"{at}/conv_2", y, pad=one))
        if stride > 1:
            x = batchnorm(w, f"{at}/projection_norm", conv(w, f"{at}/projection", x, stride))
        x = f.relu(x + y)
    return x.mean((1, 2))


def gpt(w, ids):
    x = w["embedding_1/weight"][ids] + w["positions_1/weight"]
    for number in (1, 3):
        at = f"residual_{number}"
        x = x + attention(w, f"{at}/attention_1", layernorm(w, f"{at}/layernorm_1", x), 3)
        at = f"residual_{number + 1}"
        wide = dense(w, f"{at}/dense_1", layernorm(w, f"{at}/layernorm_1", x))
        x = x + dense(w, f"{at}/dense_2", f.gelu(wide, approximate="tanh"))
    return layernorm(w, "layernorm_1", x) @ w["embedding_1/weight"].T


def nested(w, x):
    x = f.tanh(dense(w, "dense_1", x))
    inner = x + f.relu(dense(w, "residual_1/residual_1/dense_1", f.gelu(x)))
    return dense(w, "residual_1/projection", x) + dense(w, "residual_1/dense_1", inner)


def pooled(pool):
    return lambda w, x: on_images(pool, conv(w, "conv_1", x))


def block(channels, stride):
    first, second = (
        f"conv({channels},3,stride={s},pad=1,bias=false) batchnorm" for s in (stride, 1)
    )
    return f"residual{{{first} relu {second}}} relu"


# Images are 12 by 9, with 3 channels. Keras's `same` puts the odd pixel after the image.
IMAGE_MODELS = {
    "conv(5,3) conv(17,2x4) tanh": lambda w, x: f.tanh(
        conv(w, "conv_2", conv(w, "conv_1", x, 1, (1, 1, 1, 1)), 1, (1, 2, 0, 1))
    ),
    "conv(8,1) conv(4,3,stride=2)": lambda w, x: conv(
        w, "conv_2", conv(w, "conv_1", x), 2, (1, 1, 0, 1)
    ),
    "conv(4,1) conv(6,5,stride=3x2,pad=valid,bias=false)": lambda w, x: conv(
        w, "conv_2", conv(w, "conv_1", x), (3, 2)
    ),
    "conv(9,1) maxpool(2)": pooled(lambda x: f.max_pool2d(x, 2)),
    "conv(9,1) relu maxpool(2x3)": pooled(lambda x: f.max_pool2d(f.relu(x), (2, 3))),
    "conv(9,1) maxpool(3) tanh": pooled(lambda x: f.tanh(f.max_pool2d(x, 3))),
    "conv(9,1) tanh residual{maxpool(3,stride=1,pad=1)}": pooled(
        lambda x: f.tanh(x) + f.max_pool2d(f.tanh(x), 3, 1, 1)
    ),
    "conv(9,1) maxpool(3,stride=2,pad=1)": pooled(lambda x: f.max_pool2d(x, 3, 2, 1)),
    "conv(9,1) avgpool(3,stride=1,pad=same)": pooled(
        lambda x: f.avg_pool2d(x, 3, 1, 1, count_include_pad=False)
    ),
    "conv(9,1) globalpool": lambda w, x: conv(w, "conv_1", x).mean((1, 2)),
    "conv(9,1) globalpool(max=true)": lambda w, x: conv(w, "conv_1", x).amax((1, 2)),
    "conv(6,1,bias=false) batchnorm sigmoid": lambda w, x: f.sigmoid(
        batchnorm(w, "batchnorm_1", conv(w, "conv_1", x))
    ),
    "conv(13,1) layernorm": lambda w, x: layernorm(w, "layernorm_1", conv(w, "conv_1", x)),
    "reshape(54x6) positions attention(2,causal=false)": lambda w, x: attention(
        w, "attention_1", x.reshape(-1, 54, 6) + w["positions_1/weight"], 2, False
    ),
    f"conv(8,3,bias=false) batchnorm relu repeat(2){{{block(8, 1)}}} {block(16, 2)} globalpool": resnet,
    "dense(4) tanh residual{residual{gelu dense(4) relu} dense(7)}": nested,
    "dense(8) residual{dense(8) gelu} layernorm residual{batchnorm relu}": post_norm,
    "conv(40,1) conv(6,3,stride=2) gelu": lambda w, x: f.gelu(
        conv(w, "conv_2", conv(w, "conv_1", x), 2, (1, 1, 0, 1))
    ),
    "reshape(12x27) lstm(20) lstm(7,last=true)": lambda w, x: lstm(
        w, "lstm_2", lstm(w, "lstm_1", x.reshape(-1, 12, 27))
    )[:, -1],
}
GPT = (
    "embedding(24) positions repeat(2){residual{layernorm attention(3)} residual{layernorm dense(96) "
    "gelu(approx=true) dense(24)}} layernorm dense(outputs, bias=false, tied=true)"
)


@pytest.fixture(params=["cpu", "cuda"])
def project(request, tmp_path):
    project = Project(tmp_path)
    project.defaults = {"train": "x.npy", "batch": SAMPLES, "device": request.param, "seed": 3}
    if request.param == "cuda":
        if not SIMULATED.exists():
            pytest.skip("needs CUDA, NCCL and GCC")
        project.program = SIMULATED
    return project


def assert_close(ours, theirs, share, name):
    np.testing.assert_allclose(
        ours, theirs, rtol=0, atol=share * np.abs(theirs).max() + 2e-7, err_msg=name
    )


def compare(project, loss_of):
    """A batch is all samples, so their order does not matter."""
    start = project.train(stop_after=0).weights()
    w = {name: torch.tensor(values, dtype=torch.float64) for name, values in start.items()}
    trained = {name: t.requires_grad_() for name, t in w.items() if not name.endswith("running")}
    # A larger epsilon keeps Adam from magnifying gradients that are zero but for rounding.
    groups = [{"params": [t], "weight_decay": 0.1 * (t.dim() > 1)} for t in trained.values()]
    optimizer = torch.optim.AdamW(groups, lr=0.002, eps=1e-4)
    losses = []
    for step in range(10):
        optimizer.zero_grad()
        loss = loss_of(w)
        loss.backward()
        losses.append(loss.item())
        if step == 0:  # After one step, SGD's momentum is the gradient.
            gradients = project.train(steps=1, momentum=0.9).weights(group="optimizer/momentum")
            for name, tensor in trained.items():
                assert_close(gradients[name], tensor.grad.numpy(), 2e-5, name)
        optimizer.step()
    run = project.train(
        steps=10, optimizer="adamw", lr=0.002, epsilon=1e-4, weight_decay=0.1, checkpoint_every=10
    )
    assert run.losses == pytest.approx(losses, rel=2e-5, abs=2e-6)
    for name, values in run.weights().items():
        np.testing.assert_allclose(
            values, w[name].detach().numpy(), rtol=0, atol=2e-5, err_msg=name
        )


def compare_bf16(project, loss_of):
    """Rounding differs in detail, so each gradient must be about as near the exact one as PyTorch's."""
    start = project.train(stop_after=0).weights()

    def gradients_in(dtype):
        w = {name: torch.tensor(values).to(dtype) for name, values in start.items()}
        trained = {
            name: t.requires_grad_() for name, t in w.items() if not name.endswith("running")
        }
        loss_of(w).backward()
        return {name: t.grad.double().numpy() for name, t in trained.items()}

    exact, theirs = gradients_in(torch.float64), gradients_in(torch.bfloat16)
    ours = project.train(steps=1, momentum=0.9, precision="bf16").weights(
        group="optimizer/momentum"
    )
    errors = []
    for name, wanted in exact.items():
        error, their_error = (np.linalg.norm(each[name] - wanted) for each in (ours, theirs))
        # A single relu that rounds to the other side of zero moves a short vector by 2%.
        assert error <= 2 * their_error + 0.025 * np.linalg.norm(wanted), name
        errors.append(error / np.linalg.norm(wanted))
    assert max(errors) > 1e-4, "nothing was rounded"


def type_of(w):
    return next(iter(w.values())).dtype


@pytest.mark.parametrize("check", [compare, compare_bf16])
@pytest.mark.parametrize("layers", IMAGE_MODELS)
def test_images(project, layers, check):
    random = np.random.default_rng(1)
    x, y = random.normal(size=(SAMPLES, 12, 9, 3)).astype(np.float32), np.arange(SAMPLES) % 4
    np.save(project.folder / "x.npy", x)
    np.save(project.folder / "y.npy", y)
    project.defaults |= {
        "train_labels": "y.npy",
        "label_smoothing": 0.1,
        "model": f"{layers} flatten dense(outputs)",
    }
    last = "dense_2" if layers.startswith("dense") else "dense_1"

    def loss_of(w):
        logits = dense(w, last, IMAGE_MODELS[layers](w, torch.tensor(x).to(type_of(w))).flatten(1))
        return f.cross_entropy(logits, torch.tensor(y), label_smoothing=0.1)

    check(project, loss_of)


@pytest.mark.parametrize("check", [compare, compare_bf16])
def test_gpt(project, check):
    ids = np.random.default_rng(2).integers(0, 37, SAMPLES * CONTEXT - 5)
    np.save(project.folder / "x.npy", ids)
    project.defaults |= {"model": GPT, "context": CONTEXT, "micro_batch": 4}
    labels = torch.tensor([*ids, *[-100] * 5])
    inputs = torch.tensor([0, *ids, *[0] * 4]).reshape(SAMPLES, CONTEXT)
    check(project, lambda w: f.cross_entropy(gpt(w, inputs).flatten(0, 1), labels))
