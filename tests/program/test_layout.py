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
    {"diagnose", "supervise"},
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


def files_with(pattern, *folders):
    found = {file for file, _ in matches(pattern, *folders)}
    assert found, f"nothing matches {pattern}, so it checks nothing"
    return found


def test_the_loop_and_the_saver_know_neither_local_steps_nor_codecs():
    pattern = r"(?i:vote)|Codec|LocalStepSettings|exchange\.local|are_taken|max_request_delay\(\) *[<>=!]|worker_states\(\)\."
    assert not files_with(pattern, "src") & {"src/train/loop.cpp", "src/checkpoint/saver.cpp"}


def test_the_reducer_the_optimizer_and_the_outer_loop_do_not_hold_each_other():
    assert not any("src/sync" in file for file in files_with(r"\bOptimizer\b(?!\w)", "src"))
    assert {f for f in files_with(r"\bReducer\b", "src") if "/sync/" in f} == {
        "src/sync/reducer.h",
        "src/sync/reducer.cpp",
    }
    assert {f for f in files_with(r"\bOuterLoop\b", "src") if "/sync/" in f} == {
        "src/sync/outer_loop.h",
        "src/sync/outer_loop.cpp",
    }


def test_only_the_resolver_merges_settings():
    assert files_with(r"\.offer\(", "src") == {"src/train/resolve.cpp"}
    assert files_with(r"(?<!const )TrainSettings&", "src") == {
        "src/train/flags.cpp",
        "src/train/resolve.cpp",
    }


def test_only_the_door_knows_earlier_formats():
    door = {"src/checkpoint/open.cpp"}
    assert files_with(r"as_stored|[Ff]ormat [12]\b", *MAY_INCLUDE) == door
    assert files_with(r"io::read_checkpoint|format_version *[<>=!]", "src") == door


def test_only_the_start_and_end_of_a_job_call_mpi():
    assert files_with(r"\bMPI_\w+\(", "src") == {"src/job/job.cpp"}
