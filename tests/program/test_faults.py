"""Real processes, really harmed. LOCKSTEP_LONG_TESTS=1 takes the long forms."""

import contextlib
import fcntl
import os
import random
import re
import shutil
import signal
import socket
import subprocess
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
from launch import LONG, launcher, processes_in, wait_until

ENDLESS = {"epochs": 10**5}


@pytest.mark.parametrize(
    ("number", "rank"), [(signal.SIGUSR1, 0), (signal.SIGTERM, 2), (signal.SIGINT, 1)]
)
def test_a_signal_to_one_rank_stops_all_with_a_checkpoint(project, number, rank):
    process, ranks = project.begin(3, **ENDLESS)
    os.kill(ranks[rank], number)
    stopped = project.end(process)
    assert stopped.status == 75 and stopped.summary["status"] == "stopped", stopped.log
    steps = stopped.summary["steps"]
    assert project.json("inspect", "run/latest.h5")["step"] == steps == len(stopped.metrics)
    later = ENDLESS | {"stop_after": steps + 5}
    assert project.train(3, out="run", **later).digest == project.train(3, **later).digest


def test_a_storm_of_signals_never_interrupts_a_thread_that_computes(project):
    process, ranks = project.begin(1, threads=2, **ENDLESS)
    status = Path(f"/proc/{ranks[0]}/status").read_text()
    while process.poll() is None:
        process.send_signal(signal.SIGUSR1)
    assert project.end(process).status == 75
    blocked = int(status.split("SigBlk:")[1].split()[0], 16)
    assert all(blocked >> (n - 1) & 1 for n in (signal.SIGUSR1, signal.SIGTERM, signal.SIGINT))


@pytest.mark.parametrize("by_slurm", [False, True])
def test_a_run_stops_before_its_time_is_up(project, by_slurm):
    if by_slurm:
        project.environment["SLURM_JOB_END_TIME"] = str(int(time.time()) + 4)
    run = project.attempt(2, time_limit=None if by_slurm else "3s", **ENDLESS)
    assert run.status == 75 and run.summary["seconds"] < 4, run.log


def test_kills_at_random_moments_lose_nothing(project):
    chance = random.Random(1)
    project.defaults |= ENDLESS | {"codec": "1bit", "shards": 4}
    for _ in range(1000 if LONG else 12):
        count = chance.randint(1, 4)
        process, ranks = project.begin(count, checkpoint_every=1)
        time.sleep(chance.uniform(0, 0.05))
        os.kill(ranks[chance.randrange(count)], signal.SIGKILL)
        assert "damaged" not in project.end(process).log
    steps = project.json("inspect", "run/latest.h5")["step"] + 10
    survivor, calm = (project.train(2, out=out, stop_after=steps) for out in ("run", "calm"))
    assert (survivor.digest, survivor.losses) == (calm.digest, calm.losses)
    assert [line["step"] for line in survivor.metrics] == list(range(1, steps + 1))
    assert not list(survivor.folder.glob(".*"))


@pytest.mark.parametrize(("rank", "transport"), [(0, "auto"), (2, "mpi")])
def test_a_stopped_rank_is_named(project, rank, transport):
    process, ranks = project.begin(3, timeout=2, transport=transport, **ENDLESS)
    os.kill(ranks[rank], signal.SIGSTOP)
    error = project.end(process, timeout=2 + 10).error(status=1)
    assert f"no answer from rank {rank} ({socket.gethostname()}):" in error
    assert re.search(r"at step \d+", error) and not processes_in(project.folder)


def test_a_rank_that_is_loading_is_not_taken_for_stuck(project):
    """Rank 0 blocks in reading the old lease until something opens the other end of the pipe."""
    project.train(2, out="run", stop_after=5)
    lease = project.folder / "run/.lease"
    os.mkfifo(lease)
    os.utime(lease, (0, 0))
    process = project.start(
        *launcher(2),
        project.program,
        *project.train_words(out="run", timeout=1, heartbeat_timeout=1),
    )
    time.sleep(4)
    assert process.poll() is None
    lease.write_text("elsewhere")
    assert project.end(process).status == 0


