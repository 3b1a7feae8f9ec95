"""--store, --sites and lockstep replay."""

import json
import os
import random
import shutil
import signal
import socket
import subprocess
import threading
import time

import numpy as np
import pytest
import s3
import xxhash
from launch import LONG, ROOT, Run, launcher, wait_until
from simulated import SIMULATED, needs_simulator

MODEL = "flatten dense(200) batchnorm relu dropout(0.2) dense(64) tanh dense(outputs)"
TEXT = {"train": "text.txt", "train_labels": None, "valid": None, "valid_labels": None}
CASES = {
    "2bit": {},
    "sparse": {"codec": "sparse", "steps": 24},
    "lstm": TEXT
    | {"tokens": "bytes", "model": "embedding(20) lstm(40) dense(outputs)", "batch": 5}
    | {"codec": "fp16", "sync_delay": 0},
}


@pytest.fixture
def project(project):
    (project.folder / "text.txt").write_text("the quick brown fox jumps over the lazy dog\n" * 20)
    project.defaults |= {"model": MODEL, "optimizer": "muon", "lr": 0.01, "epochs": None}
    project.defaults |= {"steps": 27, "sync_every": 6, "sync_delay": 3, "codec": "2bit"}
    return project


@pytest.fixture
def bucket(project, tmp_path_factory):
    with s3.S3(tmp_path_factory.mktemp("s3")) as server:
        project.environment |= server.environment
        yield server


def begin(project, site, ranks=1, **settings):
    own = {"store": "store", "sites": 2, "site": site, "out": f"site-{site}", "site_wait": "60s"}
    return project.start(*launcher(ranks), project.program, *project.train_words(**own | settings))


def attempt(project, site, ranks=1, **settings):
    out = settings.get("out", f"site-{site}")
    return project.end(begin(project, site, ranks, **settings), out)


def finish(project, processes):
    runs = [project.end(process, f"site-{site}") for site, process in enumerate(processes)]
    assert [run.status for run in runs] == [0] * len(runs), [run.log for run in runs]
    assert len({run.digest for run in runs}) == 1
    return runs


def together(project, count=2, ranks=1, **settings):
    settings = {"sites": count} | settings
    return finish(project, [begin(project, site, ranks, **settings) for site in range(count)])


def replay(project, *words, store="store", out="model.h5"):
    result = project.call("replay", store, "--out", out, *words)
    assert result.returncode == 0, result.stderr
    assert project.json("inspect", out)["weights_digest"] in result.stdout
    return result.stdout


@pytest.mark.parametrize("case", CASES)
def test_sites_have_the_bits_of_one_job_with_as_many_workers_and_so_has_a_replay(project, case):
    project.defaults |= CASES[case]
    runs = together(project, 3)
    job = project.train(shards=3)
    assert runs[0].digest == job.digest and runs[0].losses == job.losses
    assert job.losses[-1] < job.losses[0]
    assert job.digest in replay(project, "--threads", 3)
    sent = sum(line["bytes_sent"] for line in runs[1].metrics)
    stored = sum(path.stat().st_size for path in project.folder.glob("store/rounds/*/site-1"))
    assert sent < stored < sent + 300 * runs[1].summary["rounds"]


def test_sites_that_never_run_at_once_stop_with_75_and_still_get_there(project):
    project.defaults |= {"codec": "sparse", "valid_every": 7}
    job = project.train(shards=2)
    first = attempt(project, 0, site_wait="0.1s")
    assert first.status == 75 and first.summary["status"] == "stopped"
    assert "round 1 in store still waits for site 1" in first.summary["waiting"]
    assert "replayed 0 rounds" in replay(project)
    project.call("report", "site-0", "--out", "report.html")
    assert "still waits for site 1" in (project.folder / "report.html").read_text()
    statuses = [attempt(project, turn % 2, site_wait="0.1s").status for turn in range(1, 7)]
    assert statuses == [75] * 4 + [0] * 2
    again = Run(project.call("train", "--out", "site-0"), first.folder)  # It recalls its store.
    assert again.status == 0 and again.digest == job.digest and "waiting" not in again.summary
    assert again.summary["best"] == job.summary["best"] and again.losses == job.losses


