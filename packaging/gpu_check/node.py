"""What the node has, and how commands run on it."""

import contextlib
import fcntl
import json
import os
import re
import shlex
import shutil
import signal
import socket
import struct
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parents[1]
PROGRAM = BUNDLE / "bin/lockstep"
LIBRARIES = ["libcublas", "libcublasLt", "libcudnn", "libnccl", "libcudart", "libnvrtc"]
INTERRUPTIONS = (signal.SIGTERM, signal.SIGINT)
# All ranks are on this node, which may have no network.
LOCAL_ONLY = {
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_pml": "ob1",
    "OMPI_MCA_btl": "self,vader",
    "OMPI_MCA_btl_vader_single_copy_mechanism": "none",
    "OMPI_MCA_oob_tcp_if_include": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_DEBUG": "WARN",
}
SIOCGIFFLAGS, SIOCSIFFLAGS, IFF_UP = 0x8913, 0x8914, 1
IFREQ = "16sH22x"  # An interface's name and flags.
POLL_SECONDS = 0.2


class StageFailed(Exception):
    pass


class StageSkipped(Exception):
    pass


def toolkit() -> Path:
    return Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))


def find_libraries() -> list[Path]:
    """Those in PyTorch's wheels, then the toolkit's. The system's own need no finding."""
    folders = [folder for base in sys.path for folder in sorted(Path(base).glob("nvidia/*/lib"))]
    return [
        path
        for folder in [*folders, toolkit() / "lib64"]
        for name in LIBRARIES
        for path in sorted(folder.glob(f"{name}.so.*"))
        if path.name.count(".") == 2
    ]


def first_gpu() -> str:
    return os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]


def find_sanitizer() -> str | None:
    name = "compute-sanitizer"
    return shutil.which(name) or shutil.which(name, path=toolkit() / "bin")


def loopback_fault() -> str | None:
    """Open MPI, Gloo and NCCL all need the loopback interface, and none of them says so."""
    try:
        with socket.socket(type=socket.SOCK_DGRAM) as probe:
            answer = fcntl.ioctl(probe, SIOCGIFFLAGS, struct.pack(IFREQ, b"lo", 0))
    except OSError:  # A sandbox may refuse the question, and still have a loopback.
        return None
    flags = struct.unpack(IFREQ, answer)[1]
    if flags & IFF_UP:
        return None
    command = "ip link set lo up"
    if not shutil.which("ip"):
        request = f'struct.pack("{IFREQ}", b"lo", {flags | IFF_UP})'
        script = (
            f"import fcntl, socket, struct; fcntl.ioctl(socket.socket(), {SIOCSIFFLAGS}, {request})"
        )
        command = shlex.join([sys.executable, "-c", script])
    return f"the loopback interface is down, so ranks cannot meet. As root, run: {command}"


def require_loopback() -> None:
    if fault := loopback_fault():
        raise StageFailed(fault)


def cause_in(output: str) -> str:
    """The first error, or Open MPI's message between rows of dashes, or else the last line."""
    lines = [line.strip() for line in output.splitlines() if re.search(r"\w", line)]
    if errors := [line for line in lines if "error:" in line.lower()]:
        return errors[0]
    if boxes := re.findall(r"^-{20,}\n(.+?)\n(?:\n|-{20,})", output, re.MULTILINE | re.DOTALL):
        return " ".join(boxes[0].split())
    return lines[-1] if lines else "it printed nothing"


def lockstep_environment(libraries: list[Path]) -> dict[str, str]:
    folders = [os.environ.get("LD_LIBRARY_PATH", ""), *(str(path.parent) for path in libraries)]
    # Under srun, Open MPI would take this process for one task of a job that has no PMIx.
    own = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    return LOCAL_ONLY | own | {"LD_LIBRARY_PATH": ":".join(filter(None, dict.fromkeys(folders)))}


@contextlib.contextmanager
def interruptions_deferred() -> Iterator[None]:
    """Blocking the signals would not do, since a child inherits the mask."""
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _frame: arrived.append(number))
        for number in INTERRUPTIONS
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])


