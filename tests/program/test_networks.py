"""Convolutional, residual and transformer models. tests/pytorch has their arithmetic."""

import re

import numpy as np
import pytest
from launch import CODECS, LONG, ROOT

RESNET = (
    "conv(16,3) batchnorm relu maxpool(2) residual{conv(32,3,stride=2) batchnorm relu dropout(0.1) "
    "conv(32,3,pad=1) batchnorm} relu globalpool dense(outputs)"
)
GPT = (
    "embedding(48) positions repeat(2){residual{layernorm attention(4)} "
    "residual{layernorm dense(96) gelu dense(48)}} layernorm dense(outputs, tied=true)"
)
NO_ARRAYS = dict.fromkeys(["train_labels", "valid", "valid_labels", "momentum", "epochs"])


@pytest.fixture
def images(project):
    project.defaults |= {
        "model": RESNET,
        "crop": "7x8",
        "crop_pad": 1,
        "flip": True,
        "normalize": True,
    }
    project.defaults |= {"epochs": None, "steps": 11}
    return project


@pytest.fixture
def text(project):
    (project.folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 150)
    project.defaults |= NO_ARRAYS | {
        "train": "text.txt",
        "tokens": "bytes",
        "context": 52,
        "model": GPT,
    }
    project.defaults |= {
        "optimizer": "adamw",
        "lr": 0.01,
        "batch": 7,
        "steps": 11,
        "valid_split": 0.1,
    }
    return project


@pytest.mark.parametrize("codec", [*CODECS, "vote"])
def test_the_bits_survive_threads_ranks_and_a_resume(request, codec):
    project = request.getfixturevalue("images" if codec in ("fp16", "2bit", "vote") else "text")
    project.defaults |= {"codec": codec, "shards": 3}
    if codec == "vote":
        project.defaults |= {"optimizer": "lion", "lr": 0.001}
    project.train(2, out="moved", stop_after=6)
    resumed, whole = project.train(out="moved", threads=3), project.train(threads=1)
    assert resumed.digest == whole.digest
    assert resumed.summary["valid"] == whole.summary["valid"]


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize(
    ("data", "settings"),
    [
        ("images", {"max_norm": 0.5}),
        ("text", {"micro_batch": 2}),
        ("text", {"model": "embedding(20) lstm(70) lstm(33) dense(outputs)"}),
        ("text", {"model": "embedding(20) lstm(9) softmax_forest(16, gate=5)", "context": 9}),
    ],
)
def test_16_bit_runs_follow_fp32_and_keep_their_bits(request, data, settings, precision):
    """A resume makes the working copy anew, so it also shows that each step left that up to date."""
    project = request.getfixturevalue(data)
    project.defaults |= settings | {"shards": 3}
    exact = project.train()
    project.defaults["precision"] = precision
    project.train(2, out="moved", stop_after=6)
    resumed, whole = project.train(out="moved", threads=3), project.train(threads=1)
    assert resumed.digest == whole.digest != exact.digest
    assert resumed.summary["valid"] == whole.summary["valid"]
    assert {array.dtype for array in whole.weights().values()} == {np.dtype("float32")}
    if precision == "bf16":  # fp16 skips its first steps, while it finds a loss scale.
        assert whole.losses == pytest.approx(exact.losses, rel=0.03)


def test_a_cpu_without_bf16_products_widens_them_and_says_so(images):
    exact = images.train()
    images.environment["DNNL_MAX_CPU_ISA"] = "AVX2"
    run = images.train(precision="bf16")
    assert "but saves no time" in run.log and "no time" not in exact.log
    assert run.losses == pytest.approx(exact.losses, rel=0.03)


def test_bf16_halves_the_memory_of_activations(text):
    def mib(precision):
        log = text.train(context=2000, stop_after=0, valid_split=None, precision=precision).log
        return float(re.search(r"([\d.]+) MiB for the activ", log)[1])

    assert 0.5 <= mib("bf16") / mib("fp32") < 0.53


def test_the_operations_of_a_step_are_counted(text):
    run = text.train(2)
    weights = 2 * (4 * 48 * 48 + 2 * 48 * 96) + 48 * 256
    attention = 2 * 2 * 48 * (52 + 1) / 2
    assert run.summary["flops_per_step"] == 6 * (weights + attention) * 52 * 7
    assert re.search(r"tokens/s\s+[\d.]+ [MG]FLOP/s", run.log)


def test_the_first_layer_counts_no_gradient_for_its_input(project):
    run = project.train(model="conv(5,3,stride=2) flatten dense(7) dense(outputs)", epochs=1)
    outputs = len(run.weights()["dense_2/bias"])
    products = 2 * 4 * 5 * 5 * 9 + 3 * (100 * 7 + 7 * outputs)
    assert run.summary["flops_per_step"] == 2 * products * 61


def test_a_gpt_learns_a_text_and_writes_it_past_its_context(text):
    # A context that is prime to the line's length shows the model every alignment of it.
    run = text.train(context=13, steps=800, lr=0.003, schedule="cosine", batch=16)
    written = text.call(
        "generate", run.folder / "latest.h5", "--prompt", "the quick", "--temperature", 0
    )
    assert written.stdout.startswith("the quick brown fox jumps over the lazy dog\n" * 2)


def test_shared_embeddings_and_positions_take_four_bits(text):
    """With two ranks, each sends its whole gradient once. A block is 512 values and a scale."""
    model = "embedding(64) positions dense(64,bias=false) dense(outputs,bias=false,tied=true)"
    sent = {
        codec: text.train(2, model=model, context=64, codec=codec).summary["bytes_sent_per_step"]
        for codec in ("1bit", "4bit")
    }
    assert sent["4bit"] - sent["1bit"] == 64 * 64 * 3 / 8
    assert sent["4bit"] == pytest.approx((256 + 64 + 64) * 64 * 260 / 512, abs=200)