def test_sites_may_differ_in_ranks_shares_and_precision(project):
    project.defaults |= {"batch": 40, "steps": 12, "valid_every": 100}
    processes = [begin(project, 0, sites="1,3", precision="bf16", micro_batch=4)]
    processes.append(begin(project, 1, 3, sites="2,6", partition="node"))
    runs = finish(project, processes)
    assert [site["samples"] for site in runs[0].summary["sites"]] == [120, 360]
    assert runs[1].summary["valid"]["accuracy"] > 0.8 and runs[0].digest in replay(project)


def test_a_site_of_several_ranks_is_a_node_of_one_job_and_resumes_on_fewer(project):
    project.defaults |= {"batch": 60, "steps": 8, "sync_every": 3, "sync_delay": 1}
    assert attempt(project, 0, 2, shards=2, site_wait="0.1s").status == 75
    runs = finish(project, [begin(project, 0), begin(project, 1, 2, partition="node")])
    assert runs[0].digest == project.train("aabb").digest


def test_kills_and_an_outage_of_the_store_change_no_bit(project, bucket):
    kills = 100 if LONG else 12
    project.defaults |= {"steps": 30 * kills, "checkpoint_every": 25, "codec": "sparse"}
    project.defaults |= {"valid_every": 100, "threads": 1, "optimizer": "adamw", "lr": 0.001}
    chance = random.Random(1)
    faults = [None] * 12 + ["busy", "lost reply"]
    bucket.fault = lambda n: "down" if 100 < n < 120 else faults[n * 7919 % 251 % len(faults)]
    settings = {"store": "s3://runs/a b/\u00e4+1", "sites": 3}
    processes = {site: begin(project, site, **settings) for site in (2, 0, 1)}
    for kill in range(kills):
        wait_until(lambda: len(bucket.objects) > 12 * kill)  # noqa: B023
        time.sleep(chance.random() / 20)
        site = chance.randrange(3)
        processes[site].kill()
        assert project.wait(processes[site]).returncode == -signal.SIGKILL
        processes[site] = begin(project, site, **settings)
    runs = finish(project, [processes[site] for site in range(3)])
    assert runs[0].digest == project.train(shards=3).digest
    assert runs[0].digest in replay(project, store=settings["store"])
    written = [path.read_bytes() for path in project.folder.glob("site-*/**/*") if path.is_file()]
    for text in [*written, *bucket.objects.values(), *(run.log.encode() for run in runs)]:
        assert not any(secret.encode() in text for secret in (s3.KEY, s3.SECRET, s3.TOKEN))


def test_a_store_that_stays_down_stops_a_site_with_75(project, bucket):
    bucket.fault = lambda n: "down" if len(bucket.objects) > 3 else None
    run = attempt(project, 0, store="s3://runs/x", sites=1, site_wait="0.5s")
    assert run.status == 75 and "s3://runs/x could not be reached" in run.summary["waiting"]
    bucket.fault = lambda n: None
    assert attempt(project, 0, store="s3://runs/x", sites=1).digest == project.train().digest


def test_a_bucket_is_reached_through_a_proxy_and_its_refusals_name_their_cause(project, bucket):
    def error(store="s3://runs/x", **variables):
        before = project.environment
        project.environment = before | variables
        log = attempt(project, 0, store=store, min_sites=1).error()
        project.environment = before
        assert s3.KEY not in log and "hunter2" not in log
        return log

    assert "AWS_CA_BUNDLE" in error(AWS_CA_BUNDLE="")
    assert "SignatureDoesNotMatch" in error(AWS_SECRET_ACCESS_KEY="hunter2")
    assert "needs both" in error(AWS_SECRET_ACCESS_KEY="")
    assert "Make the bucket" in error("s3://other/x")
    assert "AWS_ACCESS_KEY_ID" in error("s3://me:hunter2@runs/x")
    assert "AWS_ENDPOINT_URL" in error("https://me:hunter2@127.0.0.1/runs")
    bucket.heeds_condition = False
    assert "ignores If-None-Match" in error()
    with s3.Server(s3.ProxyHandler) as proxy:
        through = {"https_proxy": f"http://127.0.0.1:{proxy.server_port}", "no_proxy": ""}
        project.environment |= through | {"NO_PROXY": ""}
        shutil.rmtree(project.folder / "site-0")
        together(project, store="s3://runs/y")
        assert proxy.requests >= 2


