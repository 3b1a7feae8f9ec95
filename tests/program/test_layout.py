import re

from launch import ROOT

MAY_INCLUDE = {
    "ops": {"ops"},
    "io": {"io", "ops"},
    "collectives": {"collectives", "ops"},
    "src": {"src", "collectives", "io", "ops"},
}
# The rooms of src/, from the bottom up. Each may include only itself and the floors below its own.
FLOORS = [
    {"job"},
    {"model"},
    {"data", "optim"},
    {"sync"},
    {"checkpoint"},
    {"monitor"},
    {"infer", "convert"},
    {"train"},
    {"diagnose"},
    {"commands"},
    {"main.cpp"},
]
WRAPPED_IN = {
    r"mpi": ("collectives/transports/mpi.", "collectives/capi/lockstep_mpi.h"),
    r"hdf5": ("io/hdf5",),
    r"oneapi/|hwy/": ("ops/cpu/",),
    r"cuda|cublas|cudnn|nvtx": ("ops/cuda/", "collectives/transports/"),
    r"nccl": ("collectives/transports/",),
}


def matches(pattern, *folders):
    return [
        (path.relative_to(ROOT).as_posix(), found)
        for folder in folders
        for path in (ROOT / folder).rglob("*.*")
        if path.suffix not in (".md", ".txt", ".in")
        for found in re.findall(pattern, path.read_text(), re.MULTILINE)
    ]


def includes(opening):
    found = matches(rf'^#include {opening}(.+?)[">]', *MAY_INCLUDE)
    assert found
    return found


def test_includes_run_one_way():
    for file, name in includes('"'):
        if name == "lockstep.h":  # Installed headers lie side by side.
            continue
        assert name.split("/")[0] in MAY_INCLUDE[file.split("/")[0]], f"{file} includes {name}"


def test_each_room_includes_only_those_below_it():
    floor = {room: number for number, rooms in enumerate(FLOORS) for room in rooms}
    rooms = {path.relative_to(ROOT).parts[1] for path in (ROOT / "src").rglob("*.*")}
    assert rooms == {*floor, "CMakeLists.txt"}
    for file, name in matches(r'^#include "(src/.+)"', "src"):
        own, other = file.split("/")[1], name.split("/")[1]
        assert own == other or floor[other] < floor[own], f"{file} includes {name}"


def test_libraries_stay_inside_their_wrappers():
    for file, name in includes("<"):
        for pattern, places in WRAPPED_IN.items():
            assert not re.match(pattern, name) or file.startswith(places), f"{file} includes {name}"


def test_only_the_program_ends_the_process_prints_or_owns_mpi():
    pattern = r"\b(?:_?[eE]xit|abort|terminate|MPI_Abort|MPI_Init\w*|MPI_Finalize|print|f?puts)\("
    assert matches(pattern, "src") and not matches(pattern, "collectives", "io", "ops")


def test_the_collectives_name_no_flag():
    pattern = r'"[^"\n]*--[a-z]'
    assert matches(pattern, "src") and not matches(pattern, "collectives", "ops/base")


def test_the_loop_knows_no_sync_by_name():
    pattern = r"(?i)vote|SumSync"
    assert matches(pattern, "src/sync")
    assert not matches(pattern, "src/train", "src/checkpoint", "src/optim")
