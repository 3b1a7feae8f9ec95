"""Rehearses scripts/gpu-check: packed, unpacked elsewhere, and run on the CPU and the simulator."""

import importlib.util
import os
import re
import shutil
import signal
import subprocess
import sys

import pytest
from launch import PROGRAM, ROOT, long, wait_until
from packed import check, needs_bundle, outcome, start, unpacked
from simulated import SIMULATED, needs_simulator

sys.path.append(str(ROOT / "packaging/gpu_check"))
import main
from node import cause_in

pytestmark = needs_bundle


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    return unpacked(PROGRAM, tmp_path_factory.mktemp("real"))


def test_the_program_needs_only_the_c_library_from_the_node(real):
    listed = subprocess.check_output(["ldd", real / "libexec/lockstep"], text=True)
    outside = [path for path in re.findall(r"=> (\S+)", listed) if not path.startswith(str(real))]
    assert "libmpi" in listed
    assert [
        path for path in outside if not re.search(r"/lib(c|m|dl|rt|pthread|resolv)\.so", path)
    ] == []


def test_the_limits_fit_the_total():
    ends = main.deadlines(list(main.STAGES))
    earlier = 0
    for name, end in ends.items():
        assert end - earlier >= main.STAGES[name][1], f"{name} may get less than its limit"
        earlier = end
    assert earlier == main.TOTAL_SECONDS < 8 * 60
    assert main.deadlines(["node", "llama"])["llama"] == main.TOTAL_SECONDS


def test_on_the_cpu(real, tmp_path):
    status, verdicts, report = check(real, tmp_path, "--device", "cpu", "--peak-tflops", "1")
    assert status == 0 and list(verdicts) == list(main.STAGES), report
    assert list(verdicts)[:5] == ["node", "selftest", "llama", "gpt2", "resnet50"]
    # tests/pytorch runs the stages that need PyTorch.
    need_pytorch = set() if importlib.util.find_spec("torch") else {"hook", "sites", "compiled"}
    skipped = {name for name in verdicts if verdicts[name] != "ok"}
    assert skipped == {"memcheck", "racecheck"} | need_pytorch
    for name, unit in (("llama", "tokens"), ("gpt2", "tokens"), ("resnet50", "images")):
        row = rf"{name}, Lockstep .* [\d,]+ {unit}/s, .*% of the peak\), [\d.]+ GiB planned"
        assert re.search(row, report), report
    assert len(re.findall(r"^ +[\d.]+ ms +\d+ x \w+", report, re.MULTILINE)) == 30
    assert re.search(r"encode fp16 .* \d+%", report)
    assert check(real, tmp_path, "repeat")[::2] == (2, report), "an old report must be kept"


def test_it_goes_on_without_a_gpu(real, tmp_path):
    status, verdicts, _ = check(real, tmp_path, "nccl", "gpt2", CUDA_VISIBLE_DEVICES="")
    assert status == 1 and list(verdicts) == ["node", "nccl", "gpt2"]
    assert "found no GPU" in verdicts["nccl"] and "found no GPU" in verdicts["gpt2"]