@pytest.mark.skipif(not shutil.which("weed"), reason="it needs SeaweedFS, from conda-forge")
def test_a_real_server(project, tmp_path_factory):
    state = tmp_path_factory.mktemp("weed")
    with socket.create_server(("127.0.0.1", 0)) as free:
        first_port = str(11000 + free.getsockname()[1] % 1000 * 8)
    script = ROOT / "tests/cluster/teststore"
    try:
        subprocess.run([script, "up", state, "127.0.0.1", first_port], check=True)
        lines = (state / "env").read_text().split()[1::2]
        project.environment |= dict(line.split("=", 1) for line in lines) | {"no_proxy": "*"}
        runs = together(project, store="s3://runs/a b", min_sites=1)
        assert runs[0].digest == project.train(shards=2).digest
        assert runs[0].digest in replay(project, store="s3://runs/a b")
    finally:
        subprocess.run([script, "down", state], check=True)


def test_folders_that_are_copied_slowly_and_in_any_order_serve_as_one_store(project):
    folders = [project.folder / name for name in ("here", "there")]
    is_done = threading.Event()

    def copy():
        chance = random.Random(0)
        while not is_done.wait(0.01):
            for source, target in (folders, folders[::-1]):
                files = [path for path in source.rglob("[!.]*") if path.is_file()]
                for path in chance.sample(files, len(files)):
                    there, whole = target / path.relative_to(source), path.read_bytes()
                    there.parent.mkdir(parents=True, exist_ok=True)
                    have = there.stat().st_size if there.exists() else 0
                    if have < len(whole):
                        with there.open("r+b" if have else "wb") as file:
                            file.write(whole[: have + chance.randint(1, len(whole))])

    thread = threading.Thread(target=copy)
    thread.start()
    try:
        runs = finish(project, [begin(project, site, store=folders[site]) for site in (0, 1)])
    finally:
        is_done.set()
        thread.join()
    assert runs[0].digest == project.train(shards=2).digest


def test_the_others_go_on_without_a_site_which_catches_up_when_it_returns(project):
    project.defaults |= {"steps": 90, "batch": 60, "codec": "sparse", "valid_every": 1000}
    settings = {"sites": 3, "min_sites": 2}
    together(project, 3, stop_after=14, **settings)
    together(project, 2, stop_after=40, site_wait="6s", **settings)
    late = attempt(project, 2, stop_after=36, **settings)
    assert late.status == 0 and "left behind at step 14, and has caught up with step 36" in late.log
    assert (project.folder / "store/rounds/7/returns-2").exists()
    runs = together(project, 3, **settings)
    assert runs[0].digest in replay(project)
    for run in runs:
        absent = run.summary["sites"][2]
        assert absent["absent_in"] == [[3, 6]] and absent["rounds"] == 11
        counted = [site["samples"] + site["samples_left_out"] for site in run.summary["sites"]]
        assert sum(counted) == 10 * len(np.load(project.folder / "train.npy"))  # Ten epochs.
    assert project.call("report", "site-0", "--out", "report.html").returncode == 0
    assert "<td>3 to 6</td>" in (project.folder / "report.html").read_text()


def test_a_site_that_comes_after_the_end_gets_the_model(project):
    first = attempt(project, 0, min_sites=1, site_wait="0.1s")
    late = attempt(project, 1, min_sites=1)
    assert (late.status, late.digest, late.summary["steps"]) == (0, first.digest, 27)
    assert late.summary["valid"] == first.summary["valid"]


