"""No command destroys a user's file, and a run's folder tells the truth about the run."""

import json
import os
import shutil
import signal

import h5py
import numpy as np
import pytest
from launch import Run, wait_until


def steps_in(project, *names):
    return [project.json("inspect", name)["step"] for name in names]


def test_every_name_in_the_folder_is_a_file_of_its_own(project):
    run = project.train(out="run", keep=9)
    assert {path.stat().st_nlink for path in run.folder.iterdir()} == {1}
    shutil.copyfile(run.folder / "checkpoint-9.h5", run.folder / "latest.h5")
    assert steps_in(project, "run/latest.h5", "run/checkpoint-27.h5") == [9, 27]
    assert project.train(out="run").digest == run.digest


@pytest.mark.parametrize("ranks", [1, 2])
def test_from_goes_back_with_the_best_checkpoint_and_the_metrics(project, ranks):
    project.defaults |= {"lr": 0.002, "epochs": 4, "keep": 9}
    whole = project.train(ranks, out="run")
    digest, losses = whole.digest, whole.losses
    assert steps_in(project, "run/best.h5") == [36]
    words = ["train", "--from", "run/checkpoint-18.h5", "--stop-after", 18]
    back = Run(project.call(*words, ranks=ranks), whole.folder)
    assert back.status == 0 and "going back to step 18" in back.log, back.log
    assert steps_in(project, "run/latest.h5", "run/best.h5") == [18, 18]
    assert back.losses == losses[:18] and back.summary["status"] == "paused"
    assert not (back.folder / "checkpoint-27.h5").exists()
    assert steps_in(project, "run/abandoned/checkpoint-27.h5", "run/abandoned/best.h5") == [27, 36]
    assert len((back.folder / "abandoned/metrics.jsonl").read_text().splitlines()) == 36
    again = Run(project.call("train", "--out", "run", ranks=ranks), whole.folder)
    assert (again.digest, again.losses) == (digest, losses)


def test_from_can_branch_but_not_mix_two_runs(project):
    whole = project.train(out="run")
    branch = project.call("train", "--from", "run/checkpoint-18.h5", "--out", "branch")
    assert Run(branch, project.folder / "branch").digest == whole.digest
    assert steps_in(project, "run/latest.h5") == [27]
    project.train(out="other", seed=2)
    refused = project.attempt(out="other", **{"from": "run/checkpoint-18.h5"})
    assert "not a checkpoint of the run in other" in refused.error()


def test_a_requeued_job_does_not_go_back_again(project):
    project.train(out="run", keep=9)
    project.environment["SLURM_JOB_ID"] = "77"
    project.defaults |= {"from": "run/checkpoint-9.h5", "keep": 9}
    assert "from step 9" in project.train(out="run", stop_after=20).log
    project.environment["SLURM_RESTART_COUNT"] = "1"
    assert "from step 20" in project.train(out="run").log


def test_outputs_replace_only_earlier_outputs_of_their_kind(project):
    project.train(out="run")
    shutil.copyfile(project.folder / "run/latest.h5", project.folder / "model.h5")
    np.save(project.folder / "mine.npy", np.full((301, 5), 0.2, np.float32))
    with h5py.File(project.folder / "mine.h5", "w") as file:
        file["values"] = [1.0]
    for name in ("mine.csv", "mine.json", "mine.html"):
        (project.folder / name).write_text("a,b\n1,2\n")
    data = ["run/latest.h5", "--data", "valid.npy", "--out"]
    commands = {
        "predict": (["predict", *data], ["p.csv", "p.tsv", "p.npy", "p.h5"]),
        "quantize": (["quantize", *data], ["q.h5"]),
        "report": (["report", "run", "--out"], ["r.html"]),
        "trace": ([*project.train_words(out="run"), "--trace"], ["t.json"]),
    }
    precious = ["train.npy", "model.h5", "run/best.h5", "run/summary.json", "run/checkpoint-99.h5"]
    precious += [f"mine.{ending}" for ending in ("npy", "h5", "csv", "json", "html")]
    for words, names in commands.values():
        for name in names * 2:
            result = project.call(*words, name)
            assert result.returncode == 0, result.stderr
    before = {path: path.read_bytes() for path in project.folder.rglob("*.*")}
    for command, (words, _) in commands.items():
        others = [name for key in commands if key != command for name in commands[key][1]]
        for name in precious + others:
            result = project.call(*words, name)
            assert result.returncode == 2 and name in result.stderr, (command, name)
    assert before == {path: path.read_bytes() for path in project.folder.rglob("*.*")}
    assert np.load(project.folder / "p.npy").shape == (301, 5)


