"""Reading a folder of pictures, beside torchvision's ImageFolder, on all cores."""

import io
import json
import os
import statistics
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from measure import PROGRAM, output_of
from PIL import Image
from torchvision import datasets
from torchvision.io import decode_image
from torchvision.transforms import v2

COUNT = 2048
BATCH = 64
CORES = len(os.sched_getaffinity(0))


def write_folder(folder: Path, ending: str, size: tuple[int, int]) -> None:
    """Noise at several scales, which compresses about as a photograph does."""
    random = np.random.default_rng(0)
    for kind in range(16):
        layers = [
            np.array(
                Image.fromarray(random.integers(0, 256, (side, side, 3), np.uint8)).resize(size)
            )
            for side in (4, 20, 100, 400)
        ]
        encoded = io.BytesIO()
        Image.fromarray(np.mean(layers, 0).astype(np.uint8)).save(encoded, ending, quality=90)
        (folder / str(kind)).mkdir()
        for number in range(COUNT // 16):
            (folder / f"{kind}/{number}.{ending}").write_bytes(encoded.getvalue())


def ours(folder: Path) -> float:
    """It also trains a model that costs next to nothing."""
    with tempfile.TemporaryDirectory() as out:
        output_of(
            *[PROGRAM, "train", "--train", str(folder), "--crop", "224", "--random-resized-crop"],
            *["--flip", "--model", "conv(1, 1, stride=32) flatten dense(outputs)", "--epochs", "1"],
            *["--batch", str(BATCH), "--device", "cpu", "--out", out],
        )
        lines = Path(out, "metrics.jsonl").read_text().splitlines()
    seconds = [json.loads(line)["seconds"] for line in lines]
    return 24 * BATCH / (seconds[27] - seconds[3])


def theirs(folder: Path) -> float:
    """Whichever decoder is faster. Its workers only deliver bytes, as for a GPU."""
    crop = [v2.RandomResizedCrop(224), v2.RandomHorizontalFlip()]
    rates = []
    for data in (
        datasets.ImageFolder(folder, v2.Compose([*crop, v2.PILToTensor()])),
        datasets.ImageFolder(folder, v2.Compose(crop), loader=decode_image),
    ):
        batches = torch.utils.data.DataLoader(data, BATCH, shuffle=True, num_workers=CORES)
        times = [time.perf_counter() for _ in batches]
        rates.append(24 * BATCH / (times[27] - times[3]))
    return max(rates)


def rows() -> Iterator[list[str]]:
    for ending, size in (("jpeg", (500, 375)), ("png", (320, 240))):
        with tempfile.TemporaryDirectory() as name:
            write_folder(Path(name), ending, size)
            turns = [(theirs(Path(name)), ours(Path(name))) for _ in range(3)]
        peer, own = (statistics.median(each) for each in zip(*turns, strict=True))
        yield [
            f"{ending.upper()}, {size[0]} × {size[1]}",
            f"{peer:.0f}",
            f"{own:.0f}",
            f"**{own / peer:.2f}x**",
        ]
