import gzip
import json
import re
from collections import Counter

import h5py
import numpy as np
import pytest
import reference
from launch import BUILD

NGRAM = "embedding(16) flatten dense(90) tanh"
MODELS = {
    "tree": f"{NGRAM} dropout(0.1) softmax_tree(4)",
    "forest": f"{NGRAM} batchnorm softmax_forest(5, gate=6)",
    "full": f"{NGRAM} dense(outputs)",
    "lstm": "embedding(16) lstm(33) dropout(0.1) lstm(20) softmax_tree(4)",
    "lstm-full": "embedding(16) lstm(33) dense(outputs)",
}


def lines(count, seed):
    """Each counts up from a random word to w29, so only its first word is a surprise."""
    starts = np.random.default_rng(seed).integers(30, size=count)
    return "".join(" ".join(f"w{n}" for n in range(start, 30)) + "\n" for start in starts)


@pytest.fixture
def texts(project):
    (project.folder / "train.txt").write_text(lines(120, 1) + "rare café\n")
    (project.folder / "valid.txt").write_text(lines(45, 2))
    project.defaults = {"train": "train.txt", "valid": "valid.txt", "model": MODELS["tree"]}
    project.defaults |= {
        "optimizer": "adagrad",
        "lr": 0.1,
        "batch": 37,
        "epochs": 2,
        "device": "cpu",
    }
    return project


def tokens_of(run, path):
    with h5py.File(run.folder / "latest.h5") as file:
        words = json.loads(file["vocabulary"][()])["words"]
    return [words.index(word) for word in path.read_text().replace("\n", " </s> ").split()], words


@pytest.mark.parametrize("name", MODELS)
def test_each_model_learns_and_keeps_the_same_bits(texts, name):
    texts.defaults |= {"model": MODELS[name], "shards": 4, "codec": "1bit", "max_norm": 3}
    texts.defaults |= {"batch": 7, "epochs": 10} if "lstm" in name else {}
    first = texts.train(1, test="valid.txt")
    assert (
        first.summary["valid"]["perplexity"] < 2 and first.summary["test"] == first.summary["valid"]
    )
    texts.train(3, out="moved", stop_after=20)
    for run in (texts.train(4, allreduce="ring"), texts.train(2, out="moved", threads=3)):
        assert (run.digest, run.losses) == (first.digest, first.losses)
    scores = texts.json("eval", first.folder / "latest.h5", "--data", "valid.txt", ranks=3)
    assert scores == first.summary["valid"]
    prompt = "w27 w28 w29\nw1 w2 w3 w4"
    words = ["--prompt", prompt, "--temperature", 0, "--length", 12]
    said = texts.call("generate", first.folder / "latest.h5", *words).stdout
    numbers = [int(number) for number in re.findall(r"w(\d+)", said)[6:]]
    assert said.startswith(prompt) and (np.diff(numbers) == 1).sum() >= 5, said


@pytest.mark.parametrize("name", ["tree", "lstm"])
def test_ranks_and_pieces_change_only_rounding(texts, name):
    texts.defaults |= {"model": MODELS[name], "codec": "fp32", "optimizer": "sgd", "clip_norm": 0.2}
    alone = texts.train(1)
    for run in (texts.train(3), texts.train(2, micro_batch=5), texts.train("aab")):
        assert run.losses == pytest.approx(alone.losses, rel=1e-4)
    assert sum(line["samples"] for line in alone.metrics) == 2 * len(
        tokens_of(alone, texts.folder / "train.txt")[0]
    )


@pytest.mark.parametrize(
    "settings", [{"optimizer": "adam"}, {"optimizer": "lion", "codec": "vote"}]
)
def test_ranks_with_no_rows_resume_exactly(texts, settings):
    texts.defaults |= settings | {
        "batch": 2,
        "epochs": None,
        "steps": 20,
        "lr": 0.01,
        "epoch_size": 7,
    }
    texts.train(3, out="paused", stop_after=9)
    run = texts.train(3, out="paused")
    assert run.digest == texts.train(3).digest and run.summary["epochs"] == 5


@pytest.mark.skipif(not (BUILD / "tests/gpu").exists(), reason="needs CUDA, NCCL and GCC")
@pytest.mark.parametrize(("name", "transport"), [("forest", "nccl"), ("lstm", "mpi")])
def test_simulated_gpus_match_the_cpu(texts, name, transport):
    texts.defaults |= {"model": MODELS[name], "epochs": None, "steps": 6, "codec": "fp32"}
    texts.defaults |= {"max_norm": 0.5, "valid_size": 50, "optimizer": "sgd", "momentum": 0.9}
    cpu = texts.train(2)
    texts.program = BUILD / "tests/gpu/lockstep_simulated"
    texts.defaults |= {"device": "cuda", "transport": transport}
    gpu = texts.train(2)
    assert gpu.losses == pytest.approx(cpu.losses, rel=1e-4)
    texts.train(2, out="paused", stop_after=3)
    assert texts.train(2, out="paused").digest == gpu.digest
    assert texts.call("generate", gpu.folder / "latest.h5", "--length", 3).returncode == 0


def test_an_lstm_carries_its_state_as_numpy_does(texts):
    texts.defaults |= {"model": MODELS["lstm-full"], "valid": None, "batch": 1, "context": 4}
    run = texts.train(lr=0, epochs=1, out="run")
    ids, words = tokens_of(run, texts.folder / "train.txt")
    w = run.weights()
    hidden, cell, losses = np.zeros(33), np.zeros(33), []
    for before, label in zip([words.index("</s>"), *ids], ids, strict=False):
        sums = w["embedding_1/weight"][before] @ w["lstm_1/weight"] + hidden @ w["lstm_1/recurrent"]
        i, f, c, o = np.split(sums + w["lstm_1/bias"], 4)
        cell = cell / (1 + np.exp(-f)) + np.tanh(c) / (1 + np.exp(-i))
        hidden = np.tanh(cell) / (1 + np.exp(-o))
        losses.append(-reference.log_softmax((hidden @ w["dense_1/weight"])[None])[0, label])
    assert run.losses == pytest.approx(
        [np.mean(losses[i : i + 4]) for i in range(0, len(ids), 4)], rel=1e-5
    )


