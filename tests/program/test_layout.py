import re

from launch import ROOT

MAY_INCLUDE = {
    "ops": {"ops"},
    "io": {"io", "ops"},
    "collectives": {"collectives", "ops"},
    "src": {"src", "collectives", "io", "ops"},
}
WRAPPED_IN = {
    r"mpi": ("collectives/world.cpp", "collectives/transports/"),
    r"hdf5": ("io/hdf5",),
    r"oneapi/|hwy/": ("ops/cpu/",),
    r"cuda|cublas|cudnn|nvtx": ("ops/cuda/", "collectives/transports/"),
    r"nccl": ("collectives/transports/",),
}


def includes(opening):
    found = [
        (path.relative_to(ROOT).as_posix(), name)
        for folder in MAY_INCLUDE
        for path in (ROOT / folder).rglob("*.*")
        for name in re.findall(rf'^#include {opening}(.+?)[">]', path.read_text(), re.MULTILINE)
    ]
    assert found
    return found


def test_includes_run_one_way():
    for file, name in includes('"'):
        assert name.split("/")[0] in MAY_INCLUDE[file.split("/")[0]], f"{file} includes {name}"


def test_libraries_stay_inside_their_wrappers():
    for file, name in includes("<"):
        for pattern, places in WRAPPED_IN.items():
            assert not re.match(pattern, name) or file.startswith(places), f"{file} includes {name}"
