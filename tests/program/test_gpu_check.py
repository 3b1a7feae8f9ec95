"""Rehearses scripts/gpu-check: packed, unpacked elsewhere, and run on the CPU and the simulator."""

import re
import shutil
import subprocess
import sys

import pytest
from launch import PROGRAM, ROOT
from simulated import SIMULATED, needs_simulator

pytestmark = pytest.mark.skipif(not shutil.which("orted"), reason="a bundle needs Open MPI 4")


def unpacked(program, folder):
    archive = folder / "check.tar.gz"
    pack = ["env", f"LOCKSTEP_PROGRAM={program}", ROOT / "scripts/gpu-check", "pack", archive]
    subprocess.run(pack, check=True)
    assert archive.stat().st_size <= 40 << 20
    (folder / "node").mkdir()
    subprocess.run(["tar", "xf", archive, "-C", folder / "node"], check=True)
    return folder / "node/gpu-check"


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return unpacked(PROGRAM, tmp_path_factory.mktemp("real"))


def check(folder, cwd, *words, **variables):
    """Returns the exit status, each stage's verdict, and the report."""
    environment = {"PATH": "/usr/bin:/bin", "PYTHON": sys.executable, "CUDA_HOME": cwd, **variables}
    command = [folder / "run", "--small", *words]
    status = subprocess.run(command, cwd=cwd, env=environment, check=False).returncode
    report = (cwd / "gpu-report.txt").read_text()
    return status, dict(re.findall(r"^(\w+) \(\d+ s\): (.*)", report, re.MULTILINE)), report


def test_the_program_needs_only_the_c_library_from_the_node(real):
    listed = subprocess.check_output(["ldd", real / "libexec/lockstep"], text=True)
    outside = [path for path in re.findall(r"=> (\S+)", listed) if not path.startswith(str(real))]
    assert "libmpi" in listed
    assert [
        path for path in outside if not re.search(r"/lib(c|m|dl|rt|pthread|resolv)\.so", path)
    ] == []


def test_on_the_cpu(real, tmp_path):
    status, verdicts, report = check(real, tmp_path, "--device", "cpu", "--peak-tflops", "1")
    assert status == 0 and len(verdicts) == 10, report
    assert verdicts.pop("hook") in ("ok", "skipped: it needs PyTorch")
    assert {name for name in verdicts if verdicts[name] != "ok"} == {"memcheck", "racecheck"}
    assert (
        re.search(r"Lockstep .* [\d,]+ tokens/s, .*% of the peak", report) and "images/s" in report
    )
    assert len(re.findall(r"^ +[\d.]+ ms +\d+ x \w+", report, re.MULTILINE)) == 20
    assert re.search(r"encode fp16 .* \d+%", report)
    assert check(real, tmp_path, "repeat")[::2] == (2, report), "an old report must be kept"


def test_it_goes_on_without_a_gpu(real, tmp_path):
    status, verdicts, _ = check(real, tmp_path, "nccl", "gpt2", CUDA_VISIBLE_DEVICES="")
    assert status == 1 and list(verdicts) == ["node", "nccl", "gpt2"]
    assert "found no GPU" in verdicts["nccl"] and "found no GPU" in verdicts["gpt2"]


def stand_in_for_sanitizer(folder, body):
    (folder / "bin").mkdir()
    (folder / "bin/compute-sanitizer").write_text(f"#!/bin/sh\n{body}\n")
    (folder / "bin/compute-sanitizer").chmod(0o755)


def test_a_stage_that_hangs_is_ended(real, tmp_path):
    stand_in_for_sanitizer(tmp_path, '[ "$2" = racecheck ] || { echo so far; sleep 600; }')
    status, verdicts, report = check(real, tmp_path, "memcheck", "racecheck", "--seconds", "3")
    assert status == 1 and "so far" in report
    assert verdicts["memcheck"] == "FAILED: its time was up" and verdicts["racecheck"] == "ok"


@needs_simulator
def test_on_the_simulator_with_its_libraries_in_wheels(tmp_path):
    folder = unpacked(SIMULATED, tmp_path)
    for link in SIMULATED.parents[1].glob("support/simulated_gpu/lib*.so.*"):
        wheel = tmp_path / "site-packages/nvidia" / link.name.split(".")[0] / "lib"
        wheel.mkdir(parents=True)
        (wheel / link.name).symlink_to(folder / "lib/libsimulated_gpu.so")
    stand_in_for_sanitizer(tmp_path, 'echo "== ERROR SUMMARY: 0 errors"; shift 8; exec "$@"')
    stages = ["repeat", "nccl", "racecheck", "gpt2", "resnet50", "--seconds", "200"]
    status, verdicts, report = check(
        folder, tmp_path, *stages, PYTHONPATH=tmp_path / "site-packages"
    )
    assert status == 0 and set(verdicts.values()) == {"ok"}, report
    assert "nvidia/libnccl/lib/libnccl.so.2" in report and "over NCCL" in report
    assert "x product of bf16" in report and "All checks hold" in report