def test_a_site_that_differs_is_refused_by_name(project):
    assert attempt(project, 0, stop_after=1).status == 0
    samples = np.load(project.folder / "train.npy")
    np.save(project.folder / "other.npy", samples[::-1])
    for settings, cause in (
        ({"lr": 0.02}, "--lr is 0.01 there and 0.02 here"),
        ({"train": "other.npy"}, "the digest of --train is"),
        ({"init": "site-0/latest.h5"}, "the digest of --init is not set there"),
        ({"seed": 2}, "the first weights of dense_1/weight differ"),
        ({"sites": "1,2"}, "--sites is 2 there and 1,2 here"),
        ({"steps": 28}, "--steps is 27 there"),
    ):
        assert cause in attempt(project, 1, **settings).error()
    assert "site 0 of store is in use" in attempt(project, 0, out="twin").error()
    assert "there is no folder" in attempt(project, 0, store="elsewhere", site_wait=0.1).error(75)
    (project.folder / "elsewhere").mkdir()
    assert "that is not in elsewhere" in attempt(project, 0, store="elsewhere").error()
    assert (
        "cannot go on as site 1" in attempt(project, 1, out="site-0", allow_change="site").error()
    )
    assert "--steps is 27 there" in attempt(project, 0, steps=50).error()
    shutil.rmtree(project.folder / "site-0")
    runs = finish(project, [begin(project, 0, allow_change="site"), begin(project, 1)])
    assert runs[0].digest == project.train(shards=2).digest


def test_flags_that_cannot_work_are_refused(project):
    assert "no --site 2 among 2" in attempt(project, 2).error()
    assert "--store needs --sites" in attempt(project, 0, sites=None).error()
    assert "needs --store" in attempt(project, 0, store=None).error()
    assert "more than the 2 sites" in attempt(project, 0, min_sites=3).error()
    assert "s3://BUCKET" in attempt(project, 0, store="s3:/runs/a").error()
    assert "--patience" in attempt(project, 0, patience=2).error()
    assert "leaves site 1 no samples" in attempt(project, 0, batch=1).error()
    assert "Add --sync-every" in project.attempt(codec="sparse", sync_every=None).error()
    assert attempt(project, 0, dry_run=True).status == 0
    assert not (project.folder / "store").exists()
    assert "holds no run" in project.call("replay", "store", "--out", "x.h5").stderr


def resealed(whole, change):
    """An update with other bytes, whose digests are made as docs/sites.md says."""
    line, payload = whole.split(b"\n", 1)
    record = json.loads(line)
    payload = change(record, payload) or payload
    record["parts"] = [xxhash.xxh128_hexdigest(payload)]
    del record["digest"]
    text = json.dumps(record, separators=(",", ":"), sort_keys=True)
    return json.dumps(record | {"digest": xxhash.xxh128_hexdigest(text)}).encode() + b"\n" + payload


def test_a_bad_object_is_named_and_never_applied(project):
    assert attempt(project, 1, site_wait="0.1s").status == 75
    name = "rounds/1/site-1"
    whole = (project.folder / "store" / name).read_bytes()
    harms = {
        "is damaged": whole[:-1] + bytes([whole[-1] ^ 1]),
        "is too large": whole + bytes(1 << 21),
        "has values for dense_1/weight that are not finite": resealed(
            whole, lambda _, payload: np.float32("nan").tobytes() + payload[4:]
        ),
        "began from other weights": resealed(whole, lambda record, _: record.update(base="0" * 32)),
    }
    processes = []
    for number, harmed in enumerate(harms.values()):
        shutil.copytree(project.folder / "store", project.folder / f"store-{number}")
        (project.folder / f"store-{number}" / name).write_bytes(harmed)
        processes.append(begin(project, 0, store=f"store-{number}", out=f"out-{number}"))
    replaying = project.start(project.program, "replay", "store-0", "--out", "x.h5")
    for process, cause in zip(processes, harms, strict=True):
        message = project.end(process).error(1)
        assert f"{name} {cause}" in message and "Step 9 is saved" in message
    assert f"{name} is damaged" in project.wait(replaying).stderr
    assert not (project.folder / "x.h5").exists()
    (project.folder / "store-0" / name).write_bytes(whole)
    os.rename(project.folder / "out-0", project.folder / "site-0")
    assert together(project, store="store-0")[0].digest == project.train(shards=2).digest
    (project.folder / "store-0/rounds/3/site-0").unlink()
    assert "the store is not whole" in project.call("replay", "store-0", "--out", "x.h5").stderr


