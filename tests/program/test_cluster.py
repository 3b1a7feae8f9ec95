"""Test hosts in network namespaces, and a real Slurm on them."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path

import pytest
from launch import LONG, PROGRAM, ROOT, long, processes_in, wait_until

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


def test_a_second_of_rejected_heartbeats_is_no_lost_rank(project, three_hosts):
    process, ranks = project.begin(3, start=three_hosts, epochs=10**5)
    time.sleep(1)
    rule = "table ip t { chain c { type filter hook input priority 0; ip protocol udp counter reject; }; }"
    subprocess.run([TESTNET, "exec", "2", "nft", rule], check=True)
    time.sleep(1)
    counted = subprocess.check_output(
        [TESTNET, "exec", "2", "nft", "list ruleset; flush ruleset"], text=True
    )
    os.kill(ranks[0], signal.SIGUSR1)
    assert project.end(process).status == 75 and "packets 0" not in counted


@contextlib.contextmanager
def cluster(*options):
    if not shutil.which("slurmctld"):
        pytest.skip("needs slurm-wlm, munge and libpmix-dev")
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:  # Sockets need a short path.
        try:
            subprocess.run([TESTSLURM, "up", folder, *map(str, options)], check=True)
            yield folder
        finally:
            subprocess.run([TESTSLURM, "down", folder], check=True)


@pytest.fixture(scope="module")
def state():
    with cluster() as folder:
        yield folder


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


def digest_in(folder):
    return json.loads(Path(folder / "summary.json").read_text())["weights_digest"]


# These make their own hosts, so they must come before the tests that share a cluster. The long
# tests keep the default time-outs, Lockstep's and Slurm's.
ELASTIC = {"shards": 4, "codec": "1bit", "epochs": 10**5, "checkpoint_every": 20}
ELASTIC |= {"valid_every": 10**7, "heartbeat_timeout": None if LONG else 3}


def harm(how, host):
    subprocess.run([TESTNET, how, str(host)], check=True)


def wait_for_restart(run, ranks, seconds=90):
    """Returns once a start on so many ranks has saved."""
    began = time.monotonic()
    starts = run / "starts.json"
    wait_until(
        lambda: starts.exists() and len(json.loads(starts.read_text())[-1]["hosts"]) == ranks,
        seconds,
    )
    print(f"training on {ranks} ranks after {time.monotonic() - began:.0f} s")


def assert_undisturbed(project):
    summary = json.loads((project.folder / "run/summary.json").read_text())
    assert summary["status"] == "stopped"
    assert (
        summary["weights_digest"] == project.train(out="calm", stop_after=summary["steps"]).digest
    )


def test_a_host_file_outlives_its_first_host_and_another(project):
    project.defaults |= ELASTIC
    (project.folder / "hosts").write_text("".join(f"lsnode{i} slots=1\n" for i in range(4)))
    project.environment |= {"LOCKSTEP": str(PROGRAM), "LOCKSTEP_SSH": f"{TESTNET} agent"}
    project.environment |= {
        "OMPI_MCA_btl": "self,tcp",
        "OMPI_MCA_rtc": "^hwloc",
        "OMPI_MCA_plm_rsh_no_tree_spawn": "1",
    }
    subprocess.run([TESTNET, "up", "5", "none"], check=True)
    try:
        process = project.start(
            TESTNET,
            "exec",
            4,
            ROOT / "slurm/train-hostfile",
            "hosts",
            *project.train_words(out="run")[1:],
        )
        for ranks, how, host in ((4, "cut", 2), (3, "kill", 0)):
            wait_for_restart(project.folder / "run", ranks)
            harm(how, host)
        wait_for_restart(project.folder / "run", 2)
        process.terminate()
        wait_until(lambda: process.poll() is not None)
    finally:
        subprocess.run([TESTNET, "down"], check=True)
    run = project.end(process)
    assert run.status == 75 and "no answer from rank 2 (lsnode2)" in run.log, run.log
    assert_undisturbed(project)


@pytest.mark.parametrize("launcher", ["srun", pytest.param("mpirun", marks=long)])
def test_a_job_outlives_a_cut_node_a_killed_one_and_a_kill_in_a_save(project, launcher):
    project.defaults |= ELASTIC
    project.environment |= {"LOCKSTEP_LAUNCHER": launcher, "OMPI_MCA_rtc": "^hwloc"}
    run = project.folder / "run"
    with cluster(4) as state:
        slurm = Slurm(project, state)
        slurm.train(out="run", options=["--nodes", "2-6"])
        for ranks, how, host in ((4, "cut", 1), (3, "kill", 3)):
            wait_for_restart(run, ranks)
            harm(how, host)
        wait_for_restart(run, 2)
        leader = int((run / ".lease").read_text().split()[2])
        while True:  # Holds the leader still, to be sure that a save is under way.
            os.kill(leader, signal.SIGSTOP)
            if list(run.glob(".checkpoint-*")):
                break
            os.kill(leader, signal.SIGCONT)
            time.sleep(0.002)
        os.kill(leader, signal.SIGKILL)
        starts = len(json.loads((run / "starts.json").read_text()))
        wait_until(lambda: len(json.loads((run / "starts.json").read_text())) > starts, 90)
        if launcher == "srun":
            slurm.run("scancel", slurm.job)
        else:  # A cancel leaves mpirun's ranks no time to save. The warning does, but requeues.
            log = (project.folder / "log").read_text()
            slurm.run("scancel", "--batch", "--signal", "USR1", slurm.job)
        wait_until(lambda: '"stopped"' in (run / "summary.json").read_text())
    if launcher == "srun":
        log = (project.folder / "log").read_text()
    assert log.count("Starting again") == 3 and "Requeueing" not in log, log
    assert_undisturbed(project)


@long
@pytest.mark.parametrize(("lost", "fewest"), [(0, 1), (2, 3)])
def test_without_its_first_node_or_with_too_few_a_job_is_requeued(project, lost, fewest):
    project.defaults |= ELASTIC
    project.environment["LOCKSTEP_MIN_NODES"] = str(fewest)
    with cluster(3, 300) as state:
        slurm = Slurm(project, state)
        slurm.train(out="run", options=["--nodes", "2-3"])
        wait_for_restart(project.folder / "run", 3)
        time.sleep(3)  # The deputies have to see the first node alive once.
        harm("kill", lost)
        wait_for_restart(project.folder / "run", 2, 720)  # Slurm first gives the lost node up.
        assert "Restarts=1 " in slurm.run("scontrol", "show", "job", slurm.job)
        slurm.run("scancel", slurm.job)
        assert slurm.outcome()[0] == "CANCELLED"
    assert_undisturbed(project)


@pytest.fixture
def slurm(project, state):
    return Slurm(project, state)


@pytest.mark.parametrize("launcher", ["srun", pytest.param("mpirun", marks=long)])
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


@long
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