@pytest.mark.parametrize("name", ["summary.json", "starts.json", "metrics.jsonl", "latest.h5"])
def test_a_new_run_takes_over_no_file_that_has_one_of_its_names(project, name):
    (project.folder / "run").mkdir()
    (project.folder / "run" / name).write_text('{"mine": 1}\n')
    assert name in project.attempt(out="run").error()
    assert (project.folder / "run" / name).read_text() == '{"mine": 1}\n'


@pytest.mark.parametrize("left", ["starts.json", "summary.json", "metrics.jsonl"])
def test_a_folder_with_traces_of_a_run_is_not_taken_for_an_empty_one(project, left):
    for path in project.train(out="run").folder.iterdir():
        if path.name != left:
            path.unlink()
    assert f"holds the {left} of a run" in project.attempt(out="run").error()


def test_the_summary_says_running_from_the_first_step_on(project):
    project.train(out="run")
    process, _ = project.begin(1, epochs=10**5)
    process.kill()
    summary = project.end(process).summary
    assert (summary["status"], summary["weights_digest"]) == ("running", None)
    assert (
        27
        <= summary["steps"]
        <= max(int(path.stem[11:]) for path in project.folder.glob("run/checkpoint-*"))
    )


def test_a_save_that_falls_on_a_bad_step_is_made_at_the_next(project):
    samples = np.load(project.folder / "train.npy")
    samples[7] = 3e38
    np.save(project.folder / "train.npy", samples)
    project.defaults |= {
        "model": "flatten dropout(0.5) dense(outputs)",
        "valid_every": 100,
        "keep": 99,
    }
    bad = next(line["step"] for line in project.train(stop_after=9).metrics if "skipped" in line)
    run = project.train(checkpoint_every=bad, stop_after=bad + 2)
    assert [(run.folder / f"checkpoint-{step}.h5").exists() for step in (bad, bad + 1)] == [
        False,
        True,
    ]


def test_events_sort_after_those_of_a_host_whose_clock_is_ahead(project):
    (first,) = project.train(out="run", stop_after=5).folder.glob("events.*")
    first = first.rename(first.with_name("events.out.tfevents.9000000000.000000.lockstep"))
    assert sorted(project.train(out="run").folder.glob("events.*"))[:-1] == [first]


DEEP = '{"step":1,"first_step":0,"x":' + "[" * 30000 + "]" * 30000 + "}\n"


@pytest.mark.parametrize("name", ["starts.json", "summary.json", "metrics.jsonl"])
@pytest.mark.parametrize(
    "text", [DEEP, '{"step":1,"x":"' + "x" * (33 << 20) + '"}\n'], ids=["deep", "large"]
)
def test_a_run_file_past_the_limits_stops_a_report_but_no_resume(project, name, text):
    (project.train(out="run", stop_after=5).folder / name).write_text(text)
    refused = project.call("report", "run")
    assert refused.returncode == 2 and name in refused.stderr and "limit" in refused.stderr
    assert project.train(out="run").digest == project.train().digest
    assert name == "summary.json" or (project.folder / f"run/{name}.damaged").read_text() == text


def test_a_config_and_a_tokenizer_past_the_limits_are_refused(project):
    (project.folder / "big.csv").write_text("1,2,3\n" * (2 << 20))
    assert "limit of 8" in project.attempt(config="big.csv").error()
    (project.folder / "many.json").write_text('{"model":[' + "[]," * (3 << 20) + "0]}")
    result = project.call("tokenize", "big.csv", "--tokenizer", "many.json", "--out", "ids.npy")
    assert result.returncode == 2 and "limit of 4,194,304 values" in result.stderr


def rewrite(path):
    values = np.load(path, mmap_mode="r+")
    values[:] = values[::-1].copy()


def spoil_labels(path):
    np.load(path, mmap_mode="r+")[:] = 10**9


