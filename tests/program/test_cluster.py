"""Test hosts in network namespaces, and a real Slurm on two of them."""

import json
import os
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from launch import PROGRAM, ROOT, processes_in, wait_until

TESTNET = ROOT / "tests/cluster/testnet"
TESTSLURM = ROOT / "tests/cluster/testslurm"
can_make_hosts = (
    os.geteuid() == 0
    and subprocess.run(["unshare", "--net", "--mount", "true"], check=False).returncode == 0
)
pytestmark = pytest.mark.skipif(not can_make_hosts, reason="needs root and network namespaces")


@pytest.fixture
def three_hosts():
    subprocess.run([TESTNET, "up", "3", "none"], check=True)
    yield [TESTNET, "mpirun", "-np", 3]
    subprocess.run([TESTNET, "down"], check=True)


def test_a_cut_link_ends_every_rank_and_names_the_host(project, three_hosts):
    process, _ = project.begin(3, start=three_hosts, timeout=2, epochs=10**5)
    subprocess.run([TESTNET, "cut", "2"], check=True)
    wait_until(lambda: not processes_in(project.folder), 2 + 10)
    subprocess.run([TESTNET, "down"], check=True)  # mpirun would go on waiting for its daemon.
    assert "no answer from rank 2 (lsnode2)" in project.end(process).log


def test_with_keepalives_mpirun_ends_too(project, three_hosts):
    for name in ("time", "intvl", "probes"):
        for runtime in ("OMPI", "PRTE"):  # Of Open MPI 4, and of 5.
            project.environment[f"{runtime}_MCA_oob_tcp_keepalive_{name}"] = "2"
    process, _ = project.begin(3, start=three_hosts, timeout=8, epochs=10**5)
    subprocess.run([TESTNET, "cut", "2"], check=True)
    run = project.end(process, timeout=8 + 10)
    assert "lsnode2" in run.log.split("a step")[1], run.log
    assert run.status != 0 or "PRTE has lost communication" in run.log  # The scripts watch for it.
    wait_until(lambda: not processes_in(project.folder), 10)


@pytest.fixture(scope="module")
def state():
    if not shutil.which("slurmctld"):
        pytest.skip("needs slurm-wlm, munge and libpmix-dev")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Sockets need a short path.
        try:
            subprocess.run([TESTSLURM, "up", folder], check=True)
            yield folder
        finally:
            subprocess.run([TESTSLURM, "down", folder], check=True)


class Slurm:
    def __init__(self, project, state):
        self.project, self.state = project, state
        project.environment |= {"LOCKSTEP": str(PROGRAM), "OMPI_MCA_btl": "self,vader,tcp"}

    def run(self, *words):
        result = self.project.wait(self.project.start(TESTSLURM, "run", self.state, *words))
        assert result.returncode == 0, result.stderr
        return result.stdout.strip()

    def submit(self, script, *words, options=()):
        self.job = self.run(
            "sbatch",
            "--parsable",
            "--nodes",
            2,
            "--output",
            "log",
            *options,
            ROOT / f"slurm/{script}.sbatch",
            *words,
        )

    def train(self, script="train-cpu", options=(), **settings):
        self.submit(script, *self.project.train_words(**settings)[1:], options=options)

    def states(self):
        return set(self.run("squeue", "-h", "-t", "all", "-j", self.job, "-o", "%T").split())

    def outcome(self):
        wait_until(lambda: not self.states() & {"PENDING", "RUNNING", "COMPLETING"}, 120)
        return self.states().pop(), (self.project.folder / "log").read_text()


@pytest.fixture
def slurm(project, state):
    return Slurm(project, state)


def digest_in(folder):
    return json.loads(Path(folder / "summary.json").read_text())["weights_digest"]


