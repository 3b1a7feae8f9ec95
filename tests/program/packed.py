"""Packs scripts/gpu-check, unpacks it elsewhere, and runs it."""

import re
import shutil
import subprocess
import sys

import pytest
from launch import ROOT

needs_bundle = pytest.mark.skipif(not shutil.which("orted"), reason="a bundle needs Open MPI 4")


def unpacked(program, folder):
    archive = folder / "check.tar.gz"
    pack = ["env", f"LOCKSTEP_PROGRAM={program}", ROOT / "scripts/gpu-check", "pack", archive]
    subprocess.run(pack, check=True)
    assert archive.stat().st_size <= 40 << 20
    (folder / "node").mkdir()
    subprocess.run(["tar", "xf", archive, "-C", folder / "node"], check=True)
    return folder / "node/gpu-check"


def start(folder, cwd, *words, through=(), **variables):
    environment = {"PATH": "/usr/bin:/bin", "PYTHON": sys.executable, "CUDA_HOME": cwd, **variables}
    return subprocess.Popen([*through, folder / "run", "--small", *words], cwd=cwd, env=environment)


def outcome(process, cwd):
    """Returns the exit status, each stage's verdict, and the report."""
    status = process.wait()
    report = (cwd / "gpu-report.txt").read_text()
    return status, dict(re.findall(r"^([\w-]+) \(\d+ s\): (.*)", report, re.MULTILINE)), report


def check(folder, cwd, *words, **variables):
    return outcome(start(folder, cwd, *words, **variables), cwd)
