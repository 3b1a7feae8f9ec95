#!/usr/bin/env python3
"""Turns a folder with one subfolder of images for each class into files that Lockstep reads.

It writes OUT-images.npy, OUT-labels.npy and OUT-classes.txt, and needs numpy and pillow.
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps


def visible(paths: list[Path]) -> list[Path]:
    return sorted(path for path in paths if not path.name.startswith("."))


def square(path: Path, size: int) -> np.ndarray:
    try:
        with Image.open(path) as image:
            upright = ImageOps.exif_transpose(image)
            if upright.mode.startswith("I;16"):  # Converting would clip it to white.
                upright = Image.fromarray((np.asarray(upright) >> 8).astype(np.uint8))
            return np.asarray(ImageOps.fit(upright.convert("RGB"), (size, size)))
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        sys.exit(f"cannot read {path}: {error}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("out", type=Path, help="the start of the files' names")
    parser.add_argument("--size", type=int, default=256, help="the side of the central square")
    parser.add_argument("--classes", type=Path, help="number the classes as this earlier list does")
    flags = parser.parse_args()

    folders = visible([path for path in flags.folder.glob("*") if path.is_dir()])
    classes = (
        flags.classes.read_text().splitlines()
        if flags.classes
        else [folder.name for folder in folders]
    )
    if unknown := [folder.name for folder in folders if folder.name not in classes]:
        sys.exit(f"{flags.classes} has no class {unknown[0]}.")
    kinds = Image.registered_extensions()
    samples = [
        (path, number)
        for number, name in enumerate(classes)
        for path in visible(list((flags.folder / name).rglob("*")))
        if path.suffix.lower() in kinds
    ]
    if not samples:
        sys.exit(f"{flags.folder} has no subfolders with images.")

    flags.out.parent.mkdir(parents=True, exist_ok=True)
    partial = Path(f"{flags.out}-images.partial")
    images = np.lib.format.open_memmap(
        partial, "w+", np.uint8, (len(samples), flags.size, flags.size, 3)
    )
    try:
        with ThreadPoolExecutor() as pool:
            for start in range(0, len(samples), 1024):
                paths = [path for path, _ in samples[start : start + 1024]]
                images[start : start + 1024] = list(
                    pool.map(square, paths, [flags.size] * len(paths))
                )
        images.flush()
        partial.replace(f"{flags.out}-images.npy")
    finally:
        partial.unlink(missing_ok=True)
    np.save(f"{flags.out}-labels.npy", np.array([label for _, label in samples], np.int32))
    Path(f"{flags.out}-classes.txt").write_text("".join(f"{name}\n" for name in classes))
    print(f"{len(samples):,} images of {len(classes):,} classes")


if __name__ == "__main__":
    main()