@pytest.mark.parametrize(
    "ranks, name, harm",
    [
        (2, "train.npy", rewrite),
        (1, "valid.npy", rewrite),
        (2, "train.npy", lambda path: os.truncate(path, 0)),
        (1, "train-labels.npy", spoil_labels),
    ],
)
def test_data_that_changes_stops_the_run_before_anything_is_saved(project, ranks, name, harm):
    project.defaults |= {"epochs": None, "steps": 10**7, "lr": 0.001, "checkpoint_every": 50}
    original = (project.folder / name).read_bytes()
    process, _ = project.begin(ranks)
    harm(project.folder / name)
    run = project.end(process)
    assert f"{name}" in run.error(1) and "was changed or cut short" in run.error(1)
    assert run.summary["status"] == "failed" and name in run.summary["error"]
    (project.folder / name).write_bytes(original)
    saved = project.json("inspect", "run/latest.h5")
    clean = project.train(ranks, stop_after=saved["step"], checkpoint_every=10**6)
    assert clean.digest == saved["weights_digest"]


def test_a_chunked_file_is_unpacked_first_and_may_then_change(project):
    project.defaults |= {
        "train": "chunks.h5",
        "epochs": None,
        "steps": 10**7,
        "checkpoint_every": 50,
    }
    values = np.load(project.folder / "train.npy")
    with h5py.File(project.folder / "chunks.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(50, 8, 9))
    original = (project.folder / "chunks.h5").read_bytes()
    process, pids = project.begin(1)
    with h5py.File(project.folder / "chunks.h5", "r+", locking=False) as file:
        file["x"][:] = -values
    before = set((project.folder / "run").glob("checkpoint-*"))
    wait_until(lambda: not before & set((project.folder / "run").glob("checkpoint-*")))
    os.kill(pids[0], signal.SIGUSR1)
    run = project.end(process)
    (project.folder / "chunks.h5").write_bytes(original)
    assert (
        run.digest == project.train(stop_after=run.summary["steps"], checkpoint_every=10**6).digest
    )


def test_data_that_is_only_touched_or_renamed_over_does_no_harm(project):
    process, _ = project.begin(2, epochs=10**5)
    os.utime(project.folder / "train.npy")
    np.save(project.folder / "new.npy", np.zeros((2, 8, 9)))
    os.replace(project.folder / "new.npy", project.folder / "valid.npy")
    before = set((project.folder / "run").glob("checkpoint-*"))
    wait_until(lambda: not before & set((project.folder / "run").glob("checkpoint-*")))
    assert process.poll() is None
    process.send_signal(10)  # SIGUSR1.
    assert project.end(process).summary["status"] == "stopped"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_diverged_run_keeps_every_step_and_says_why(project, ranks):
    np.save(project.folder / "train-labels.npy", 1000 * np.load(project.folder / "train.npy")[:, 0])
    project.defaults |= {"valid": None, "valid_labels": None, "model": "flatten dense(9) dense(9)"}
    run = project.attempt(ranks, loss="mse", lr=0.1, epochs=50)
    assert run.summary["status"] == "failed" and run.summary["error"] in run.error(1)
    assert [line["step"] for line in run.metrics] == list(range(1, run.summary["steps"] + 1))
    assert [line.get("skipped", False) for line in run.metrics[-6:]] == [False] + 5 * [True]
    assert project.call("report", run.folder).returncode == 0
    assert "failed" in (project.folder / "report.html").read_text()


def test_another_batch_says_how_the_schedule_moves(project):
    project.defaults |= {"schedule": "cosine", "epochs": 4, "lr": 0.1}
    project.train(out="run", stop_after=18)
    run = project.train(out="run", batch=252, allow_change="batch")
    assert "epochs end at step 22, not 36" in run.log
    assert f"a learning rate of {run.metrics[18]['lr']:.3g}, in place of 0.05." in run.log


def test_out_alone_resumes_from_anywhere_and_keeps_what_it_was_told_to(project):
    project.defaults |= {"epochs": 6, "keep": 9, "test": "valid.npy"}
    project.defaults["test_labels"] = "valid-labels.npy"
    whole = project.train(2)
    run = project.train(2, out="run", stop_after=11)
    project.folder = run.folder
    result = project.call("train", "--out", ".", ranks=2)
    assert result.returncode == 0, result.stderr
    assert run.digest == whole.digest and run.summary["test"] == whole.summary["test"]
    assert (run.folder / "checkpoint-9.h5").exists()
    starts = json.loads((run.folder / "starts.json").read_text())
    (run.folder / "starts.json").write_text(json.dumps([dict(starts[0], flags={})]))
    assert "does not say where its data lies" in project.call("train", "--out", ".").stderr
