"""What the node has, and how commands run on it."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

BUNDLE = Path(__file__).resolve().parents[1]
PROGRAM = BUNDLE / "bin/lockstep"
LIBRARIES = ["libcublas", "libcublasLt", "libcudnn", "libnccl", "libcudart", "libnvrtc"]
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


def find_sanitizer() -> str | None:
    name = "compute-sanitizer"
    return shutil.which(name) or shutil.which(name, path=toolkit() / "bin")


def lockstep_environment(libraries: list[Path]) -> dict[str, str]:
    folders = [os.environ.get("LD_LIBRARY_PATH", ""), *(str(path.parent) for path in libraries)]
    # Under srun, Open MPI would take this process for one task of a job that has no PMIx.
    own = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
    return LOCAL_ONLY | own | {"LD_LIBRARY_PATH": ":".join(filter(None, dict.fromkeys(folders)))}


def end_group(process: subprocess.Popen[bytes]) -> None:
    """Asks first, so that mpirun can end its ranks."""
    for number in (signal.SIGTERM, signal.SIGKILL):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, number)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(3)


@dataclass
class Trained:
    log: str
    summary: dict[str, Any]
    metrics: list[dict[str, Any]]


@dataclass
class Stage:
    """One stage's view of the node. All its commands share one time limit."""

    device: str
    precision: str
    small: bool
    peak_tflops: float | None
    environment: dict[str, str]
    scratch: Path
    deadline: float
    findings: list[str] = field(default_factory=list)
    log: list[str] = field(default_factory=list)

    def run(self, *words: object, environment: dict[str, str] | None = None) -> str:
        """Returns all that the command printed."""
        command = [str(word) for word in words]
        if time.monotonic() >= self.deadline:
            raise StageFailed("its time was up")
        self.log.append("$ " + " ".join(command))
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            process = subprocess.Popen(
                command,
                cwd=self.scratch,
                env=environment or self.environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
            try:
                status = process.wait(self.deadline - time.monotonic())
            except subprocess.TimeoutExpired:
                raise StageFailed("its time was up") from None
            finally:
                if process.poll() is None:
                    end_group(process)
                output.seek(0)
                self.log.append(output.read())
        if status != 0:
            lines = self.log[-1].strip().splitlines() or [""]
            cause = next((line for line in lines if "error:" in line.lower()), lines[-1])
            raise StageFailed(f"exit status {status}: {cause}")
        return self.log[-1]

    def train(self, *flags: object, ranks: list[list[str]] | None = None) -> Trained:
        """`ranks` has each one's own variables. With none, one process runs alone."""
        out = self.scratch / "run"
        shutil.rmtree(out, ignore_errors=True)
        words = [PROGRAM, "train", *flags, "--out", out]
        words += ["--device", self.device, "--precision", self.precision]
        if ranks:
            each = [word for own in ranks for word in (":", "-np", 1, "env", *own, *words)]
            words = [BUNDLE / "bin/mpirun", "--oversubscribe", "--bind-to", "none", *each[1:]]
        log = self.run(*words)
        self.findings += [
            line for line in log.splitlines() if "fallback" in line and line not in self.findings
        ]
        metrics = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
        return Trained(log, json.loads((out / "summary.json").read_text()), metrics)

    def save_array(self, name: str, dtype: str, shape: tuple[int, ...], values: bytes) -> Path:
        """Writes a .npy file, since the node may lack NumPy."""
        header = repr({"descr": dtype, "fortran_order": False, "shape": shape}).ljust(117) + "\n"
        path = self.scratch / f"{name}.npy"
        path.write_bytes(b"\x93NUMPY\x01\x00\x76\x00" + header.encode() + values)
        return path
