"""Runs a function on several ranks, which are joined by Gloo over loopback."""

import datetime
import multiprocessing
import os
import tempfile
import traceback
from pathlib import Path

import torch
import torch._dynamo  # Optimizers import it, which each rank would spend seconds on.
import torch.distributed as dist

os.environ["GLOO_SOCKET_IFNAME"] = "lo"


def on_ranks(count, work, *arguments, **settings):
    """Returns what `work(rank, ...)` returns on each rank, or None for one that ended itself."""

    def main(rank, folder):
        try:
            dist.init_process_group(
                "gloo", f"file://{folder}/store", datetime.timedelta(seconds=60), count, rank
            )
            torch.save(work(rank, *arguments, **settings), folder / str(rank))
        except Exception:  # noqa: BLE001  (The test reports it.)
            (folder / "failure").write_text(traceback.format_exc())

    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        fork = multiprocessing.get_context("fork")
        processes = [fork.Process(target=main, args=(rank, folder)) for rank in range(count)]
        for process in processes:
            process.start()
        try:
            for process in processes:
                process.join(90)
                assert process.exitcode == 0
        finally:
            for process in processes:
                process.kill()
        assert not (folder / "failure").exists(), (folder / "failure").read_text()
        files = [folder / str(rank) for rank in range(count)]
        return [torch.load(file, weights_only=True) if file.exists() else None for file in files]