@pytest.mark.parametrize(("ranks", "batch"), [(1, 503), (3, 503), (3, 2)])
def test_batchnorm_tracks_the_whole_batch(project, ranks, batch):
    samples = np.load(project.folder / "train.npy").reshape(503, -1)[:batch] + 50
    np.save(project.folder / "train.npy", samples)
    np.save(project.folder / "train-labels.npy", np.arange(batch) % 5)
    project.defaults |= {"valid": None, "valid_labels": None, "batch": batch, "epochs": 1}
    run = project.train(ranks, model="batchnorm(momentum=0.5) dense(outputs)")
    expected = [samples.mean(axis=0) / 2, (1 + samples.var(axis=0, ddof=1)) / 2]
    np.testing.assert_allclose(run.weights()["batchnorm_1/running"], expected, rtol=2e-3, atol=1e-3)


def test_max_norm_limits_units_and_embeddings(texts):
    weights = texts.train(2, max_norm=0.3).weights()
    for name, values, axis in (
        ("dense_1/weight", ..., 0),
        ("embedding_1/weight", ..., 1),
        ("softmax_tree_1/nodes", np.s_[:, :-1], 1),
    ):
        assert np.linalg.norm(weights[name][values], axis=axis).max() == pytest.approx(
            0.3, rel=1e-4
        )


def test_a_step_sends_no_more_for_a_larger_table(texts):
    np.save(texts.folder / "ids.npy", np.arange(3000, dtype=np.uint16) % 50)
    texts.defaults |= {
        "train": "ids.npy",
        "valid": None,
        "epochs": 1,
        "model": f"{NGRAM} softmax_tree",
    }
    small, large = (
        texts.train(2, vocab_size=size).metrics[0]["bytes_sent"] for size in (8000, 80000)
    )
    assert large < 2 * small < 8000 * 16 * 2


def test_text_as_people_save_it(texts):
    text = (texts.folder / "train.txt").read_text()
    expected = texts.train().digest
    windows = ("\ufeff" + text.replace("\n", "\r\n\r\n")).encode()
    for contents in (
        windows,
        gzip.compress(windows),
        text.replace(" ", "\xa0").replace("\n", " \t\r").rstrip().encode(),
    ):
        (texts.folder / "saved").write_bytes(contents)
        assert texts.train(train="saved").digest == expected
    (texts.folder / "parts").mkdir()
    first, rest = text.split("\n", 1)
    (texts.folder / "parts/a.txt").write_text(first)
    (texts.folder / "parts/b.txt").write_text(rest)
    assert texts.train(train="parts").digest == texts.train(train="parts/*.txt").digest == expected


def test_the_vocabulary_keeps_the_commonest_with_their_counts(texts):
    counts = Counter((texts.folder / "train.txt").read_text().replace("\n", " </s> ").split())
    for settings, size in (({}, 34), ({"min_count": 2}, 32), ({"vocab_size": 10}, 10)):
        with h5py.File(texts.train(**settings).folder / "latest.h5") as file:
            saved = json.loads(file["vocabulary"][()])
        kept = dict(zip(saved["words"], saved["counts"], strict=True))
        assert len(kept) == size and sum(kept.values()) == counts.total()
        del kept["<unk>"]
        assert kept == {word: counts[word] for word in kept}
        assert sorted(kept.values()) == sorted(counts.values())[1 - size :]


def test_bytes_are_generated_by_seed(texts):
    run = texts.train(tokens="bytes", valid=None, valid_split=0.1, loss="softmax-tree", model=NGRAM)
    words = ["generate", run.folder / "latest.h5", "--top-k", 3, "--prompt", "w1", "--seed"]
    one, again, other = (texts.call(*words, seed).stdout for seed in (1, 1, 2))
    assert one == again != other and set(one) <= set("w0123456789 \n")


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (b"", "is empty"),
        (b" \n\n", "is empty"),
        (b"too short", "too short"),
        (b"\x7fELF\x02\x01\x01\x00\x00", "is binary"),
        ("some words".encode("utf-16")[:-1], "truncated"),
        ("some words".encode("utf-16-be"), "--encoding"),
        ("one\ncafé au lait".encode("latin-1"), "line 2"),
        (b"x" * 5_000_000, "over 1,000 bytes"),
    ],
    ids=range(8),
)
def test_bad_texts(texts, contents, cause):
    (texts.folder / "bad.txt").write_bytes(contents)
    error = texts.attempt(2, train="bad.txt").error()
    assert "bad.txt" in error and cause in error


def test_a_very_long_line_is_read(texts):
    (texts.folder / "long.txt").write_text("to be or not " * 1_000_000)
    assert "4,000,001 samples" in texts.train(train="long.txt", epochs=None, steps=1).log


def test_ids_out_of_range(texts):
    np.save(texts.folder / "ids.npy", np.arange(100) % 10)
    np.save(texts.folder / "more.npy", np.arange(100) % 11)
    np.save(texts.folder / "negative.npy", np.arange(100) - 1)
    assert "more.npy: token 10" in texts.attempt(train="ids.npy", valid="more.npy").error()
    assert "out of range" in texts.attempt(train="more.npy", valid=None, vocab_size=10).error()
    assert "out of range" in texts.attempt(train="negative.npy", valid=None).error()
