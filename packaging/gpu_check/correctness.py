"""The stages that say whether Lockstep computes rightly on this node."""

import array
import importlib.util
import os
import sys

from node import BUNDLE, PROGRAM, Stage, StageFailed, StageSkipped, find_sanitizer

SMALL_GPT = (
    "embedding(32) positions residual{layernorm attention(2)} "
    "residual{layernorm dense(128) gelu(approx=true) dense(32)} "
    "layernorm dense(outputs, bias=false, tied=true)"
)
# The codecs, and the softmax with its loss, are where threads share most.
SMALL_CHECKS = "encode 1bit,softmax loss,logits"


def selftest_words(stage: Stage, timed: bool) -> list[object]:
    words: list[object] = [PROGRAM, "selftest", "--device", stage.device]
    if stage.small:
        return [*words, "--timed-mib", 0, "--only", SMALL_CHECKS]
    return words if timed else [*words, "--timed-mib", 0]


def selftest(stage: Stage) -> None:
    try:
        stage.run(*selftest_words(stage, timed=True))
    finally:
        lines = stage.log[-1].splitlines()
        stage.findings += [line for line in lines if "FAILED" in line or "fallback path" in line]
        stage.findings.append(f"checks that hold: {sum('  ok' in line for line in lines)}")


def sanitize(stage: Stage, *flags: str) -> None:
    sanitizer = find_sanitizer()
    if sanitizer is None or stage.device != "cuda":
        raise StageSkipped("it needs a GPU and compute-sanitizer")
    output = stage.run(
        *[sanitizer, *flags, "--error-exitcode", 1, "--target-processes", "all"],
        *selftest_words(stage, timed=False),
    )
    stage.findings += [line.lstrip("= ") for line in output.splitlines() if "SUMMARY" in line]


def memcheck(stage: Stage) -> None:
    # The libraries find out what a GPU has by calls that fail.
    sanitize(stage, "--tool", "memcheck", "--report-api-errors", "no")


def racecheck(stage: Stage) -> None:
    sanitize(stage, "--tool", "racecheck", "--kernel-name", "kns=lockstep")


def short_run(stage: Stage) -> list[object]:
    """A text in which each token decides the next."""
    tokens = 37
    ids = array.array("H", (7 * i % tokens for i in range(4096)))
    text = stage.save_array("cycle", "<u2", (len(ids),), ids.tobytes())
    return [
        *["--train", text, "--vocab-size", tokens, "--context", 16, "--model", SMALL_GPT],
        *[
            "--optimizer",
            "adamw",
            "--lr",
            0.01,
            "--batch",
            4,
            "--steps",
            16 if stage.small else 200,
        ],
    ]


def repeat(stage: Stage) -> None:
    first, second = (stage.train(*short_run(stage)) for _ in range(2))
    start, end = first.metrics[0]["loss"], first.metrics[-1]["loss"]
    digests = [run.summary["weights_digest"] for run in (first, second)]
    stage.findings += [f"the loss goes from {start:.3f} to {end:.3f}", f"digests: {digests}"]
    if not end < 0.6 * start:
        raise StageFailed("it does not learn")
    if digests[0] != digests[1]:
        raise StageFailed("two runs give different bits")


def nccl(stage: Stage) -> None:
    """Two ranks share a GPU, and pose as two hosts, without which NCCL would refuse them."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    ranks = [
        [f"NCCL_HOSTID={host}", f"LOCKSTEP_NODE={host}", f"CUDA_VISIBLE_DEVICES={gpu}"]
        for host in ("first", "second")
    ]
    transport = "nccl" if stage.device == "cuda" else "mpi"
    for codec in ("1bit",) if stage.small else ("1bit", "fp16"):
        flags = [*short_run(stage), "--shards", 2, "--codec", codec]
        alone = stage.train(*flags)
        together = stage.train(*flags, "--transport", transport, "--timeout", "20s", ranks=ranks)
        if alone.summary["weights_digest"] != together.summary["weights_digest"]:
            raise StageFailed(f"under {codec}, two ranks give other bits than one")
        stage.findings.append(f"{codec}: two ranks over {transport} give the bits of one rank")


def hook(stage: Stage) -> None:
    if importlib.util.find_spec("torch") is None:
        raise StageSkipped("it needs PyTorch")
    script = BUNDLE / "gpu_check/two_ranks.py"
    environment = stage.environment | {"PYTHONPATH": ":".join([str(BUNDLE / "python"), *sys.path])}
    for backend in ("gloo", "nccl") if stage.device == "cuda" else ("gloo",):
        stage.run(sys.executable, "-B", script, stage.device, backend, environment=environment)
        stage.findings.append(f"over {backend}, lockstep.torch gives the CPU's bits, and learns")