@pytest.mark.parametrize("launcher", ["srun", "mpirun"])
def test_a_signalled_job_requeues_itself_and_ends_with_the_same_bits(project, slurm, launcher):
    project.environment |= {"LOCKSTEP_LAUNCHER": launcher, "OMPI_MCA_rtc": "^hwloc"}
    project.defaults |= {"epochs": 500, "codec": "1bit", "out": None}
    slurm.train()
    folder = project.folder / f"runs/job-{slurm.job}"
    wait_until((folder / "latest.h5").exists)
    slurm.run("scancel", "--batch", "--signal", "USR1", slurm.job)
    wait_until(lambda: slurm.states() & {"PENDING", "COMPLETED", "FAILED"})
    assert slurm.states() == {"PENDING"}, (project.folder / "log").read_text()
    time.sleep(3)  # Slurm delays a requeued job so that its nodes can forget the old start.
    slurm.run("scontrol", "update", f"job={slurm.job}", "StartTime=now")
    outcome, log = slurm.outcome()
    assert outcome == "COMPLETED" and "stopped at step" in log and "2 ranks on 2 nodes" in log, log
    assert "finished at step" in log and digest_in(folder) == project.train("ab").digest, log


def test_a_cancelled_job_saves_and_stays_cancelled(project, slurm):
    slurm.train(out="run", epochs=10**5)
    wait_until((project.folder / "run/latest.h5").exists)
    slurm.run("scancel", slurm.job)
    outcome, log = slurm.outcome()
    assert outcome == "CANCELLED" and "Requeueing" not in log, log
    assert json.loads((project.folder / "run/summary.json").read_text())["status"] == "stopped"


def test_a_failed_job_is_not_requeued(slurm):
    slurm.train(train="missing.npy")
    outcome, log = slurm.outcome()
    assert outcome == "FAILED" and "missing.npy" in log and "Requeueing" not in log, log


def test_an_array_trains_each_seed(project, slurm):
    (project.folder / "my.ini").write_text("out = sweep  # A comment\n")
    slurm.train("seeds", options=["--array", "4,5"], config="my.ini")
    assert slurm.outcome()[0] == "COMPLETED"
    assert digest_in(project.folder / "sweep/seed-5") == project.train("ab", seed=5).digest
    assert digest_in(project.folder / "sweep/seed-4") != digest_in(project.folder / "sweep/seed-5")


def test_the_check_runs_selftest_and_bench(slurm):
    slurm.submit("check", "--device", "cpu")
    outcome, log = slurm.outcome()
    assert outcome == "COMPLETED" and "All checks hold" in log and "Recommended" in log, log


def test_one_task_of_an_array_is_signalled_or_cancelled_alone(project, slurm):
    slurm.train("seeds", options=["--array", "1-2"], out="sweep", epochs=10**5)

    def states():
        lines = slurm.run("squeue", "-h", "-r", "-t", "all", "-j", slurm.job, "-o", "%K %T")
        return dict(line.split() for line in lines.splitlines())

    def requeued():
        return [line for line in (project.folder / "log").open() if "Requeueing" in line]

    for seed in (1, 2):
        wait_until((project.folder / f"sweep/seed-{seed}/latest.h5").exists)
    # The last task to start has the array's own job id.
    slurm.run("scancel", "--batch", "--signal", "USR1", f"{slurm.job}_2")
    wait_until(lambda: states()["2"] == "PENDING")
    assert states()["1"] == "RUNNING" and requeued() == [f"Requeueing job {slurm.job}_2.\n"]
    time.sleep(3)
    slurm.run("scontrol", "update", f"job={slurm.job}_2", "StartTime=now")
    wait_until(lambda: "resuming the run" in (project.folder / "log").read_text())
    slurm.run("scancel", f"{slurm.job}_2")
    wait_until(lambda: states()["2"] == "CANCELLED")
    assert states()["1"] == "RUNNING" and len(requeued()) == 1
    slurm.run("scancel", slurm.job)
    assert slurm.outcome()[0] == "CANCELLED"
