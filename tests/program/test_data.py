import gzip
import struct

import numpy as np
import pytest


def idx(values, code):
    return (
        struct.pack(f">HBB{values.ndim}I", 0, code, values.ndim, *values.shape) + values.tobytes()
    )


@pytest.fixture
def pixels(project):
    project.defaults |= {"valid": None, "valid_labels": None, "epochs": 1, "lr": 0.001}
    return np.random.default_rng(2).integers(100, size=(503, 8, 9))


def digest_with(project, values):
    np.save(project.folder / "train.npy", values)
    return project.train().digest


def test_type_byte_order_and_axis_order_change_nothing(project, pixels):
    expected = digest_with(project, pixels.astype("<f4"))
    for kind in (">f4", "<f8", ">f8", "<f2", "i1", ">i2", "<u2", "<i4", ">u4", ">i8", "<u8"):
        for order in "CF":
            assert digest_with(project, pixels.astype(kind, order=order)) == expected, kind


def test_bytes_are_scaled_in_every_container(project, pixels):
    expected = digest_with(project, pixels.astype("f4") / np.float32(255))
    assert digest_with(project, pixels.astype("u1")) == expected
    plain = idx(pixels.astype("u1"), 0x08)
    packed_npy = gzip.compress((project.folder / "train.npy").read_bytes())
    in_two_members = gzip.compress(plain[:999]) + gzip.compress(plain[999:])
    for contents in (plain, gzip.compress(plain), packed_npy, in_two_members):
        (project.folder / "no-suffix").write_bytes(contents)
        assert project.train(train="no-suffix").digest == expected


def test_every_idx_type(project, pixels):
    expected = digest_with(project, pixels.astype("f4"))
    for code, kind in ((0x09, "i1"), (0x0B, ">i2"), (0x0C, ">i4"), (0x0D, ">f4"), (0x0E, ">f8")):
        (project.folder / "train.idx").write_bytes(idx(pixels.astype(kind), code))
        assert project.train(train="train.idx").digest == expected, kind


def test_labels_may_be_floats_or_a_column(project):
    expected = project.train().digest
    labels = np.load(project.folder / "train-labels.npy")
    for variant in (labels.astype(float), labels.astype("u1")[:, None]):
        np.save(project.folder / "train-labels.npy", variant)
        assert project.train().digest == expected
