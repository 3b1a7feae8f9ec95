import numpy as np
import pytest
from launch import Project


@pytest.fixture
def project(tmp_path):
    """Five noisy clusters, in sizes that divide by nothing."""
    random = np.random.default_rng(0)
    centres = random.normal(size=(5, 8, 9))
    for name, count in (("train", 503), ("valid", 301)):
        labels = random.permutation(count) % 5
        samples = centres[labels] + 2 * random.normal(size=(count, 8, 9))
        np.save(tmp_path / f"{name}.npy", samples.astype(np.float32))
        np.save(tmp_path / f"{name}-labels.npy", labels)
    return Project(tmp_path)
