"""The stages that say whether Lockstep computes rightly on this node."""

import array
import importlib.util
import re
import sys

from node import (
    BUNDLE,
    PROGRAM,
    Stage,
    StageFailed,
    StageSkipped,
    Trained,
    find_sanitizer,
    first_gpu,
    require_loopback,
)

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


def run_selftest(stage: Stage, *words: object) -> None:
    """Says how far it came, also if it fails or is cut off."""
    try:
        stage.run(*words)
    finally:
        lines = stage.last_output().splitlines()
        signs = ("FAILED", "fallback path", "SUMMARY")
        stage.findings += [line.lstrip("= ") for line in lines if any(s in line for s in signs)]
        stage.findings.append(f"checks that hold: {sum('  ok' in line for line in lines)}")
        rows = [line for line in lines if "  ok" in line or "  FAILED" in line]
        if rows and "All checks hold." not in lines:
            stage.findings.append(f"the last check that ended: {rows[-1].split('  ')[0]}")


def selftest(stage: Stage) -> None:
    run_selftest(stage, *selftest_words(stage, timed=True))


def sanitize(stage: Stage, *flags: str) -> None:
    sanitizer = find_sanitizer()
    if sanitizer is None or stage.device != "cuda":
        raise StageSkipped("it needs a GPU and compute-sanitizer")
    words = [sanitizer, *flags, "--error-exitcode", 1, "--target-processes", "all"]
    try:
        run_selftest(stage, *words, *selftest_words(stage, timed=False))
    except StageFailed:
        if "Device not supported" in stage.last_output():  # It says so under gVisor.
            raise StageSkipped("compute-sanitizer does not support this device") from None
        raise


def memcheck(stage: Stage) -> None:
    # The libraries find out what a GPU has by calls that fail.
    sanitize(stage, "--tool", "memcheck", "--report-api-errors", "no")


def racecheck(stage: Stage) -> None:
    sanitize(stage, "--tool", "racecheck", "--kernel-name", "kns=lockstep")


def short_run(stage: Stage, optimizer: str = "adamw") -> list[object]:
    """A text in which each token decides the next."""
    tokens = 37
    ids = array.array("H", (7 * i % tokens for i in range(4096)))
    text = stage.save_array("cycle", "<u2", (len(ids),), ids.tobytes())
    steps = 16 if stage.small else 200
    return [
        *["--train", text, "--vocab-size", tokens, "--context", 16, "--model", SMALL_GPT],
        *["--optimizer", optimizer, "--lr", 0.01, "--batch", 4, "--steps", steps],
    ]


def check_learns(stage: Stage, run: Trained) -> None:
    start, end = run.metrics[0]["loss"], run.metrics[-1]["loss"]
    stage.findings.append(f"the loss goes from {start:.3f} to {end:.3f}")
    if not end < 0.6 * start:
        raise StageFailed("it does not learn")


def repeat(stage: Stage) -> None:
    first, second = (stage.train(*short_run(stage)) for _ in range(2))
    stage.findings.append(f"digests: {first.digest}, {second.digest}")
    check_learns(stage, first)
    if first.digest != second.digest:
        raise StageFailed("two runs give different bits")


def transport(stage: Stage) -> str:
    return "nccl" if stage.device == "cuda" else "mpi"


def train_on_two_ranks(stage: Stage, *flags: object, resume: bool = False) -> Trained:
    """They share a GPU, and pose as two hosts, without which NCCL would refuse them."""
    ranks = [
        [f"NCCL_HOSTID={host}", f"LOCKSTEP_NODE={host}", f"CUDA_VISIBLE_DEVICES={first_gpu()}"]
        for host in ("first", "second")
    ]
    link = ["--transport", transport(stage), "--timeout", "20s"]
    return stage.train(*flags, *link, ranks=ranks, resume=resume)


def nccl(stage: Stage) -> None:
    for codec in ("1bit",) if stage.small else ("1bit", "fp16"):
        flags = [*short_run(stage), "--shards", 2, "--codec", codec]
        if train_on_two_ranks(stage, *flags).digest != stage.train(*flags).digest:
            raise StageFailed(f"under {codec}, two ranks give other bits than one")
        stage.findings.append(
            f"{codec}: two ranks over {transport(stage)} give the bits of one rank"
        )


def local_steps(stage: Stage) -> None:
    flags = [*short_run(stage, "muon"), "--shards", 2, "--codec", "2bit"]
    flags += ["--sync-every", 4, "--sync-delay", 2]
    alone = stage.train(*flags)
    check_learns(stage, alone)
    train_on_two_ranks(stage, *flags, "--stop-after", 9)  # An average is then on its way.
    if train_on_two_ranks(stage, *flags, resume=True).digest != alone.digest:
        raise StageFailed("two workers that pause in a round give other bits than one rank")
    stage.findings.append("two workers that pause in a round give the bits of one rank")


def run_with_package(stage: Stage, script: str, *words: str) -> None:
    if importlib.util.find_spec("torch") is None:
        raise StageSkipped("it needs PyTorch")
    command = [sys.executable, "-B", BUNDLE / "gpu_check" / script, stage.device, *words]
    environment = stage.environment | {"PYTHONPATH": ":".join([str(BUNDLE / "python"), *sys.path])}
    try:
        stage.run(*command, environment=environment)
    except StageFailed:
        # A process has one libstdc++. If PyTorch's is too old for liblockstep, the bundle's is the
        # newer, and serves both.
        too_old = rf"(GLIBCXX|CXXABI)_\S+ not found \(required by {re.escape(str(BUNDLE))}"
        if not re.search(too_old, stage.last_output()):
            raise
        environment["LD_PRELOAD"] = str(BUNDLE / "lib/libstdc++.so.6")
        stage.run(*command, environment=environment)


def hook(stage: Stage) -> None:
    require_loopback()
    for backend in ("gloo", "nccl") if stage.device == "cuda" else ("gloo",):
        run_with_package(stage, "two_ranks.py", backend)
        stage.findings.append(f"over {backend}, lockstep.torch gives the CPU's bits, and learns")


def sites(stage: Stage) -> None:
    run_with_package(stage, "local_sites.py")
    stage.findings.append("two sites of lockstep.torch learn, and end with the same weights")