def end_group(process: subprocess.Popen[bytes]) -> None:
    """Asks first, so that mpirun can end its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)


def read_metrics(out: Path) -> list[dict[str, Any]]:
    """A run that is still going may be in the middle of a line."""
    path = out / "metrics.jsonl"
    return [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []


@dataclass
class Trained:
    log: str
    metrics: list[dict[str, Any]]
    digest: str | None  # A run that was killed has none.


@dataclass
class Stage:
    """One stage's view of the node. All its commands share one time limit."""

    device: str
    precision: str
    small: bool
    peak_tflops: float | None
    environment: dict[str, str]
    report: Path
    postponed: list[
        Callable[["Stage"], None]
    ]  # Work for the last stage. All stages share the list.
    scratch: Path
    deadline: float
    findings: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)

    def run(
        self,
        *words: object,
        environment: dict[str, str] | None = None,
        until: Callable[[], bool] = lambda: False,
    ) -> str:
        """Returns all that the command printed. It is killed as soon as `until` holds."""
        command = [str(word) for word in words]
        if time.monotonic() >= self.deadline:
            raise StageFailed("its time was up")
        self.log.append("$ " + " ".join(command))
        # It prints straight into the report, which keeps that even if the whole check is killed.
        with self.report.open("ab+", buffering=0) as output:
            output.write(self.log[-1].encode() + b"\n")
            start = output.tell()
            process = None
            try:
                with interruptions_deferred():  # Or the command would outlive the check.
                    process = subprocess.Popen(
                        command,
                        cwd=self.scratch,
                        env=(environment or self.environment) | {"PYTHONUNBUFFERED": "1"},
                        stdin=subprocess.DEVNULL,
                        stdout=output,
                        stderr=subprocess.STDOUT,
                        start_new_session=True,
                    )
                status = self.wait(process, until)
            finally:
                if process and process.poll() is None:
                    end_group(process)
                output.seek(start)
                self.log.append(output.read().decode(errors="replace"))
        if status != 0:
            raise StageFailed(f"exit status {status}: {cause_in(self.log[-1])}")
        return self.log[-1]

    def wait(self, process: subprocess.Popen[bytes], until: Callable[[], bool]) -> int:
        while time.monotonic() < self.deadline:
            with contextlib.suppress(subprocess.TimeoutExpired):
                return process.wait(POLL_SECONDS)
            if until():
                process.kill()  # Asked to stop, a run would save first.
                process.wait()
                return 0
        raise StageFailed("its time was up")

    def train_command(self, *flags: object) -> list[object]:
        return [PROGRAM, "train", *flags, "--device", self.device, "--precision", self.precision]

    def train(
        self,
        *flags: object,
        ranks: list[list[str]] | None = None,
        resume: bool = False,
        until: Callable[[Path], bool] = lambda out: False,
    ) -> Trained:
        """`ranks` has each one's own variables. With none, one process runs alone."""
        out = self.scratch / "run"
        if not resume:
            shutil.rmtree(out, ignore_errors=True)
        words = self.train_command(*flags, "--out", out)
        if ranks:
            require_loopback()
            each = [word for own in ranks for word in (":", "-np", 1, "env", *own, *words)]
            words = [BUNDLE / "bin/mpirun", "--oversubscribe", "--bind-to", "none", *each[1:]]
        try:
            log = self.run(*words, until=lambda: until(out))
        finally:  # A fallback may be the very reason that the time ran out.
            notes = [line for line in self.last_output().splitlines() if "fallback path" in line]
            self.findings += [line for line in notes if line not in self.findings]
        summary = out / "summary.json"
        digest = json.loads(summary.read_text())["weights_digest"] if summary.exists() else None
        return Trained(log, read_metrics(out), digest)

    def last_output(self) -> str:
        return self.log[-1] if self.log else ""

    def save_array(self, name: str, dtype: str, shape: tuple[int, ...], values: bytes) -> Path:
        """Writes a .npy file, since the node may lack NumPy."""
        header = repr({"descr": dtype, "fortran_order": False, "shape": shape}).ljust(117) + "\n"
        path = self.scratch / f"{name}.npy"
        path.write_bytes(b"\x93NUMPY\x01\x00\x76\x00" + header.encode() + values)
        return path
