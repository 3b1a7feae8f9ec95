"""How scripts/demo and scripts/test configure a build. Nothing here is compiled or installed."""

import json
import os
import re
import shutil
import subprocess

import pytest
from launch import BUILD, ROOT


def cached(build, name):
    found = re.search(rf"^{name}:\w+=(.*)", (build / "CMakeCache.txt").read_text(), re.MULTILINE)
    return found and found[1]


def stand_in(folder, name, body):
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / "bin" / name).chmod(0o755)


def environment(folder, **variables):
    inherited = {k: v for k, v in os.environ.items() if not re.match("CUDAARCHS|CUDNN_", k)}
    return inherited | {"PATH": f"{folder}/bin:{os.environ['PATH']}"} | variables


CUDA_12 = "50 52 60 61 70 72 75 80 86 87 89 90"
CUDA_13 = "75 80 86 87 88 89 90 100 110 103 120 121"


@pytest.mark.parametrize(
    ("toolkit", "nvidia_smi", "earlier", "variables", "expected"),
    [
        (CUDA_13, "echo 9.0; echo 9.0", "", {}, "90"),
        (CUDA_13, "echo 8.6; echo 12.0", "", {}, "86;120"),
        (CUDA_12, "echo 10.0", "", {}, "90"),  # Only PTX can serve a GPU that nvcc does not know.
        (CUDA_13, "echo 7.0", "", {}, "75-virtual;80"),
        (CUDA_13, "echo NVML library version: 580.9; exit 18", "", {}, "75-virtual;80"),
        (CUDA_12, "exit 127", "", {}, "70-virtual;80"),
        (CUDA_13, "echo 9.0", "75", {}, "75;90"),
        (CUDA_13, "echo 9.0", "90-virtual", {}, "90-virtual;90"),
        (CUDA_13, "echo 9.0", "80;90-real", {}, "80;90-real"),
        (CUDA_13, "echo 9.0", "all-major", {}, "all-major"),
        (CUDA_13, "exit 127", "90", {}, "90"),
        (CUDA_13, "echo 9.0", "75", {"CUDAARCHS": "80;89"}, "80;89"),
    ],
)
def test_the_choice_of_architectures(tmp_path, toolkit, nvidia_smi, earlier, variables, expected):
    stand_in(tmp_path, "nvcc", f"printf 'sm_%s\\n' {toolkit}")
    stand_in(tmp_path, "nvidia-smi", nvidia_smi)
    settings = ["-DLOCKSTEP_LOCAL_GPUS=ON", f"-DCMAKE_CUDA_ARCHITECTURES={earlier}"]
    script = ["-DCUDAToolkit_NVCC_EXECUTABLE=nvcc", "-P", ROOT / "cmake/CudaArchitectures.cmake"]
    printed = subprocess.check_output(
        ["cmake", *settings, *script],
        env=environment(tmp_path, **variables),
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert f"architectures {expected}; set" in printed
    assert ("too new" in printed) == ("7.0" in nvidia_smi)


def wheel(folder, header, library):
    for file in (folder / "include" / header, folder / "lib" / library):
        file.parent.mkdir(parents=True)
        file.touch()
    return str(folder)


@pytest.mark.skipif(not cached(BUILD, "CMAKE_CUDA_ARCHITECTURES"), reason="the build has no CUDA")
def test_the_demo_builds_the_fast_path_and_the_tests_share_it(tmp_path):
    """In a copy of the sources, which has no frontend yet."""
    clone, build = tmp_path / "clone", tmp_path / "clone/build"
    left_out = {"runs", "data", *(path.name for path in ROOT.glob("[.b]*"))}
    shutil.copytree(ROOT, clone, ignore=lambda folder, _: left_out if folder == str(ROOT) else [])
    stand_in(tmp_path, "cmake", f'[ "$1" = --build ] || exec {shutil.which("cmake")} "$@"')
    stand_in(tmp_path, "dpkg-query", "echo installed")
    stand_in(tmp_path, "mpirun", "")
    stand_in(tmp_path, "ctest", "")
    pip = """[ "$2" = pip ] || exit 1
    while [ $# -gt 0 ] && [ "$1" != --target ]; do shift; done
    [ $# = 0 ] || { mkdir -p "$2/include" && touch "$2/include/cudnn_frontend.h"; }"""
    stand_in(tmp_path, "python3", pip)

    def run(script, *words, **variables):
        done = subprocess.run(
            [clone / "scripts" / script, *words],
            env=environment(tmp_path, LOCKSTEP_BUILD=str(build), **variables),
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        listed = json.loads((build / "compile_commands.json").read_text())
        return done.stderr, {entry["command"] for entry in listed}

    def command_for(name, commands):
        return next(command for command in commands if name in command)

    stand_in(tmp_path, "nvidia-smi", "exit 9")
    printed, _ = run("test", "-DLOCKSTEP_TESTS=OFF", "-DLOCKSTEP_CUDA=OFF")
    assert "Fetching" not in printed
    # This leaves an earlier choice of everything in the cache, and a frontend that is then removed.
    gone = tmp_path / "gone"
    _, earlier = run(
        "test", "-DLOCKSTEP_TESTS=OFF", "-DLOCKSTEP_CUDA=ON", CUDNN_FRONTEND_HOME=str(gone)
    )
    shutil.rmtree(gone, ignore_errors=True)
    assert "sm_90" not in command_for("reductions.cu", earlier)

    stand_in(tmp_path, "nvidia-smi", "echo 9.0")
    cudnn = wheel(tmp_path / "nvidia/cudnn", "cudnn_graph.h", "libcudnn.so.9")
    nccl = wheel(tmp_path / "nvidia/nccl", "nccl.h", "libnccl.so.2")
    printed, of_demo = run("demo", CUDNN_HOME=cudnn, NCCL_HOME=nccl)
    assert "Building with cuDNN" in printed and "without" not in printed
    assert (build / "cudnn-frontend/include/cudnn_frontend.h").exists()
    assert "sm_90" in command_for("reductions.cu", of_demo)
    of_cudnn = command_for("cuda/cudnn.cpp", of_demo)
    assert f'CUDNN_LIBRARIES=\\"{cudnn}/lib' in of_cudnn and f"{cudnn}/include" in of_cudnn
    of_nccl = command_for("lockstep_collectives.dir", of_demo)
    assert f'NCCL_LIBRARIES=\\"{nccl}/lib' in of_nccl and f"{nccl}/include" in of_nccl

    stand_in(tmp_path, "nvidia-smi", "exit 9")
    printed, of_tests = run("test")
    assert of_demo < of_tests and "Fetching" not in printed
