"""lockstep supervise and the scripts, on this host and with stand-ins for Slurm's commands."""

import contextlib
import os
import signal
import time

import pytest
from launch import ROOT, Run, long, processes_in, wait_until

ENDLESS = {"epochs": 10**5}


def stand_in(project, name, *lines):
    path = project.folder / "bin" / name
    path.parent.mkdir(exist_ok=True)
    path.write_text("\n".join(["#!/bin/bash", *lines, ""]))
    path.chmod(0o755)
    project.environment["PATH"] = f"{path.parent}:{os.environ['PATH']}"


def batch_script(project, *words, state="RUNNING", launcher="srun"):
    script = ROOT / "slurm/train-cpu.sbatch"
    stand_in(
        project,
        "scontrol",
        "echo $* >>scontrol.log",
        f"echo JobState={state}",
        f"echo Command={script}",
    )
    stand_in(project, "srun", "while [[ $1 == --* ]]; do shift; done", 'exec "$@"')
    project.environment |= {
        "SLURM_JOB_ID": "7",
        "LOCKSTEP": str(project.program),
        "LOCKSTEP_LAUNCHER": launcher,
    }
    return project.start("bash", script, *words)


def supervised(project, **settings):
    (project.folder / "hosts").write_text("# This machine\r\nlocalhost slots=3\r\n")
    project.environment["LOCKSTEP"] = str(project.program)
    words = project.train_words(out="run", **settings)[1:]
    return project.start(ROOT / "slurm/train-hostfile", "hosts", *words)


def test_a_failure_that_would_repeat_is_marked_so_and_not_restarted(project):
    run = project.end(
        supervised(project, lr=1e20, model="flatten dense(9) dense(outputs)", shards=2)
    )
    assert "diverged" in run.error(status=1) and "Starting again" not in run.log
    assert run.summary["failure"] == "error" and "2 ranks" in run.log


def test_restarts_without_progress_are_bounded(project):
    project.environment["LOCKSTEP_MAX_RESTARTS"] = "2"
    process = supervised(project, checkpoint_every=10**7, valid_every=10**7, timeout=10, **ENDLESS)
    deadline = time.monotonic() + 120  # An mpirun that hangs must not hang the suite.
    while process.poll() is None and time.monotonic() < deadline:
        for pid in processes_in(project.folder):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)
        time.sleep(0.1)
    run = project.end(process)
    assert run.status == 1 and run.log.count("Starting again") == 2 and "Giving up" in run.log
    assert run.summary["failure"] == "lost_rank"


def test_a_restart_does_not_go_back_again_and_a_signal_ends_it(project):
    project.defaults |= ENDLESS | {"checkpoint_every": 20, "keep": 10**4, "shards": 2}
    project.train(out="run", stop_after=40)
    process = supervised(project, **{"from": "run/checkpoint-20.h5"})
    wait_until((project.folder / "run/checkpoint-100.h5").exists)
    first = processes_in(project.folder)
    os.kill(min(first), signal.SIGKILL)
    wait_until(lambda: len(processes_in(project.folder).keys() - first.keys()) == 2)
    time.sleep(1)
    process.terminate()
    run = project.end(process)
    assert run.status == 75 and run.log.count("going back to step") == 1, run.log


@pytest.mark.parametrize("line", ["out = 'mine'", "\ufeffout = mine", '[run]\rout="mine" # Here'])
def test_the_scripts_read_a_config_as_the_program_does(project, line):
    (project.folder / "my.ini").write_text(line + "\n")
    run = project.end(batch_script(project, *project.train_words(config="my.ini")[1:]), out="mine")
    assert run.status == 0 and run.summary["status"] == "finished", run.log


def test_bad_flags_and_host_files_are_refused_before_anything_is_launched(project):
    assert "Did you mean --lr?" in project.end(supervised(project, learning_rate=1)).error()
    for line, cause in (
        ("-oProxyCommand x", "not the name of a host"),
        ("a slots=x", "slots of a"),
        ("#", "no host"),
    ):
        (project.folder / "hosts").write_text(line)
        result = project.call("supervise", "--hostfile", "hosts", "train", "--out", "run")
        assert cause in Run(result, project.folder).error()
    assert "needs --hostfile" in project.call("supervise", "train").stderr


def test_a_resume_takes_no_more_ranks_than_its_checkpoint_has_shards(project):
    project.train(out="run", shards=2, stop_after=5)
    assert project.end(supervised(project)).digest == project.train(shards=2).digest


@pytest.mark.parametrize(
    ("state", "status", "requeues"), [("CANCELLED", "cancelled", 0), ("RUNNING", "failed", 1)]
)
def test_a_cancelled_job_has_lost_no_rank(project, state, status, requeues):
    process = batch_script(project, *project.train_words(out="run", **ENDLESS)[1:], state=state)
    wait_until((project.folder / "run/latest.h5").exists)
    (rank,) = processes_in(project.folder)
    os.kill(rank, signal.SIGSTOP)
    process.terminate()
    os.kill(rank, signal.SIGKILL)
    run = project.end(process)
    assert (run.status, run.summary["status"]) == (1, status) and run.summary["steps"] > 0
    assert run.summary.get("failure") == ("lost_rank" if requeues else None)
    assert (project.folder / "scontrol.log").read_text().count("requeue 7") == requeues


def test_an_mpirun_that_loses_a_node_and_exits_with_0_is_started_again(project):
    stand_in(project, "mpirun", "echo PRTE has lost communication >&2")
    project.environment["LOCKSTEP_MAX_RESTARTS"] = "1"
    run = project.end(batch_script(project, "--out", "run", launcher="mpirun"))
    assert run.status == 1 and run.log.count("lost communication") == 2 and "Giving up" in run.log


@pytest.mark.parametrize(
    ("script", "timeout", "cause"),
    [
        # The child outlives the shell, which would reap it, and stays a zombie.
        ("sleep 3 & exec sleep 1000", "1h", "its ranks are gone"),
        ("exec sleep 1000", "1s", "it has no ranks"),
    ],
)
def test_an_mpirun_that_hangs_without_its_ranks_is_ended(project, script, timeout, cause):
    stand_in(project, "mpirun", script)
    project.environment["LOCKSTEP_MAX_RESTARTS"] = "0"
    words = ["--out", "run", "--timeout", timeout]
    run = project.end(batch_script(project, *words, launcher="mpirun"), timeout=120)
    assert run.status == 1 and cause in run.log


@pytest.mark.parametrize(("timeout", "seconds"), [(1, 14), pytest.param(30, 100, marks=long)])
def test_a_job_whose_lease_stands_still_is_left_alone(project, timeout, seconds):
    process = supervised(project, heartbeat_timeout=timeout, shards=2, **ENDLESS)
    wait_until((project.folder / "run/latest.h5").exists)
    ranks = processes_in(project.folder)
    for number, pause in ((signal.SIGSTOP, seconds), (signal.SIGCONT, 0.5)):
        for pid in ranks:
            os.kill(pid, number)
        time.sleep(pause)
    process.terminate()
    run = project.end(process)
    assert run.status == 75 and "Starting again" not in run.log, run.log