def stand_in(folder, name, body):
    (folder / "bin").mkdir(exist_ok=True)
    (folder / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
    (folder / "bin" / name).chmod(0o755)


HANGS_IN_MEMCHECK = """[ "$2" = racecheck ] && exit
echo $$ >$CUDA_HOME/pid; echo "first kernel   0  0  ok"; exec sleep 600"""


def test_a_stage_that_hangs_is_ended_and_keeps_what_it_printed(real, tmp_path):
    stand_in(tmp_path, "compute-sanitizer", HANGS_IN_MEMCHECK)
    status, verdicts, report = check(real, tmp_path, "memcheck", "racecheck", "--seconds", "3")
    assert status == 1 and "0  ok" in report and "the last check that ended: first kernel" in report
    assert verdicts["memcheck"] == "FAILED: its time was up" and verdicts["racecheck"] == "ok"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_check_that_is_ended_keeps_what_it_printed(real, tmp_path, number):
    stand_in(tmp_path, "compute-sanitizer", HANGS_IN_MEMCHECK)
    process = start(real, tmp_path, "memcheck", "racecheck", TMPDIR=tmp_path)
    path = tmp_path / "gpu-report.txt"
    wait_until(lambda: path.exists() and "0  ok" in path.read_text())
    process.send_signal(number)
    _, verdicts, report = outcome(process, tmp_path)
    sanitizer = int((tmp_path / "pid").read_text())
    if number == signal.SIGKILL:
        os.kill(sanitizer, signal.SIGKILL)
    else:
        assert verdicts.pop("memcheck") == "FAILED: SIGTERM ended the check"
        assert not os.path.exists(f"/proc/{sanitizer}")
    assert verdicts == {"node": "ok"} and "0  ok" in report


def test_a_device_that_the_sanitizer_refuses_is_a_skip(real, tmp_path):
    stand_in(tmp_path, "compute-sanitizer", "echo ========= Error: Device not supported; exit 1")
    status, verdicts, _ = check(real, tmp_path, "memcheck")
    assert status == 0 and verdicts["memcheck"].startswith("skipped")


def test_the_hook_takes_the_bundle_s_libstdcxx_where_pytorch_s_is_too_old(real, tmp_path):
    """This PyTorch says what the loader would, and ends the script."""
    refusal = f"version `GLIBCXX_3.4.30' not found (required by {real}/lib/libhwy.so.1)"
    (tmp_path / "torch.py").write_text(
        f"loaded = '{real}/lib/libstdc++' in open('/proc/self/maps').read()\n"
        f"raise SystemExit(0 if loaded else {refusal!r})\n"
    )
    _, verdicts, report = check(real, tmp_path, "--device", "cpu", "hook", PYTHONPATH=tmp_path)
    assert verdicts["hook"] == "ok" and refusal in report


def test_a_message_of_open_mpi_is_the_cause_and_not_its_dashes():
    dashes = "-" * 74
    printed = f"a warning\n{dashes}\nThe listener failed. We cannot\ncontinue.\n{dashes}\n"
    assert cause_in(printed) == "The listener failed. We cannot continue."
    assert cause_in(printed + "lockstep: error: no GPU\n") == "lockstep: error: no GPU"


@pytest.mark.parametrize("has_ip", [True, False])
def test_a_loopback_that_is_down_is_named_with_a_command_that_mends_it(real, tmp_path, has_ip):
    """In a new network namespace, whose loopback starts down."""
    unshare = [shutil.which("unshare"), "--map-root-user", "--net"]
    if subprocess.run([*unshare, "true"], check=False).returncode != 0:
        pytest.skip("this user cannot make a network namespace")
    (tmp_path / "bin").mkdir()
    for name in ["bash", "dirname", "env", *["ip"] * has_ip]:
        (tmp_path / "bin" / name).symlink_to(shutil.which(name, path="/usr/bin:/bin:/usr/sbin"))
    stages = [real, tmp_path, "--device", "cpu", "nccl", "repeat"]
    status, verdicts, report = check(*stages, through=unshare, PATH=tmp_path / "bin")
    assert status == 1 and verdicts["repeat"] == "ok", report
    cause, command = verdicts["nccl"].split(" As root, run: ")
    assert "loopback interface is down" in cause and (command == "ip link set lo up") == has_ip
    (tmp_path / "gpu-report.txt").unlink()
    mended = [*unshare, "bash", "-c", f'{command} && exec "$@"', "bash"]
    status, _, report = check(*stages, through=mended, PATH=tmp_path / "bin")
    assert status == 0 and "loopback" not in report.replace(str(tmp_path), ""), report


@pytest.fixture(scope="module")
def simulated(tmp_path_factory):
    """The unpacked check, and variables that put its libraries in wheels."""
    base = tmp_path_factory.mktemp("simulated")
    folder = unpacked(SIMULATED, base)
    for link in SIMULATED.parents[1].glob("support/simulated_gpu/lib*.so.*"):
        wheel = base / "site-packages/nvidia" / link.name.split(".")[0] / "lib"
        wheel.mkdir(parents=True)
        (wheel / link.name).symlink_to(folder / "lib/libsimulated_gpu.so")
    return folder, {"PYTHONPATH": base / "site-packages"}


@long
@needs_simulator
def test_on_the_simulator_with_its_libraries_in_wheels(simulated, tmp_path):
    folder, wheels = simulated
    stand_in(tmp_path, "compute-sanitizer", 'echo "== ERROR SUMMARY: 0 errors"; shift 8; exec "$@"')
    stand_in(tmp_path, "nvidia-smi", "echo 1536")
    stages = ["llama", "gpt2", "resnet50", "repeat", "nccl", "local-steps", "racecheck"]
    status, verdicts, report = check(
        folder,
        tmp_path,
        *stages,
        "--seconds",
        "200",
        PATH=f"{tmp_path}/bin:/usr/bin:/bin",
        **wheels,
    )
    assert status == 0 and set(verdicts.values()) == {"ok"}, report
    assert "nvidia/libnccl/lib/libnccl.so.2" in report and "over NCCL" in report
    assert "x product of bf16" in report and "All checks hold" in report
    assert report.count("no op took the fallback path") == report.count("1.5 GiB in use") == 3


@needs_simulator
def test_the_llama_says_which_op_took_the_fallback_path(simulated, tmp_path):
    folder, wheels = simulated
    *_, report = check(folder, tmp_path, "llama", SIMULATED_MISSING="attention backward", **wheels)
    summary = report.split("====")[0]
    assert re.search("fallback path for .*attention backward", summary) and "no op" not in summary
