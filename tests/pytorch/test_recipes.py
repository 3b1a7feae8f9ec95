"""The recipes of docs/pytorch.md, under torchrun."""

import os
import re
import subprocess
import sys

import pytest
from launch import ROOT, long

PAGE = (ROOT / "docs/pytorch.md").read_text()


@pytest.mark.parametrize(
    "name", ["plain_ddp", pytest.param("with_lightning", marks=long), "with_trainer"]
)
def test_a_recipe_compresses_and_resumes(name, tmp_path):
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    command += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    recipe = (ROOT / f"examples/pytorch/{name}.py").read_text()
    (shown,) = re.findall(rf"{name}\.py\).*?```python\n(.*?)```", PAGE, re.DOTALL)
    assert all(line.strip(" .") in recipe for line in shown.splitlines())

    def steps_after(steps):
        done = subprocess.run(
            [*command, ROOT / f"examples/pytorch/{name}.py", str(steps)],
            cwd=tmp_path,
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"},
            capture_output=True,
            text=True,
            check=False,
        )
        assert done.returncode == 0, done.stderr
        return [int(n) for n in re.search(r"step (\d+), (\d+) bytes sent", done.stdout).groups()]

    step, sent = steps_after(4)
    assert step == 4 and sent > 0
    assert steps_after(8) == [8, sent]
