"""Checks Lockstep on this node's GPU, goes on after any failure, and writes one report."""

import argparse
import functools
import platform
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from pathlib import Path

import correctness
import speed
from node import (
    INTERRUPTIONS,
    PROGRAM,
    Stage,
    StageFailed,
    StageSkipped,
    find_libraries,
    lockstep_environment,
    loopback_fault,
)

# With what it takes to end a stage that overruns, this keeps the whole under eight minutes.
TOTAL_SECONDS = 465
LONGEST_LOG = 40_000


class Interrupted(BaseException):
    """A signal has ended the check. No stage may take that for a failure and go on."""


def describe_node(stage: Stage) -> None:
    stage.findings += [platform.platform(), f"Python {platform.python_version()}"]
    stage.findings += [f"found {path}" for path in find_libraries()]
    homes = [name for name in ("CUDNN_HOME", "NCCL_HOME") if name in stage.environment]
    stage.findings += [f"{name} is {stage.environment[name]}" for name in homes]
    if fault := loopback_fault():
        stage.findings.append(fault)
    stage.findings.append(stage.run(PROGRAM, "--version").strip())
    if shutil.which("nvidia-smi"):
        query = [
            "--query-gpu=name,driver_version,compute_cap,compute_mode,memory.total",
            "--format=csv",
        ]
        stage.findings += stage.run("nvidia-smi", *query).splitlines()


# Each with the seconds that are reserved for it. What a first run on a GPU needs most goes first.
STAGES: dict[str, tuple[Callable[[Stage], None], int]] = {
    "node": (describe_node, 10),
    "selftest": (correctness.selftest, 90),
    "llama": (speed.llama, 85),
    "gpt2": (speed.gpt2, 40),
    "resnet50": (speed.resnet50, 55),
    "codecs": (speed.codecs, 10),
    "repeat": (correctness.repeat, 10),
    "nccl": (correctness.nccl, 30),
    "local-steps": (correctness.local_steps, 25),
    "hook": (correctness.hook, 25),
    "sites": (correctness.sites, 10),
    "memcheck": (correctness.memcheck, 25),
    "racecheck": (correctness.racecheck, 25),
    "compiled": (speed.compiled, 25),
}


def deadlines(names: list[str]) -> dict[str, int]:
    """In seconds from the start. A stage may use all but what is reserved for those after it."""
    return {
        name: TOTAL_SECONDS - sum(STAGES[later][1] for later in names[number + 1 :])
        for number, name in enumerate(names)
    }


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


def interrupt(number: int, _frame: object) -> None:
    raise Interrupted(signal.Signals(number).name)


def main() -> int:
    arguments = parse_arguments()
    for number in INTERRUPTIONS:
        signal.signal(number, interrupt)
    new_stage = functools.partial(
        Stage,
        arguments.device,
        arguments.precision,
        arguments.small,
        arguments.peak_tflops,
        lockstep_environment(find_libraries()),
        arguments.report,
        [],
    )
    names = list(dict.fromkeys(["node", *(arguments.stages or STAGES)]))
    began = time.monotonic()
    summaries: list[str] = []
    logs: list[str] = []
    failed = interrupted = False
    for name, latest in deadlines(names).items():
        start = time.monotonic()
        deadline = start + arguments.seconds if arguments.seconds else began + latest
        logs.append(f"\n==== {name}")
        # Before each stage, so that a job that is killed still leaves a report.
        arguments.report.write_text("\n".join([*summaries, *logs]) + "\n")
        with tempfile.TemporaryDirectory() as scratch:
            stage = new_stage(Path(scratch), deadline)
            try:
                verdict = verdict_of(STAGES[name][0], stage)
            except Interrupted as cause:
                verdict, interrupted = f"FAILED: {cause} ended the check", True
        failed |= verdict.startswith("FAILED")
        heading = f"{name} ({time.monotonic() - start:.0f} s): {verdict}"
        summaries.append("\n    ".join([heading, *stage.findings]))
        print(summaries[-1], flush=True)
        logs += [text[-LONGEST_LOG:] for text in stage.log]
        if interrupted:
            break
    arguments.report.write_text("\n".join([*summaries, *logs]) + "\n")
    print(f"The report is {arguments.report}. It names this host, and paths on it.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