def test_delays_change_no_bit(project):
    chance = random.Random(2)
    project.defaults |= {"epochs": 200, "codec": "1bit", "allreduce": "ring"}
    process, ranks = project.begin(3)
    delays = 0
    with contextlib.suppress(ProcessLookupError):  # The run may end first.
        while delays < 40:
            victim = ranks[chance.randrange(3)]
            os.kill(victim, signal.SIGSTOP)
            time.sleep(chance.uniform(0, 0.02))
            os.kill(victim, signal.SIGCONT)
            delays += 1
    assert project.end(process).digest == project.train(3).digest and delays > 3


def test_threads_and_saves_in_the_background(project):
    project.defaults["model"] = "flatten dense(600) relu dense(300) dense(outputs)"
    assert (
        project.train(threads=3, checkpoint_every=2, shards=2).digest
        == project.train(threads=1, shards=2).digest
    )


def test_memory_is_flat(project):
    steps = 20000 if LONG else 6000
    process, ranks = project.begin(2, checkpoint_every=500, valid_every=500, keep=99, **ENDLESS)

    def resident_at(step):
        wait_until((project.folder / f"run/checkpoint-{step}.h5").exists, 200)
        return [
            int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * 4096 for pid in ranks.values()
        ]

    early, late = resident_at(1500), resident_at(steps)
    os.kill(ranks[0], signal.SIGUSR1)
    assert project.end(process).status == 75
    assert all(after - before < 2**20 for before, after in zip(early, late, strict=True))


def test_a_second_job_is_refused_and_an_ousted_one_stops(project):
    process, _ = project.begin(2, **ENDLESS)
    assert "is in use by process" in project.attempt(out="run", **ENDLESS).error()
    (project.folder / "usurper").write_text("elsewhere in-x 1 1 none\n")
    (project.folder / "usurper").rename(project.folder / "run/.lease")
    assert "a job on elsewhere has taken run over" in project.end(process).error(status=1)


@pytest.mark.parametrize(("age", "job", "status"), [(0, "8", 2), (0, "7", 0), (100, "8", 0)])
def test_who_may_take_over_from_another_host(project, age, job, status):
    lease = project.folder / "run/.lease"
    lease.parent.mkdir()
    lease.write_text("elsewhere in-x 1 1 7\n")
    os.utime(lease, (time.time() - age,) * 2)
    project.environment["SLURM_JOB_ID"] = job
    assert project.attempt(out="run").status == status


def test_a_lock_on_the_checkpoint_is_no_obstacle(project):
    with (project.train(out="run", stop_after=5).folder / "latest.h5").open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert "resuming" in project.train(out="run").log


def test_a_full_disk_leaves_the_last_checkpoint_whole(project):
    disk = project.folder / "run"
    disk.mkdir()
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", "size=900k", "none", disk], check=False
    ).returncode:
        pytest.skip("needs root to mount a small disk")
    try:
        assert "No space left" in project.attempt(2, out="run", keep=99, epochs=9).error(status=1)
        assert project.json("inspect", "run/latest.h5")["step"] == 9
        shutil.copytree(disk, project.folder / "roomy")
    finally:
        subprocess.run(["umount", disk], check=True)
    assert project.train(2, out="roomy", epochs=9).digest == project.train(2, epochs=9).digest


