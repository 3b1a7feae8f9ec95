"""Token ids, against the tokenizers library."""

import gzip
import json

import numpy as np
import pytest
import transformers
from hub import END, done, make_tokenizer, mixed_text, refusal
from launch import Project


@pytest.fixture
def project(tmp_path):
    make_tokenizer("gpt2").save(str(tmp_path / "tokenizer.json"))
    return Project(tmp_path)


def ids_of(project, *words):
    done(project, "tokenize", *words, "--tokenizer", ".", "--out", "ids.npy")
    return np.load(project.folder / "ids.npy").tolist()


@pytest.mark.parametrize(
    "kind",
    ["gpt2", "smollm", "llama", "qwen2", "spaced", "llama2", "metaspace", "gemma", "unknown"],
)
def test_ids_are_the_librarys(project, kind):
    tokenizer = make_tokenizer(kind)
    tokenizer.save(str(project.folder / "tokenizer.json"))
    documents = [mixed_text(40, seed) + "\r\n \r" * (seed % 2) for seed in range(300)]
    documents += ["a" * 50_000, " " * 50_000 + "x", "7" * 50_000, "\0"]
    lines = [json.dumps({"text": text}) + "\n" for text in documents]
    (project.folder / "a.jsonl").write_text("".join(lines))
    documents.append(
        mixed_text(170_000 if kind in ("llama", "spaced", "llama2") else 1000)
    )  # The long one is cut.
    (project.folder / "b.txt").write_text(documents[-1])
    encoded = [each.ids for each in tokenizer.encode_batch(documents)]
    expected = [i for ids in encoded for i in (ids if ids[-1:] == [0] else [*ids, 0])]
    for threads in (1, 3):
        assert ids_of(project, "a.jsonl", "b.txt", "--threads", threads) == expected


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("gpt2", {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True}),
        ("gpt2", {"split_special_tokens": True}),
        ("gpt2", {"added_tokens_decoder": {"420": {"content": "[A]", "special": True}}}),
        ("llama2", {"tokenizer_class": "LlamaTokenizer"}),
        ("llama2", {"tokenizer_class": "LlamaTokenizer", "legacy": True}),
    ],
)
def test_settings_beside_the_tokenizer_are_obeyed_as_in_transformers(project, kind, settings):
    make_tokenizer(kind).save(str(project.folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": END} | settings
    (project.folder / "tokenizer_config.json").write_text(json.dumps(settings))
    text = mixed_text(500) + "end"
    (project.folder / "a.jsonl").write_text(json.dumps({"text": text}))
    theirs = transformers.AutoTokenizer.from_pretrained(project.folder)(text).input_ids
    assert ids_of(project, "a.jsonl") == [*theirs, 0]


def test_files_as_people_save_them(project):
    text = "one two\nthree\n"
    (project.folder / "clean.txt").write_text(text)
    (project.folder / "windows.txt.gz").write_bytes(
        gzip.compress(text.replace("\n", "\r\n").encode("utf-8-sig"))
    )
    expected = ids_of(project, "clean.txt")
    path = project.folder / "tokenizer.json"
    old = json.loads(path.read_text())
    old["model"]["merges"] = [" ".join(pair) for pair in old["model"]["merges"]]
    path.write_text(json.dumps(old, indent=1), encoding="utf-8-sig", newline="\r\n")
    assert ids_of(project, "windows.txt.gz") == expected


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "normalizer Lowercase"),
        ({"pre_tokenizer": {"type": "Whitespace"}}, "pre_tokenizer Whitespace"),
        (
            {"pre_tokenizer": {"type": "Split", "behavior": "Isolated", "pattern": {"Regex": "("}}},
            "Oniguruma",
        ),
        ({"model": {"type": "WordPiece"}}, "WordPiece"),
        ({"model": {"byte_fallback": True}}, "byte_fallback"),
        ({"model": {"vocab": {"a": 2**40}, "merges": []}}, "limit"),
        ({"model": {"vocab": {"a": 0}, "merges": ["a b"]}}, "merge"),
        ({"added_tokens": [{"id": 0, "content": END, "single_word": True}]}, "single_word"),
    ],
)
def test_what_is_not_built_is_named(project, change, named):
    path = project.folder / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    (project.folder / "a.txt").write_text("a")
    assert named in refusal(project, "tokenize", "a.txt", "--tokenizer", path, "--out", "ids.npy")


def test_no_other_file_is_overwritten(project):
    (project.folder / "a.txt").write_text("a")
    np.save(project.folder / "mine.npy", [1, 2])
    assert "would overwrite" in refusal(
        project, "tokenize", "a.txt", "--tokenizer", ".", "--out", "mine.npy"
    )


def test_training_on_text_or_its_ids_is_the_same_and_resumes_without_the_tokenizer(project):
    (project.folder / "a.txt").write_text(mixed_text(2000))
    ids_of(project, "a.txt")
    model = "embedding(16) residual{rmsnorm attention(2, rope=100)} dense(outputs)"
    project.defaults = {"model": model, "context": 16, "batch": 4, "steps": 6, "device": "cpu"}
    whole = project.train(train="ids.npy", tokenizer="tokenizer.json")
    project.train(train="a.txt", tokenizer=".", out="run", stop_after=3)
    (project.folder / "tokenizer.json").unlink()
    assert project.train(train="a.txt", out="run").digest == whole.digest
    scores = [
        project.json("eval", "run/latest.h5", "--data", name) for name in ("a.txt", "ids.npy")
    ]
    assert scores[0] == scores[1]
    make_tokenizer("qwen2").save(str(project.folder / "tokenizer.json"))
    assert "another tokenizer" in project.attempt(train="ids.npy", tokenizer=".").error()
