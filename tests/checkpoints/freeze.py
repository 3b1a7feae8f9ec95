"""Writes an archive of small paused runs in the built program's format."""

import json
import shutil
import tarfile
import tempfile
from pathlib import Path

import numpy as np
from launch import Project
from PIL import Image
from test_compatibility import observe

TEXT = "train = ../text.txt\ncontext = 8\n"
LLAMA = (
    "model = embedding(8) repeat(2){residual{rmsnorm attention(2,kv_heads=1,bias=false,rope=100)} "
    "residual{rmsnorm swiglu(12)}} rmsnorm dense(outputs,bias=false,tied=true)\n"
)
ADAMW = "optimizer = adamw\nepsilon = 1e-4\n"
CONFIGS = {
    "llama": TEXT
    + LLAMA
    + ADAMW
    + "tokens = bytes\nschedule = wsd\nvalid-split = 0.2\nvalid-every = 2",
    "frozen": TEXT + ADAMW + "init = ../imported/latest.h5\nfreeze = embedding,residual_[1-2]",
    # Step 4 lies inside a round, and an average is under way.
    "local": TEXT + LLAMA + "optimizer = muon\nepsilon = 1e-4\nshards = 2\ncodec = fp32\n"
    "sync-every = 3\nsync-delay = 2",
    "dates": "train = ../dated.csv\ntarget = sales\nloss = mse\nmodel = dense(5) tanh dense(outputs)",
    "pictures": "train = ../photos\ncrop = 6\nrandom-resized-crop = true\nflip = true\n"
    "class-weights = balanced\nmomentum = 0.9\nmodel = zeropad(1,0,1,0) "
    "residual{conv(4,3,stride=2) batchnorm shortcut{conv(4,1,stride=2)}} globalpool dense(outputs)",
}


def write_data(folder: Path) -> None:
    random = np.random.default_rng(0)
    (folder / "text.txt").write_text("one two three four five six\nseven two one\n" * 24)
    rows = [f"2021-{1 + i % 12:02}-{1 + i:02},{i % 3},{random.normal(i):.3f}\n" for i in range(20)]
    (folder / "dated.csv").write_text("day,shop,sales\n" + "".join(rows))
    for number in range(14):
        path = folder / "photos" / ("cat" if number % 3 else "dog") / f"{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (9, 8, 3), np.uint8)).save(path)


def run(project: Project, *words: object) -> None:
    result = project.call(*words)
    assert result.returncode == 0, result.stderr


def import_the_llama(project: Project) -> None:
    (project.folder / "imported").mkdir()
    run(project, "export", "llama/latest.h5", "--format=huggingface", "--dtype=bf16", "--out=hub")
    run(project, "import", "hub", "--out", "imported/latest.h5")
    shutil.rmtree(project.folder / "hub")


def freeze(folder: Path) -> int:
    project = Project(folder)
    write_data(folder)
    for name, config in CONFIGS.items():
        (folder / name).mkdir()
        (folder / name / "run.ini").write_text(f"{config}\nbatch = 6\nsteps = 8\nlr = 0.02\n")
        run(project, "train", "--config", f"{name}/run.ini", "--stop-after", 4, "--out", name)
        if name == "llama":
            import_the_llama(project)
    for name in [*CONFIGS, "imported"]:
        (folder / name / "expected.json").write_text(json.dumps(observe(project, name)))
    return int(project.json("inspect", "llama/latest.h5")["format_version"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        version = freeze(Path(scratch))
        with tarfile.open(Path(__file__).with_name(f"format-{version}.tar.xz"), "x:xz") as out:
            out.add(scratch, ".")