def test_a_signal_ends_a_wait_and_a_diverged_site_puts_nothing(project):
    process = begin(project, 0, site_wait="1h")
    wait_until((project.folder / "store/rounds/1/site-0").exists)
    process.send_signal(signal.SIGUSR1)
    stopped = project.end(process, "site-0", 30)
    assert stopped.status == 75 and "waits for site 1" in stopped.summary["waiting"]
    wild = attempt(project, 0, store="other", out="wild", lr=1e15, sync_every=1, sync_delay=0)
    assert "the weights of site 0 are not finite" in wild.error(1)
    assert not list(project.folder.glob("other/rounds/*/site-*"))


def test_a_site_does_not_wait_for_ever_for_what_will_not_come(project):
    project.defaults |= {"checkpoint_every": 5, "keep": 9}
    digest = together(project)[0].digest
    assert "is finished" in attempt(project, 0, out="again").error()
    (project.folder / "store/rounds/2/site-0").unlink()
    message = attempt(project, 1, site_wait=0.1, **{"from": "site-1/checkpoint-5.h5"}).error(1)
    assert "rounds/2/site-0 is missing, although that site has gone on" in message
    processes = [begin(project, 0, **{"from": "site-0/checkpoint-10.h5"}), begin(project, 1)]
    assert finish(project, processes)[0].digest == digest


def test_a_site_hears_that_another_has_diverged(project):
    project.defaults |= {"optimizer": "sgd", "model": "flatten dense(9) dense(outputs)"}
    project.defaults["sync_every"] = 20
    assert "training diverged" in attempt(project, 0, store="wild", lr=30).error(1)
    # At that rate site 1 would diverge too, so it finds the notice in the store of a sound run.
    assert attempt(project, 1, site_wait=0.1).status == 75
    (notice,) = project.folder.glob("wild/rounds/1/diverged-0")
    shutil.copy(notice, project.folder / "store/rounds/1")
    assert "site 0, whose training has diverged" in attempt(project, 1, site_wait=0.1).error(1)


def test_a_replay_needs_the_first_weights_and_overwrites_only_its_own(project):
    project.train(out="base", steps=3)
    project.defaults |= {"init": "base/latest.h5", "freeze": "dense_1", "replace_last": True}
    digest = together(project)[0].digest
    for words, cause in (([], "Give it as --init"), (["--init", "site-0/best.h5"], "the digest")):
        assert cause in project.call("replay", "store", "--out", "x.h5", *words).stderr
    words = ["--init", "base/latest.h5"]
    assert digest not in replay(project, *words, "--rounds", 2) and digest in replay(
        project, *words
    )
    assert project.call("replay", "store", "--out", "train.npy", *words).returncode == 2
    scores = project.json("eval", "model.h5", "--data", "valid.npy", "--labels", "valid-labels.npy")
    assert scores["accuracy"] > 0.8


def test_a_store_brings_its_defaults_and_a_config_file_may_name_it(project):
    (project.folder / "lab").mkdir()
    (project.folder / "lab/my.ini").write_text("store = meeting\nsites = 1\nsite = 0\n")
    project.defaults |= dict.fromkeys(
        ["optimizer", "lr", "momentum", "sync_every", "sync_delay", "codec"]
    )
    run = project.train(config="lab/my.ini", steps=41)
    assert "--codec 2bit, --optimizer muon" in run.log and run.summary["rounds"] == 2
    assert (project.folder / "lab/meeting/result.json").exists()


@needs_simulator
def test_a_site_on_gpus_and_one_on_a_cpu_end_with_the_same_weights(project):
    project.defaults |= {"steps": 5, "sync_every": 2, "sync_delay": 1, "valid_size": 20}
    project.defaults |= {"optimizer": "adamw", "lr": 0.001, "codec": "sparse", "batch": 16}
    digests = set()
    for partition in ("node", "none"):
        on_cpu = begin(project, 0, store=partition)
        program, project.program = project.program, SIMULATED
        settings = {
            "device": "cuda",
            "precision": "bf16",
            "partition": partition,
            "store": partition,
        }
        assert attempt(project, 1, 2, stop_after=2, **settings).status == 0
        digests.add(finish(project, [on_cpu, begin(project, 1, 2, **settings)])[0].digest)
        project.program = program
        for site in (0, 1):
            shutil.rmtree(project.folder / f"site-{site}")
    assert len(digests) == 1
