import numpy as np
import pytest
from launch import Project
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator


def test_tensorboard_reads_each_step_once_after_a_run_went_back(tmp_path):
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(40, 3)))
    np.save(tmp_path / "y.npy", np.arange(40) % 2)
    project = Project(tmp_path)
    project.defaults = {"train": "x.npy", "train_labels": "y.npy", "valid_size": 10, "batch": 10}
    project.defaults |= {"model": "dense(2)", "epochs": 3, "device": "cpu"}
    folder = project.train(out="run", stop_after=5).folder
    (folder / "checkpoint-3.h5").replace(folder / "latest.h5")
    run = project.train(out="run")
    events = EventAccumulator(str(folder)).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 10))
    assert [event.value for event in events.Scalars("train/loss")] == pytest.approx(run.losses)
    assert events.Scalars("valid/accuracy")[-1].value == pytest.approx(
        run.summary["valid"]["accuracy"]
    )