def test_no_corruption_loads_other_values(project):
    whole = (project.train(model="flatten dense(outputs)").folder / "latest.h5").read_bytes()
    expected = project.call("inspect", "run-0/latest.h5", "--json").stdout
    chance = random.Random(3)
    for _ in range(1000 if LONG else 300):
        spoiled = bytearray(whole)
        for _ in range(chance.randrange(4)):
            spoiled[chance.randrange(len(whole))] ^= 1 << chance.randrange(8)
        if spoiled == whole:
            del spoiled[chance.randrange(len(whole)) :]
        (project.folder / "bad.h5").write_bytes(spoiled)
        result = project.call("inspect", "bad.h5", "--json")
        assert (result.returncode, result.stdout) in ((2, ""), (0, expected)), result.stderr


@pytest.mark.parametrize("cause", ["link", "filter", "not stored plainly"])
def test_a_checkpoint_reaches_no_other_file(project, cause):
    path = project.train().folder / "latest.h5"
    shutil.copy(path, project.folder / "other.h5")
    name = "model/dense_3/bias"
    with h5py.File(path, "r+") as file:
        del file[name]
        if cause == "link":
            file[name] = h5py.ExternalLink(str(project.folder / "other.h5"), name)
        elif cause == "filter":
            file.create_dataset(name, data=np.zeros(5, "f4"), compression="lzf")
        else:
            file.create_dataset(name, (5,), "f4", external=str(project.folder / "train.npy"))
    result = project.call("inspect", path)
    assert result.returncode == 2 and cause in result.stderr


def test_a_bad_step_is_skipped_and_its_layer_named(project):
    samples = np.load(project.folder / "train.npy")
    samples[7] = 3e38
    np.save(project.folder / "train.npy", samples)
    project.defaults |= {
        "epochs": None,
        "steps": 19,
        "model": "flatten dropout(0.5) dense(outputs)",
    }
    run = project.train(3)
    assert run.summary["skipped_steps"] == 2 and run.summary["valid"]["accuracy"] > 0.9
    assert len(re.findall(r"at step \d+, the output of dropout_1 on rank \d", run.log)) == 2
    error = project.attempt(3, batch=503).error(status=1)
    assert re.search(r"diverged: at step 1, the output of dropout_1 on rank \d", error)


def second_rank_with(project, *start, **settings):
    first, second = project.train_words(out="run"), project.train_words(**{"out": "run"} | settings)
    words = [
        *launcher(2)[:-1],
        1,
        project.program,
        *first,
        ":",
        "-np",
        1,
        *(start or [project.program]),
        *second,
    ]
    return project.end(project.start(*words))


def test_ranks_that_differ_are_named(project):
    assert re.search(
        r"rank 1 .*--lr is 0.5, but on rank 0 .* 0.05", second_rank_with(project, lr=0.5).error()
    )
    np.save(project.folder / "other.npy", np.load(project.folder / "train.npy")[::-1])
    assert re.search(
        "rank 1 .*digest of --train is", second_rank_with(project, train="other.npy").error()
    )
    program = bytearray(project.program.read_bytes())
    program[program.index(b"\x14\0\0\0\x03\0\0\0GNU\0") + 12] ^= 1  # Its build id.
    (project.folder / "rebuilt").write_bytes(program)
    (project.folder / "rebuilt").chmod(0o755)
    assert re.search("rank 1 .*the build is", second_rank_with(project, "./rebuilt").error())


def test_only_rank_0_needs_the_folder(project):
    project.train(2, out="run", stop_after=5)
    assert second_rank_with(project, out="/nowhere").digest == project.train(2).digest


