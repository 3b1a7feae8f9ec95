"""The real cuDNN accepts every graph that the examples and selftest build. That needs no GPU."""

import json
import subprocess

import pytest
from launch import BUILD, ROOT, Project
from simulated import SIMULATED, count_steps, needs_simulator

ASK = BUILD / "tests/gpu/ask_cudnn"
pytestmark = [
    needs_simulator,
    pytest.mark.skipif(not ASK.exists(), reason="the build has no cuDNN"),
]


def described_gpu(architecture):
    """An A100 or an H100, in cuDNN's words."""
    hopper = architecture == 90
    return {
        "deviceName": "described",
        "deviceVer": 10 * architecture,
        "driverVer": 13000,
        "multiProcessorCount": 132 if hopper else 108,
        "maxSharedMemoryPerBlockOptin": 232448 if hopper else 166912,
        "l2CacheSize": (50 if hopper else 40) << 20,
        "smClockRateKHz": 1980000 if hopper else 1410000,
        "memClockRateKHz": 2619000 if hopper else 1593000,
        "totalGlobalMem": 80 << 30,
        "warpSize": 32,
        "maxSharedMemoryPerBlock": 49152,
        "reservedSharedMemoryPerBlock": 1024,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "maxCtasPerSM": 32,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 2048,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "supportCoopLaunch": 1,
        "pciDeviceId": 0,
        "isTccDriver": 0,
        "cudaDeviceId": 0,
    }


def answers(graphs, architecture):
    with graphs.open("rb") as specs:
        return subprocess.run(
            [ASK, str(architecture), json.dumps(described_gpu(architecture))],
            stdin=specs,
            env={"LD_LIBRARY_PATH": ASK.with_name("driver")},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.splitlines()


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("graphs"))
    project.environment["SIMULATED_GRAPHS"] = "graphs"
    for config in sorted(ROOT.glob("examples/*.ini")):
        text = config.read_text()
        if "conv(" in text or "attention(" in text:
            count_steps(project, config.stem, 256, count=0)
            if "precision = bf16" not in text:
                count_steps(project, config.stem, 256, "--precision", "bf16", count=0)
    project.program = SIMULATED
    del project.environment["SIMULATED_LOG"]
    assert "conv and attention run" in project.call("selftest", "--timed-mib", 0).stdout
    return project.folder / "graphs"


@pytest.mark.parametrize("architecture", [80, 90])
def test_each_graph_has_a_deterministic_engine(graphs, architecture):
    lines = answers(graphs, architecture)
    print(len(lines), "graphs")
    assert {line.split()[1] for line in lines} == set("01234")
    assert [line for line in lines if not line.endswith(": supported")] == []


def test_cudnn_can_say_no(graphs):
    """Turing has no fused attention."""
    refused = [line for line in answers(graphs, 75) if line.startswith("kind 3")]
    assert refused and not any(line.endswith(": supported") for line in refused)
