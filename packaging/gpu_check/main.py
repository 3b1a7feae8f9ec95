"""Checks Lockstep on this node's GPU, goes on after any failure, and writes one report."""

import argparse
import platform
import shutil
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import correctness
import speed
from node import PROGRAM, Stage, StageFailed, StageSkipped, find_libraries, lockstep_environment

# With what it takes to end a stage that overruns, this keeps the whole under eight minutes.
TOTAL_SECONDS = 465
RESERVED_SECONDS = 40  # Of those, for each stage that is yet to come.
LONGEST_LOG = 40_000
# Each with its limit in seconds. Those that compile PyTorch's models go last.
STAGES: dict[str, tuple[Callable[[Stage], None], int]] = {
    "selftest": (correctness.selftest, 100),
    "repeat": (correctness.repeat, 30),
    "nccl": (correctness.nccl, 60),
    "hook": (correctness.hook, 60),
    "codecs": (speed.codecs, 30),
    "memcheck": (correctness.memcheck, 60),
    "racecheck": (correctness.racecheck, 60),
    "gpt2": (speed.gpt2, 150),
    "resnet50": (speed.resnet50, 180),
}


def describe_node(stage: Stage) -> None:
    stage.findings += [platform.platform(), f"Python {platform.python_version()}"]
    stage.findings += [f"found {path}" for path in find_libraries()]
    stage.findings.append(stage.run(PROGRAM, "--version").strip())
    if shutil.which("nvidia-smi"):
        query = [
            "--query-gpu=name,driver_version,compute_cap,compute_mode,memory.total",
            "--format=csv",
        ]
        stage.findings += stage.run("nvidia-smi", *query).splitlines()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=f"Default: {', '.join(STAGES)}.")
    parser.add_argument(
        "--report", type=Path, default=Path("gpu-report.txt"), help="Default: %(default)s."
    )
    parser.add_argument(
        "--seconds", type=float, help="A limit for each stage, in place of their own and the total."
    )
    parser.add_argument(
        "--precision",
        choices=["bf16", "fp16"],
        default="bf16",
        help="fp16 is for GPUs before the A100.",
    )
    parser.add_argument(
        "--peak-tflops", type=float, help="The GPU's dense bf16 rate, if it is not known here."
    )
    parser.add_argument(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu is for a rehearsal."
    )
    parser.add_argument(
        "--small", action="store_true", help="Tiny models and few checks, for a rehearsal."
    )
    arguments = parser.parse_args()
    for name in arguments.stages:
        if name not in STAGES:
            parser.error(f"there is no stage {name}: choose from {', '.join(STAGES)}")
    try:
        arguments.report.open("x").close()
    except OSError as error:
        parser.error(f"cannot make {arguments.report}: {error.strerror}. Choose another --report")
    return arguments


def verdict_of(work: Callable[[Stage], None], stage: Stage) -> str:
    try:
        work(stage)
    except StageSkipped as reason:
        return f"skipped: {reason}"
    except StageFailed as failure:
        return f"FAILED: {failure}"
    except Exception as error:  # noqa: BLE001  (The other stages must still get their turn.)
        stage.log.append(traceback.format_exc())
        return f"FAILED: {error!r}"
    return "ok"


def main() -> int:
    arguments = parse_arguments()
    environment = lockstep_environment(find_libraries())
    chosen = {name: STAGES[name] for name in arguments.stages or STAGES}
    end = time.monotonic() + TOTAL_SECONDS
    summaries: list[str] = []
    logs: list[str] = []
    failed = False
    for number, (name, (work, limit)) in enumerate(
        ({"node": (describe_node, 15)} | chosen).items()
    ):
        start = time.monotonic()
        latest = end - RESERVED_SECONDS * (len(chosen) - number)
        deadline = start + arguments.seconds if arguments.seconds else min(start + limit, latest)
        with tempfile.TemporaryDirectory() as scratch:
            settings = (
                arguments.device,
                arguments.precision,
                arguments.small,
                arguments.peak_tflops,
            )
            stage = Stage(*settings, environment, Path(scratch), deadline)
            verdict = verdict_of(work, stage)
        failed |= verdict.startswith("FAILED")
        heading = f"{name} ({time.monotonic() - start:.0f} s): {verdict}"
        summaries.append("\n    ".join([heading, *stage.findings]))
        print(summaries[-1], flush=True)
        logs += [f"\n==== {name}", *(text[-LONGEST_LOG:] for text in stage.log)]
        # After each stage, so that a job that is cut off still leaves a report.
        arguments.report.write_text("\n".join([*summaries, *logs]) + "\n")
    print(f"The report is {arguments.report}. It names this host, and paths on it.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
