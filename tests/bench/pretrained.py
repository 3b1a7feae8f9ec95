"""Tokenizing, fine-tuning and generation with real models, beside Hugging Face and llama.cpp."""

import json
import os
import shutil
import statistics
import sys
import sysconfig
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from huggingface_hub import snapshot_download
from large import PRECISIONS
from measure import PROGRAM, ROOT, output_of

MODELS = {"GPT-2": "openai-community/gpt2", "SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct"}
ODD_TEXT = (
    "Les na\u00efves cafe\u0301s \u65e5\u672c\u8a9e\u306e\u6587\u3002 \ud55c\uad6d\uc5b4 \U0001f642"
    "\U0001f469\u200d\U0001f4bb\u00a0\u2003\t \u3000\n\n \u0416\u0438\u0437\u043d\u044c 2024\u00bd "
)
PROMPT = "1, 2, 3, 4, 5, 6, 7,"  # No model ends this text early.
NEW_TOKENS = 128
STEPS = 7
ROUNDS = 3


@contextmanager
def imported(name: str) -> Iterator[tuple[str, Path]]:
    """The model's folder, and a scratch folder with its checkpoint, base.h5."""
    folder = snapshot_download(MODELS[name], allow_patterns=["*.json", "model.safetensors"])
    with tempfile.TemporaryDirectory() as scratch:
        output_of(PROGRAM, "import", folder, "--out", f"{scratch}/base.h5")
        yield folder, Path(scratch)


def timed(*words: str) -> tuple[str, float, float]:
    """What a command prints, its seconds, and its peak memory in MiB."""
    with tempfile.NamedTemporaryFile("r") as usage:
        start = time.perf_counter()
        printed = output_of("/usr/bin/time", "-f", "%M", "-o", usage.name, *words)
        return printed, time.perf_counter() - start, int(usage.read()) / 1024


def peer(*words: str, keeps_memory: bool = True) -> tuple[float, float]:
    """Told to keep what it frees, malloc spares PyTorch page faults, but takes more memory."""
    malloc = ["MALLOC_MMAP_MAX_=0", f"MALLOC_TRIM_THRESHOLD_={2**34}"] if keeps_memory else []
    script = str(ROOT / "tests/bench/pretrained_peer.py")
    printed, _, mib = timed("env", "OMP_PROC_BIND=true", *malloc, sys.executable, script, *words)
    return float(printed.split()[-1]), mib


def write_corpus(path: Path) -> None:
    """10 MB in documents of 4,000 characters: the Bible, Python's library, and odd text."""
    code = sorted(Path(sysconfig.get_path("stdlib")).glob("*/*.py"))
    sources = [
        (ROOT / "data/kjv/train.txt").read_text()[:4_000_000],
        "".join(file.read_text(errors="replace") for file in code)[:4_500_000],
        "".join(np.random.default_rng(1).choice(list(ODD_TEXT), 900_000)),
    ]
    documents = [text[at : at + 4000] for text in sources for at in range(0, len(text), 4000)]
    path.write_text(
        "".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in documents)
    )


def tokenizing_rows() -> Iterator[list[str]]:
    for name in MODELS:
        with imported(name) as (folder, scratch):
            text, ours, theirs = (
                str(scratch / file) for file in ("a.jsonl", "ours.npy", "theirs.npy")
            )
            write_corpus(Path(text))
            times = [
                (
                    peer("tokenize", folder, text, theirs)[0],
                    timed(PROGRAM, "tokenize", text, "--tokenizer", folder, "--out", ours)[1],
                )
                for _ in range(ROUNDS)
            ]
            slow, fast = np.median(times, axis=0)
            same = "Yes" if np.array_equal(np.load(ours), np.load(theirs)) else "No"
            size = os.path.getsize(text) / 1e6
            yield [
                name,
                f"{size / slow:.1f}",
                f"{size / fast:.1f}",
                f"**{slow / fast:.1f}x**",
                same,
            ]


def lockstep_tuning(scratch: Path, precision: str) -> tuple[float, float]:
    np.save(scratch / "ids.npy", np.random.default_rng(1).integers(0, 49152, STEPS * 1024))
    mib = timed(
        *[PROGRAM, "train", "--init", f"{scratch}/base.h5", "--train", f"{scratch}/ids.npy"],
        *[
            "--documents",
            "joined",
            "--context",
            "256",
            "--batch",
            "4",
            "--epochs",
            "1",
            "--precision",
            precision,
        ],
        *["--device", "cpu", "--out", f"{scratch}/run"],
    )[2]
    times = [json.loads(line)["step_ms"] for line in (scratch / "run/metrics.jsonl").open()]
    shutil.rmtree(scratch / "run")
    return statistics.median(times[2:]), mib


def tuning_rows() -> Iterator[list[str]]:
    with imported("SmolLM2") as (folder, scratch):
        for precision in PRECISIONS:
            theirs = peer("tune", folder, precision, str(STEPS))[0]
            their_mib = peer("tune", folder, precision, "3", keeps_memory=False)[1]
            ours, mib = lockstep_tuning(scratch, precision)
            yield [precision, *(f"{n:,.0f}" for n in (theirs, ours, their_mib, mib))]


def lockstep_rate(checkpoint: Path) -> float:
    """The time to load is taken off, as it is for the peers."""
    words = [PROGRAM, "generate", str(checkpoint), "--prompt", PROMPT, "--temperature", "0"]
    seconds = [timed(*words, "--device", "cpu", "--length", str(n))[1] for n in (1, 1 + NEW_TOKENS)]
    return NEW_TOKENS / (seconds[1] - seconds[0])


def llama_cpp_rate(folder: str, scratch: Path) -> float:
    peer("gguf", folder, f"{scratch}/model.gguf")
    words = [
        "-m",
        f"{scratch}/model.gguf",
        "-p",
        "0",
        "-n",
        str(NEW_TOKENS),
        "-t",
        "2",
        "-o",
        "json",
    ]
    return json.loads(output_of("llama-bench", *words))[0]["avg_ts"]


def generation_rows() -> Iterator[list[str]]:
    for name in MODELS:
        with imported(name) as (folder, scratch):
            rates = [
                [
                    *(
                        peer("generate", folder, p, PROMPT, str(NEW_TOKENS))[0]
                        for p in ("fp32", "bf16")
                    ),
                    lockstep_rate(scratch / "base.h5"),
                ]
                for _ in range(ROUNDS)
            ]
            *theirs, ours = np.median(rates, axis=0)
            has_llama = name == "SmolLM2" and shutil.which("llama-bench")
            llama = f"{llama_cpp_rate(folder, scratch):.0f}" if has_llama else ""
            yield [
                name,
                *(f"{rate:.0f}" for rate in theirs),
                llama,
                f"{ours:.0f}",
                f"**{ours / max(theirs):.2f}x**",
            ]
