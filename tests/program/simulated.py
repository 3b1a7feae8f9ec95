"""Runs the program on the simulated GPU."""

import json

import numpy as np
import pytest
from launch import BUILD, ROOT

SIMULATED = BUILD / "tests/gpu/lockstep_simulated"
needs_simulator = pytest.mark.skipif(
    not SIMULATED.exists(), reason="the simulated GPU needs CUDA, NCCL's header and GCC"
)


def made_up_data(project, example, samples):
    """Flags that give an example zeros of the right shape, in place of its data."""
    if example in ("gpt", "gpt2", "llama"):
        # A corpus of 1,000 samples leaves one to validate.
        np.save(project.folder / "ids.npy", np.zeros(1025 * 1024 * 2, np.uint16))
        (project.folder / "text.txt").write_text("and so on\n" * 2000)
        text = ["--train", "text.txt", "--valid", "text.txt"]
        return text if example == "gpt" else ["--train", "ids.npy"]
    shape, classes = ((256, 256, 3), 1000) if example == "resnet50" else ((28, 28), 10)
    np.lib.format.open_memmap(project.folder / "images.npy", "w+", np.uint8, (samples, *shape))[
        0
    ] = 255
    np.save(project.folder / "labels.npy", np.full(samples, classes - 1))
    return [
        *["--train", "images.npy", "--train-labels", "labels.npy"],
        *["--valid", "images.npy", "--valid-labels", "labels.npy", "--valid-every", 1000],
    ]


def steps_in(lines, count):
    """The launches of some steps, each from its first loss to the next step's."""
    steps = []
    has_updated = True
    for line in lines:
        launch = json.loads(line)
        if launch["name"] == "SoftmaxLoss" and has_updated:
            has_updated = False
            if len(steps) == count:
                return steps
            steps.append([])
        has_updated |= launch["name"] == "Update"
        if steps:
            steps[-1].append(launch)
    raise AssertionError("the run ended too soon")


def count_steps(project, example, samples, *flags, count=1):
    """Trains an example at its full size with no kernel running, and ends it before it saves."""
    project.environment |= {
        "SIMULATED_COUNT_ONLY": "1",
        "SIMULATED_LOG": "/dev/stdout",
        "SIMULATED_MEMORY": "80000",
    }
    config = ["--config", ROOT / f"examples/{example}.ini", "--out", next(project.names)]
    process = project.start(
        SIMULATED, "train", *config, *made_up_data(project, example, samples), *flags
    )
    try:
        return steps_in(process.stdout, count)
    finally:
        process.kill()
        log = process.communicate()[1]
        assert "error" not in log and "simulated GPU:" not in log, log