def test_weights_that_drift_on_one_rank_are_not_saved(project):
    """With a rate of 0 the weights stand still, so they can be found in a rank's memory."""
    process, ranks = project.begin(3, lr=0, **ENDLESS)
    with h5py.File(project.folder / "run/latest.h5") as file:
        weights = file["model/dense_2/weight"][0].tobytes()
    os.kill(ranks[1], signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{ranks[1]}/stat").read_text())
    with open(f"/proc/{ranks[1]}/mem", "r+b", buffering=0) as memory:
        for begin, end in re.findall(
            r"^(\w+)-(\w+) rw-p \S+ \S+ 0 ",
            Path(f"/proc/{ranks[1]}/maps").read_text(),
            re.MULTILINE,
        ):
            contents = os.pread(memory.fileno(), int(end, 16) - int(begin, 16), int(begin, 16))
            for found in re.finditer(re.escape(weights), contents):
                os.pwrite(memory.fileno(), bytes(4), int(begin, 16) + found.start())
    os.kill(ranks[1], signal.SIGCONT)
    assert re.search(
        r"the weights on rank 1 \S+ differ", project.end(process, timeout=60).error(status=1)
    )


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE"])
def test_copies_that_cannot_find_each_other_write_nothing(project, variable):
    project.environment[variable] = "4"
    run = project.attempt()
    assert "--mpi=pmix" in run.error() and not run.folder.exists()


def test_threads_on_one_core_get_a_warning(project):
    core = min(os.sched_getaffinity(0))
    process = project.start(
        "taskset", "-c", core, project.program, *project.train_words(out="run", threads=2)
    )
    assert "--bind-to none" in project.end(process).log


@pytest.mark.parametrize("settings", [{}, {"allreduce": "native"}, {"sync_every": 50}])
def test_a_silent_rank_is_marked_as_lost_long_before_the_timeout(project, settings):
    process, ranks = project.begin(3, heartbeat_timeout=1, **ENDLESS, **settings)
    os.kill(ranks[1], signal.SIGSTOP)
    run = project.end(process, timeout=15)
    assert f"no answer from rank 1 ({socket.gethostname()}):" in run.error(status=1)
    assert run.summary["failure"] == "lost_rank"
    assert run.summary["lost"] == [{"rank": 1, "host": socket.gethostname()}]


def test_a_killed_rank_is_marked_as_lost(project):
    del project.environment["OMPI_MCA_odls_base_sigkill_timeout"]
    process, ranks = project.begin(3, **ENDLESS)
    time.sleep(0.5)
    os.kill(ranks[2], signal.SIGKILL)
    assert project.end(process).summary["lost"][0]["rank"] == 2


def test_a_job_that_is_suspended_whole_goes_on(project):
    process, ranks = project.begin(3, heartbeat_timeout=1, timeout=1, **ENDLESS)
    for number in (signal.SIGSTOP, signal.SIGCONT, signal.SIGUSR1):
        for pid in ranks.values():
            os.kill(pid, number)
        time.sleep(2 if number == signal.SIGSTOP else 0.3)
    assert project.end(process).status == 75


def test_a_suspension_is_no_time_out_whenever_it_comes(project):
    process, ranks = project.begin(3, timeout=1, allreduce="ring", **ENDLESS)
    os.kill(ranks[0], signal.SIGSTOP)
    time.sleep(0.2)  # Now the others are in the middle of a wait.
    for number, pause in ((signal.SIGSTOP, 1.5), (signal.SIGCONT, 0.2), (signal.SIGUSR1, 0)):
        for rank in (1, 2, 0):
            os.kill(ranks[rank], number)
        time.sleep(pause)
    assert project.end(process).status == 75


def test_a_job_that_has_lost_its_folder_writes_nothing_more(project):
    project.defaults |= {"epochs": None, "steps": 3000, "checkpoint_every": 500, "valid_every": 500}
    process, ranks = project.begin(1, model="flatten dense(outputs)")
    os.kill(ranks[0], signal.SIGSTOP)
    wait_until(lambda: ") T " in Path(f"/proc/{ranks[0]}/stat").read_text())
    os.utime(project.folder / "run/.lease", (0, 0))
    run = project.train(out="run", model="flatten dense(outputs)")
    before = {path: path.read_bytes() for path in run.folder.iterdir()}
    os.kill(ranks[0], signal.SIGCONT)
    assert project.end(process).status == 1
    assert before == {path: path.read_bytes() for path in run.folder.iterdir()}
