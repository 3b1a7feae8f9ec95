import pytest
from launch import CODECS

CASES = [*((codec, "fp32") for codec in CODECS), ("fp32", "bf16"), ("1bit", "bf16")]


@pytest.mark.parametrize(("codec", "precision"), CASES)
def test_a_repeat_and_a_resume_give_the_same_bits(project, codec, precision):
    project.defaults["precision"] = precision
    straight = project.train(3, codec=codec)
    assert project.train(3, codec=codec).digest == straight.digest
    paused = project.train(3, codec=codec, out="paused", stop_after=13)
    assert (paused.summary["status"], paused.metrics[-1]["epoch"]) == ("paused", 2)
    resumed = project.train(3, codec=codec, out="paused")
    assert (resumed.digest, resumed.losses) == (straight.digest, straight.losses)
    assert project.train(3, codec=codec, seed=2).digest != straight.digest


@pytest.mark.parametrize(("codec", "precision"), CASES)
def test_shards_give_the_same_bits_on_any_ranks_and_threads(project, codec, precision):
    project.defaults |= {
        "precision": precision,
        "codec": codec,
        "shards": 4,
        "epochs": 2,
        "model": "flatten dense(530) relu dropout(0.2) dense(300) gelu dense(outputs)",
    }
    first = project.train(1, threads=1)
    others = [project.train(1, threads=threads) for threads in (2, 4, 7)]
    others += [project.train(n, allreduce=a) for n, a in ((2, "ring"), (3, "tree"), (4, "auto"))]
    project.train(4, out="moved", stop_after=4)
    project.train(1, out="moved", stop_after=11)
    others.append(project.train(3, out="moved"))
    for run in others:
        assert (run.digest, run.losses) == (first.digest, first.losses)
        assert run.summary["valid"] == first.summary["valid"]


@pytest.mark.parametrize("optimizer", ["adam", "adamw", "adagrad"])
def test_every_optimizer_resumes_exactly(project, optimizer):
    project.defaults |= {"optimizer": optimizer, "lr": 0.003, "momentum": None, "codec": "1bit"}
    project.defaults |= {"schedule": "cosine", "warmup": 4, "clip_norm": 1, "micro_batch": 7}
    project.train(2, out="paused", stop_after=13)
    assert project.train(2, out="paused").digest == project.train(2).digest


def test_fewer_ranks_keep_the_shards_of_the_checkpoint(project):
    project.train(3, out="moved", codec="1bit", stop_after=5)
    moved = project.train(2, out="moved", codec="1bit")
    assert moved.digest == project.train(3, codec="1bit").digest


def test_a_killed_run_resumes_to_the_same_bits(project):
    project.defaults |= {"epochs": 400, "checkpoint_every": 70, "valid_every": 200}
    process = project.start(project.program, *project.train_words(out="killed"))
    while not (project.folder / "killed/latest.h5").exists():
        assert process.poll() is None
    process.kill()
    assert project.wait(process).returncode == -9
    resumed, straight = project.train(out="killed"), project.train()
    assert "resuming" in resumed.log
    assert (resumed.digest, resumed.losses) == (straight.digest, straight.losses)


@pytest.mark.parametrize("codec", CODECS)
def test_the_transport_changes_no_bit(project, codec):
    project.defaults |= {"codec": codec, "epochs": 1, "allreduce": "direct"}
    project.defaults["model"] = "flatten dense(700) relu dense(800) relu dense(outputs)"
    for ranks in (2, 3):
        shared, sent = project.train(ranks), project.train(ranks, transport="mpi", threads=2)
        assert "over shared memory" in shared.log and "over MPI" in sent.log
        assert shared.digest == sent.digest
