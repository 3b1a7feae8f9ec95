"""The real cuDNN accepts every graph that the examples, long contexts and selftest build, and needs
the workspace that the simulator assumes. Asking it takes no GPU."""

import functools
import json
import subprocess

import pytest
from launch import BUILD, ROOT, Project
from long_contexts import OTHER_SHAPES, llama_flags
from simulated import SIMULATED, count_steps, needs_simulator

ASK = BUILD / "tests/gpu/ask_cudnn"
pytestmark = [
    needs_simulator,
    pytest.mark.skipif(not ASK.exists(), reason="the build has no cuDNN"),
]
ATTENTION, ATTENTION_BACKWARD = 3, 4
# Multiprocessors, the KiB of shared memory and the threads in each, and the MiB of L2 cache.
GPUS = {
    75: (40, 64, 1024, 4),  # T4
    80: (108, 163, 2048, 40),  # A100
    89: (142, 99, 1536, 96),  # L40S
    90: (132, 227, 2048, 50),  # H100
    100: (148, 227, 2048, 126),  # B200
    120: (170, 99, 1536, 96),  # RTX 5090
}


def described_gpu(architecture):
    """A GPU in cuDNN's words."""
    multiprocessors, shared_kib, threads, cache_mib = GPUS[architecture]
    return {
        "deviceName": "described",
        "deviceVer": 10 * architecture,
        "driverVer": 13000,
        "multiProcessorCount": multiprocessors,
        "maxSharedMemoryPerBlockOptin": shared_kib << 10,
        "l2CacheSize": cache_mib << 20,
        "smClockRateKHz": 1980000,
        "memClockRateKHz": 2619000,
        "totalGlobalMem": 80 << 30,
        "warpSize": 32,
        "maxSharedMemoryPerBlock": 49152,
        "reservedSharedMemoryPerBlock": 1024,
        "maxRegistersPerSM": 65536,
        "regsPerBlock": 65536,
        "maxCtasPerSM": threads // 64,
        "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": threads,
        "maxBlockSize": [1024, 1024, 64],
        "maxGridSize": [2**31 - 1, 65535, 65535],
        "supportCoopLaunch": 1,
        "pciDeviceId": 0,
        "isTccDriver": 0,
        "cudaDeviceId": 0,
    }


@functools.cache
def answers(graphs, architecture):
    with graphs.open("rb") as specs:
        lines = subprocess.run(
            [ASK, str(architecture), json.dumps(described_gpu(architecture))],
            stdin=specs,
            env={"LD_LIBRARY_PATH": ASK.with_name("driver")},
            stdout=subprocess.PIPE,
            text=True,
            check=True,
        ).stdout.splitlines()
    return [json.loads(line) for line in lines]


@pytest.fixture(scope="module")
def graphs(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("graphs"))
    project.environment["SIMULATED_GRAPHS"] = "graphs"
    for config in sorted(ROOT.glob("examples/*.ini")):
        text = config.read_text()
        # One GPU cannot hold the largest, whose attention is among the shapes below.
        if ("conv(" in text or "attention(" in text) and config.stem != "llama-8b":
            count_steps(project, config.stem, 256, count=0)
            if "precision = bf16" not in text:
                count_steps(project, config.stem, 256, "--precision", "bf16", count=0)
    llama_1b = [(context, 16384 // context) for context in (2048, 8192, 16384)]
    for shape in llama_1b + [shape for shape, _, _ in OTHER_SHAPES]:
        count_steps(project, "llama", 0, *llama_flags(*shape), count=0)
    project.program = SIMULATED
    del project.environment["SIMULATED_LOG"]
    assert "conv and attention run" in project.call("selftest", "--timed-mib", 0).stdout
    return project.folder / "graphs"


@pytest.mark.parametrize("architecture", [80, 89, 90, 100, 120])
def test_each_graph_has_a_deterministic_engine(graphs, architecture):
    found = answers(graphs, architecture)
    print(len(found), "graphs")
    assert {graph["kind"] for graph in found} == set(range(5))
    assert [graph for graph in found if "refusal" in graph] == []


def test_the_simulator_asks_for_attention_what_an_h100_does(graphs):
    """So the splits that gpu_budget counts are those of an H100."""
    attention = [graph for graph in answers(graphs, 90) if graph["kind"] >= ATTENTION]
    assert max(graph["workspace"] for graph in attention) > 16 << 30
    for graph in attention:
        assert graph["workspace"] == pytest.approx(graph["assumed"], abs=256), graph


@pytest.mark.parametrize("architecture", [80, 89, 100, 120])
def test_no_other_gpu_needs_more_for_a_long_context(graphs, architecture):
    """A split takes the workspace to grow in proportion to the samples and the heads."""
    backward = [g for g in answers(graphs, architecture) if g["kind"] == ATTENTION_BACKWARD]
    long = [graph for graph in backward if graph["sizes"][0][2] >= 1024]
    assert len(long) > 20
    for graph in long:
        # The B200's engine writes out no scores.
        least = 0 if architecture == 100 else 0.95
        assert least <= graph["workspace"] / graph["assumed"] <= 1, graph


def test_cudnn_can_say_no(graphs):
    """Turing has no fused attention."""
    forward = [graph for graph in answers(graphs, 75) if graph["kind"] == ATTENTION]
    assert forward and all("refusal" in graph for graph in forward)
