import h5py
import numpy as np
import pytest
import reference


@pytest.fixture
def voting(project):
    project.defaults |= {"codec": "vote", "optimizer": "signum", "lr": 0.002}
    return project


def momenta(run):
    with h5py.File(run.folder / "latest.h5") as file:
        return [shard["momentum/dense_1/weight"][()] for shard in file["shards"].values()]


@pytest.mark.parametrize(("optimizer", "beta2"), [("signum", 0.9), ("lion", 0.99)])
@pytest.mark.parametrize("clip_norm", [None, 0.5])
def test_weights_follow_the_majority(voting, optimizer, beta2, clip_norm):
    """With one sample for each shard, the order of the shards does not show in a first step."""
    samples = np.load(voting.folder / "train.npy")[:3]
    labels = np.arange(3)
    np.save(voting.folder / "train.npy", samples)
    np.save(voting.folder / "train-labels.npy", labels)
    voting.defaults |= {"valid": None, "valid_labels": None, "optimizer": optimizer, "epochs": 1}
    voting.defaults |= {"model": "flatten dense(100) relu dense(outputs)", "clip_norm": clip_norm}
    start = voting.train(3, out="run", stop_after=0).weights()
    run = voting.train(3, out="run")
    shards = [reference.gradients(start, samples[[i]], labels[[i]]) for i in range(3)]
    if clip_norm:
        norms = [np.sqrt(sum((g**2).sum() for g in shard.values())) for shard in shards]
        shards = [
            {k: g * clip_norm / n for k, g in s.items()} for s, n in zip(shards, norms, strict=True)
        ]
    each = np.array([shard["dense_1/weight"] for shard in shards])
    votes = np.sign(each).sum(axis=0)
    decided = abs(votes) > (each == 0).sum(axis=0)  # A zero votes by coin.
    move = (run.weights()["dense_1/weight"] - start["dense_1/weight"]) / -0.002
    assert decided.mean() > 0.1
    np.testing.assert_allclose(move[decided], np.sign(votes[decided]), atol=1e-3)
    np.testing.assert_allclose(
        np.sort(momenta(run), axis=0), (1 - beta2) * np.sort(each, axis=0), atol=1e-6
    )


@pytest.mark.parametrize("optimizer", ["signum", "lion"])
def test_a_vote_learns_and_has_the_same_bits_everywhere(voting, optimizer):
    voting.defaults |= {"optimizer": optimizer, "shards": 4}
    first = voting.train(1)
    assert first.summary["valid"]["accuracy"] > 0.9
    voting.train(3, out="moved", stop_after=13)
    runs = [voting.train(4, allreduce=name) for name in ("ring", "tree", "direct")]
    assert {run.digest for run in [*runs, voting.train(2, out="moved")]} == {first.digest}


def test_two_ranks_resume_exactly_with_empty_shards(voting):
    voting.defaults |= {"batch": 251}  # The last batch of an epoch has one sample.
    voting.train(2, out="paused", stop_after=3)
    assert voting.train(2, out="paused").digest == voting.train(2).digest


def test_new_shards_start_from_the_mean_momentum(voting):
    voting.defaults |= {"batch": 251}
    before = momenta(voting.train(2, out="run", stop_after=2))
    after = momenta(voting.train(3, out="run", stop_after=3))
    np.testing.assert_array_equal(after[1], before[1])
    np.testing.assert_allclose(after[2], np.mean(before, axis=0), atol=1e-8)


def test_what_a_vote_cannot_do_is_refused(voting):
    assert "signum or lion" in voting.attempt(2, optimizer="adam").error()
    assert "in stages" in voting.attempt(2, allreduce="hierarchical").error()