def test_variation_is_for_training_alone(images):
    still = {
        "crop_pad": None,
        "flip": None,
        "crop": None,
        "lr": 0,
        "model": "conv(4,3) flatten dense(outputs)",
    }
    plain, flipped, shifted = (
        images.train(**still | more) for more in ({}, {"flip": True}, {"crop_pad": 2})
    )
    assert len({tuple(run.losses) for run in (plain, flipped, shifted)}) == 3
    assert plain.summary["valid"] == flipped.summary["valid"] == shifted.summary["valid"]


def test_scoring_takes_the_centre_with_the_training_set_s_scale(project):
    random = np.random.default_rng(1)
    x = (random.normal(size=(200, 6, 7, 3)) * [1, 10, 100] + [5, -50, 0]).astype(np.float32)
    y = np.arange(200) % 20
    for name in ("train", "valid"):
        np.save(project.folder / f"{name}.npy", x)
        np.save(project.folder / f"{name}-labels.npy", y)
    run = project.train(model="flatten dense(outputs)", crop="6x5", normalize=True, epochs=1)
    data = project.json("inspect", run.folder / "latest.h5")["data"]
    centre = x[:, :, 1:6].astype(float)
    assert data["mean"] == pytest.approx(centre.mean((0, 1, 2)), abs=1e-4)
    assert data["deviation"] == pytest.approx(centre.std((0, 1, 2)), rel=1e-5)
    weights = run.weights()
    normal = (centre - data["mean"]) / data["deviation"]
    logits = normal.reshape(200, -1) @ weights["dense_1/weight"] + weights["dense_1/bias"]
    rivals = (logits > logits[np.arange(200), y][:, None]).sum(1)
    scores = project.json(
        "eval", run.folder / "latest.h5", "--data", "valid.npy", "--labels", "valid-labels.npy"
    )
    assert scores == run.summary["valid"]
    assert (scores["accuracy"], scores["top5_accuracy"]) == (
        (rivals < 1).mean(),
        (rivals < 5).mean(),
    )


def test_memory_grows_linearly_with_the_context(text):
    def activations(context):
        words = text.train_words(context=context, valid_split=None, batch=2, dry_run=True)
        return text.json(*words)["memory"]["device"]["activations"]

    assert activations(2000) == pytest.approx(4 * activations(500), rel=0.03)


@pytest.mark.parametrize(
    ("model", "causes"),
    [
        ("conv(4,9)", ["layer 1, conv(4,9)", "9x9 is larger than its image of 8x9"]),
        ("maxpool(4) residual{maxpool(3)}", ["layer 2.1", "residual_1/maxpool_1", "larger"]),
        ("attention(2)", ["layer 1, attention(2)", "2 heads do not divide its width of 9"]),
        ("relu residual{conv(4,3,pad=valid)}", ["layer 2, residual", "[8, 9] into [6, 7, 4]"]),
        ("residual{flatten}", ["layer 1, residual", "no projection"]),
        ("repeat(100){repeat(100){relu}}", ["layer 1.1.1, relu", "limit of 4,096"]),
        ("residual{" * 17 + "relu" + "}" * 17, ["residual is nested beyond the limit of 16"]),
        ("residual{relu", ["brace after residual is not closed"]),
        ("relu{tanh}", ["layer 1, relu", "no layers in braces"]),
        ("flatten conv(3,1)", ["layer 2", "takes images"]),
        ("dense(9,tied=true)", ["layer 1", "embedding"]),
    ],
)
def test_an_error_points_at_the_layer(project, model, causes):
    message = project.attempt(model=f"{model} flatten dense(outputs)").error()
    assert all(cause in message for cause in causes), message


@pytest.mark.parametrize(
    ("layers", "culprit"),
    [("attention(2,causal=false)", "attention_1"), ("flatten dense(40) reshape(5x8)", "dense_1")],
)
def test_a_language_model_may_not_see_ahead(text, layers, culprit):
    message = text.attempt(model=f"embedding(8) {layers} dense(outputs)", context=5).error()
    assert f"{culprit} would see the tokens that it is to predict" in message


def test_statistics_that_see_ahead_get_a_note(text):
    assert (
        "statistics of batchnorm_1" in text.train(model="embedding(8) batchnorm dense(outputs)").log
    )
    assert "statistics" not in text.train().log


@pytest.mark.skipif(not LONG, reason="takes a minute and 6 GB")
def test_the_large_examples_have_the_published_sizes_and_take_steps(project):
    random = np.random.default_rng(0)
    np.save(project.folder / "ids.npy", random.integers(0, 50257, 9000))
    np.save(project.folder / "x.npy", random.integers(0, 256, (8, 256, 256, 3), np.uint8))
    np.save(project.folder / "y.npy", np.arange(992, 1000))
    project.defaults = {"stop_after": 2, "device": "cpu"}
    gpt = project.train(
        config=ROOT / "examples/gpt2.ini", train="ids.npy", batch=1, valid_split=0.2
    )
    assert "124,439,808 parameters" in gpt.log
    assert gpt.losses[0] == pytest.approx(np.log(50257), abs=0.3)
    files = {"train": "x.npy", "train_labels": "y.npy", "valid": "x.npy", "valid_labels": "y.npy"}
    resnet = project.train(config=ROOT / "examples/resnet50.ini", batch=4, **files)
    assert f"{25_557_032 + 53_120:,} parameters" in resnet.log  # With the running statistics.
