"""liblockstep, as it is installed for a program in C."""

import ctypes
import re
import runpy
import subprocess

import numpy as np
import pytest
from launch import BUILD, ENVIRONMENT, ROOT, launcher

EXAMPLE = ROOT / "examples/allreduce"


@pytest.mark.parametrize(
    ("ranks", "script"),
    [
        (2, f"cmake -S {EXAMPLE} -B . -DCMAKE_PREFIX_PATH=$PWD/here && cmake --build ."),
        (
            3,
            (
                f"mpicc -std=c99 -Wall -Wextra -Werror -o allreduce {EXAMPLE}/allreduce.c -lm "
                "$(PKG_CONFIG_PATH=$(echo here/lib*/pkgconfig) pkg-config --cflags --libs lockstep) "
                "-Wl,-rpath,$(echo $PWD/here/lib*)"
            ),
        ),
    ],
    ids=["cmake", "pkg-config"],
)
def test_the_example_replaces_an_mpi_allreduce(ranks, script, tmp_path):
    install = f"cmake --install {BUILD} --prefix here"
    subprocess.run(["bash", "-ec", f"{install}; {script}"], cwd=tmp_path, check=True)
    printed = subprocess.check_output(
        [*launcher(ranks), tmp_path / "allreduce"], env=ENVIRONMENT, text=True
    )
    sent, projection = map(float, re.findall(r"\d[\d.]*", printed))
    one_bit_each_way = 2 * (ranks - 1) / ranks * 2**20 / 8
    assert one_bit_each_way <= sent < 1.15 * one_bit_each_way
    assert projection == pytest.approx(1, abs=0.02)


def test_it_shows_only_its_api_and_needs_no_mpi():
    file = BUILD / "liblockstep.so"
    shown = subprocess.check_output(["nm", "--dynamic", "--defined-only", file], text=True)
    header = (ROOT / "collectives/capi/lockstep.h").read_text()
    declared = re.findall(r"^\w[\w *]* (lockstep_\w+)\(", header, re.MULTILINE)
    assert sorted(re.findall(r" [A-Z] ([a-z_]\w+)", shown)) == sorted(declared)
    assert not re.search("mpi|hdf5|dnnl|torch|cudart", subprocess.getoutput(f"ldd {file}"))


def test_errors_are_statuses_with_a_message(capfd):
    api = runpy.run_path(str(BUILD / "python/lockstep/_library.py"))
    library, comm = api["library"], ctypes.c_void_p()
    refusing = api["AllToAll"](lambda *_: 7)

    def cause(status):
        return status, library.lockstep_last_error().decode()

    def reduce(codec):
        values = np.ones(5000, np.float32)
        tensor = api["Tensor"](values.ctypes.data, values.size, codec, 0)
        return cause(library.lockstep_allreduce(comm, tensor, 1, None))

    wrong = api["Group"](2, 2, refusing)
    assert cause(library.lockstep_create(wrong, -1, comm)) == (2, "a group of 2 has no rank 2.")
    assert reduce(0) == (2, "the communicator is null.")
    assert library.lockstep_create(api["Group"](0, 2, refusing), 99, comm) != 0
    assert library.lockstep_create(api["Group"](0, 2, refusing), -1, comm) == 0
    assert reduce(6) == (2, "there is no codec 6.")
    assert reduce(5) == (1, "on rank 0 of 2, the exchange failed with code 7.")
    assert reduce(5) == (1, "an earlier call of this communicator has failed.")
    library.lockstep_destroy(comm)
    assert capfd.readouterr() == ("", "")
