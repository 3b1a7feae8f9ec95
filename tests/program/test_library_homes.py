"""CUDNN_HOME and NCCL_HOME choose which copy of those libraries the program loads."""

import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from simulated import SIMULATED, needs_simulator
from test_cudnn_plans import ASK, described_gpu

pytestmark = needs_simulator
SIMULATOR = SIMULATED.parents[1] / "support/simulated_gpu"


def test_nccl_comes_from_its_home(project):
    """This copy of the program finds all of the simulator but its NCCL."""
    others, home = project.folder / "others", project.folder / "nccl"
    others.mkdir()
    for file in [*SIMULATOR.glob("libcublas*"), SIMULATOR / "libsimulated_gpu.so"]:
        (others / file.name).symlink_to(file)
    project.program = shutil.copy(SIMULATED, others)
    path = subprocess.check_output(["patchelf", "--print-rpath", SIMULATED], text=True).split()[0]
    kept = [folder for folder in path.split(":") if not folder.endswith("simulated_gpu")]
    path = ":".join([str(others), *kept])
    subprocess.run(["patchelf", "--force-rpath", "--set-rpath", path, project.program], check=True)
    project.environment["NCCL_HOME"] = str(home)
    project.defaults |= {"device": "cuda", "transport": "nccl", "epochs": None, "steps": 1}
    project.defaults |= {"model": "flatten dense(outputs)"}

    library = home / "lib64/libnccl.so.2"
    library.parent.mkdir(parents=True)
    library.touch()
    run = project.attempt(2)
    assert run.status != 0 and str(library) in run.log and "Set NCCL_HOME" in run.log, run.log
    library.unlink()
    library.symlink_to(SIMULATOR / "libsimulated_gpu.so")
    assert "over NCCL" in project.train(2).log


@pytest.mark.skipif(not ASK.exists(), reason="the build has no cuDNN")
def test_all_of_the_real_cudnn_comes_from_its_home(project):
    project.program = SIMULATED
    project.environment["SIMULATED_GRAPHS"] = "graphs"
    assert project.call("selftest", "--only", "fused attention in bf16").returncode == 0

    def ask(*folders, **variables):
        path = ":".join(map(str, [ASK.with_name("driver"), *folders]))
        with (project.folder / "graphs").open("rb") as graphs:
            done = subprocess.run(
                [ASK, "90", json.dumps(described_gpu(90))],
                stdin=graphs,
                env={"LD_LIBRARY_PATH": path, "LD_DEBUG": "libs", **variables},
                capture_output=True,
                text=True,
                check=False,
            )
        return done, [Path(file) for file in re.findall(r"init: (\S+/libcudnn\S+)", done.stderr)]

    usual, files = ask()
    assert usual.returncode == 0 and len(files) > 3
    home, other = project.folder / "site-packages/nvidia/cudnn", project.folder / "other"
    for folder in (home / "lib", other):
        folder.mkdir(parents=True)
        for file in files:
            (folder / file.name).symlink_to(file)
    at_home, loaded = ask(other, CUDNN_HOME=home)
    assert at_home.stdout == usual.stdout
    assert sorted(loaded) == sorted(home / "lib" / file.name for file in files)
    assert {file.parent for file in ask(other)[1]} == {other}

    (home / "lib/libcudnn.so.9").unlink()
    (home / "lib/libcudnn.so.9").touch()
    broken, _ = ask(CUDNN_HOME=home)
    assert "Set CUDNN_HOME" in broken.stdout + broken.stderr
