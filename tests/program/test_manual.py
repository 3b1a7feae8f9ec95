"""What the README and the docs tell users to do, and what is installed for them."""

import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from launch import BUILD, ENVIRONMENT, PROGRAM, ROOT


def blocks(page, language=""):
    found = re.findall(
        r"^```(\w*)\n(.*?)^```$", (ROOT / page).read_text(), re.DOTALL | re.MULTILINE
    )
    return [text for kind, text in found if kind == language]


def shell(script, folder):
    settings = {
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
        "LOCKSTEP_BUILD": str(BUILD),
        "PATH": f"{BUILD}:{ENVIRONMENT['PATH']}",
    }
    done = subprocess.run(
        ["bash", "-ec", script],
        cwd=folder,
        env=ENVIRONMENT | settings,
        text=True,
        capture_output=True,
        check=False,
    )
    assert done.returncode == 0, done.stderr
    return done


def grey_png(pixels):
    header = b"IHDR" + struct.pack(">IIB4x", *pixels.shape[::-1], 8)
    data = b"IDAT" + zlib.compress(np.pad(pixels, ((0, 0), (1, 0))).tobytes())
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in (header, data, b"IEND")
    )


@pytest.fixture
def checkout(tmp_path):
    (tmp_path / "build").symlink_to(BUILD)
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    x = np.random.default_rng(1).integers(0, 256, (1200, 8, 8), np.uint8)
    y = x[:, 0, 0] // 64
    for name, values in {"x": x, "y": y, "test-x": x[:50], "test-y": y[:50]}.items():
        np.save(tmp_path / name, values)
    np.savez(tmp_path / "data", x=x, y=y)
    for number in range(20):
        path = tmp_path / f"photos/class-{y[number]}/{number}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(grey_png(x[number]))
    return tmp_path


def test_the_readme_s_transcript_is_what_its_commands_print(checkout):
    (transcript,) = blocks("README.md", "console")
    commands = re.findall(r"^\$ ((?:.*\\\n)*.*)", transcript, re.MULTILINE)
    printed = shell("exec 2>&1\n" + "\n".join(commands), checkout).stdout

    def shape(text):  # Figures differ between machines.
        return " ".join(re.sub(r"\b[0-9a-f]{32}\b|\d[\d.,]*(e[+-]\d+)?", "#", text).split())

    for line in transcript.splitlines():
        if not any(line.removeprefix("$ ") in command for command in commands) and line != "...":
            assert shape(line) in shape(printed)


def test_the_examples_of_training(checkout):
    (checkout / "my.ini").write_text(blocks("docs/training.md", "ini")[0])
    printed = {block: shell(block, checkout).stdout for block in blocks("docs/training.md")}
    (with_shards,) = (text for block, text in printed.items() if "--shards" in block)
    on_one_rank, on_two = re.findall(r"weights_digest (\w+)", with_shards)
    assert on_one_rank == on_two


def test_the_examples_of_data_and_of_checkpoints(checkout):
    *first, three_runs = blocks("docs/data.md")
    shell("".join(first + blocks("docs/checkpoints.md")), checkout)
    sums = shell(three_runs, checkout).stdout.splitlines()
    assert sums == [shell("cksum <runs/prices.csv", checkout).stdout.strip()] * 3
    (checkout / "snippet.py").write_text(blocks("docs/checkpoints.md", "python")[0])
    assert (
        "['area', 'age', 'rooms', 'district'] (7, 100)"
        in shell(f"{sys.executable} snippet.py", checkout).stdout
    )


def test_the_reference_lists_every_flag():
    assert shell("scripts/write-reference", ROOT).stdout == (ROOT / "docs/reference.md").read_text()


def test_links_and_flags_in_the_docs_exist():
    reference = (ROOT / "docs/reference.md").read_text()
    of_sbatch = {"--gpus-per-node", "--mem", "--gpus-per-task", "--ntasks-per-node", "--signal"}
    of_other_programs = {"--bind-to", *of_sbatch}
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for link in re.findall(r"\]\(([^)#]+)", page.read_text()):
            assert (page.parent / link).exists(), f"{page}: {link}"
        for flag in set(re.findall(r"`(--[a-z0-9-]+)", page.read_text())) - of_other_programs:
            assert re.search(rf"{flag}\s", reference), f"{page}: {flag}"


def test_an_installed_copy_trains_and_completes_its_flags(tmp_path):
    shell(f"cmake --install {BUILD} --prefix here", tmp_path)
    share = Path("here/share")
    assert (
        "finished"
        in shell(
            f"here/bin/lockstep train --config {share}/lockstep/examples/regression.ini --out run",
            tmp_path,
        ).stdout
    )
    assert "\\-\\-label\\-smoothing" in (tmp_path / share / "man/man1/lockstep.1").read_text()
    found = shell(
        f"unset LOCKSTEP; LOCKSTEP_LAUNCHER=srun; . {share}/lockstep/slurm/common.sh; realpath $LOCKSTEP",
        tmp_path,
    )
    assert found.stdout.strip() == str(tmp_path / "here/bin/lockstep")
    for typed, offered in {
        "qu": "quantize",
        "train --label": "--label-smoothing",
        "train --codec f": "fp32 fp16",
    }.items():
        words = f"COMP_WORDS=(lockstep {typed}); COMP_CWORD={len(typed.split())}"
        script = f'. {share}/bash-completion/completions/lockstep; {words}; _lockstep {PROGRAM}; echo "${{COMPREPLY[@]}}"'
        assert shell(script, tmp_path).stdout.strip() == offered
