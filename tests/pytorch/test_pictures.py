"""Folders of pictures, against Pillow."""

import csv
import io
import shutil
import struct
import zlib

import h5py
import numpy as np
import pytest
from launch import BUILD, Project
from PIL import Image, ImageOps

SIZE = (20, 28)


def photo(seed, width=61, height=45):
    coarse = np.random.default_rng(seed).integers(0, 256, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.BICUBIC)


def save(picture, path, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    picture.save(path, **options)


@pytest.fixture
def project(tmp_path):
    """Each class has one strong channel."""
    for number in range(45):
        pixels = np.array(photo(number, 30 + 3 * number, 90 - number)) // 2
        pixels[..., number % 3] += 120
        name = (
            f"photos/{['red', 'grün', '=blue'][number % 3]}/{number}.{['jpg', 'PNG'][number % 2]}"
        )
        save(Image.fromarray(pixels), tmp_path / name)
    project = Project(tmp_path)
    project.defaults = {"train": "photos", "crop": 16, "device": "cpu", "batch": 9, "lr": 0.3}
    project.defaults |= {"model": "conv(4, 3) relu globalpool dense(outputs)", "epochs": 6}
    return project


def interlaced_png(pixels):
    """Pillow reads these, but cannot write them."""
    adam7 = [(0, 8, 0, 8), (0, 8, 4, 8), (4, 8, 0, 4), (0, 4, 2, 4), (2, 4, 0, 2), (0, 2, 1, 2)]
    passes = [pixels[y::down, x::across] for y, down, x, across in [*adam7, (1, 2, 0, 1)]]
    chunks = [
        b"IHDR" + struct.pack(">II5B", *pixels.shape[1::-1], 8, 2, 0, 0, 1),
        b"IDAT" + zlib.compress(b"".join(b"\0" + row.tobytes() for rows in passes for row in rows)),
        b"IEND",
    ]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk))
        for chunk in chunks
    )


def as_the_model_sees(project, folder, *flags, channels=3):
    """Predicts with a model whose output is its input."""
    count = channels * SIZE[0] * SIZE[1]
    with h5py.File(project.folder / "same.weights.h5", "w") as file:
        file["layers/dense/vars/0"] = np.eye(count, dtype=np.float32)
    model = ["--model", "flatten dense(outputs, bias=false)", "--loss", "mse"]
    for words in (
        [
            "import",
            "same.weights.h5",
            *model,
            "--input-shape",
            f"20x28x{channels}",
            "--out",
            "same.h5",
        ],
        ["predict", "same.h5", "--data", folder, "--out", "seen.h5", *flags],
    ):
        result = project.call(*words)
        assert result.returncode == 0, result.stderr
    with h5py.File(project.folder / "seen.h5") as file:
        assert list(file["kept_names"].asstr()) == ["file"]
        pixels = file["values"][()].reshape(-1, *SIZE, channels)
        return dict(zip(file["kept_0"].asstr(), pixels, strict=True))


def test_every_kind_of_picture_is_read_as_pillow_reads_it(project):
    folder, picture = project.folder / "kinds", photo(1)
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA"):
        save(picture.convert(mode), folder / f"{mode}.png")
    for mode in ("L", "RGB", "CMYK"):
        save(picture.convert(mode), folder / f"deeper/{mode}.JPEG")
    save(picture, folder / "progressive.Jpg", progressive=True, subsampling=0)
    for kind in ("PNG", "WEBP", "TIFF", "BMP", "GIF"):
        save(picture, folder / f"really-{kind}.jpg", format=kind)
    for ending in ("webp", "bmp", "gif", "ppm", "tga", "pcx"):
        save(picture, folder / f"other.{ending}")
    for mode in ("1", "L", "LA", "P", "RGB", "RGBA", "CMYK"):
        for how in ("raw", "tiff_lzw"):
            save(picture.convert(mode), folder / f"{mode}-{how}.tif", compression=how)
    save(picture, folder / "jpeg.tiff", compression="jpeg")
    save(picture, folder / "no-ending.1", format="PNG")
    save(picture.quantize(16), folder / "four-bits.png", bits=4, transparency=3)
    save(Image.fromarray(np.array(picture.convert("L")).astype(np.uint16) * 257), folder / "16.png")
    (folder / "interlaced.png").write_bytes(interlaced_png(np.array(picture)))
    for name, sides in {"tiny": (3, 2), "large": (1500, 900), "tall": (9, 400)}.items():
        save(photo(2, *sides), folder / f"{name}.png")
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x112] = orientation
        for ending in ("jpg", "png"):
            save(picture, folder / f"turned-{orientation}.{ending}", exif=exif)
    plain = (folder / "deeper/RGB.JPEG").read_bytes()
    (folder / "padded.jpg").write_bytes(plain.replace(b"\xff\xda", b"\0\0\xff\xda") + b"more")
    names = {str(path.relative_to(folder)) for path in folder.rglob("*.*")}
    for stray in (".DS_Store", "._RGB.png", "Thumbs.db", "notes.txt"):
        (folder / stray).write_text("no picture")
    seen = as_the_model_sees(project, "kinds", "--transparency", "drop")
    assert set(seen) == names
    for name, ours in seen.items():
        theirs = ImageOps.exif_transpose(Image.open(folder / name.replace("16.png", "L.png")))
        theirs = ImageOps.fit(theirs.convert("RGBA").convert("RGB"), SIZE[::-1], Image.BILINEAR)
        assert np.abs(ours - np.array(theirs)).max() <= 2.01, name


def test_a_folder_trains_to_the_same_bits_and_predicts_with_names(project):
    project.defaults |= {"random_resized_crop": True, "flip": True, "normalize": True}
    project.defaults |= {"shards": 2, "valid_split": 0.2}
    (project.folder / "photos/red/labels.txt").write_text("stray")
    run = project.train(threads=1)
    assert run.summary["valid"]["accuracy"] == 1 and "left out 1 other file" in run.log
    project.train(2, out="run", threads=3, stop_after=5)
    assert project.train(2, out="run", threads=2).digest == run.digest
    assert project.train(random_resized_crop=None).digest != run.digest
    assert (
        project.call("predict", "run/latest.h5", "--data", "photos", "--out", "p.csv").returncode
        == 0
    )
    rows = list(csv.DictReader((project.folder / "p.csv").open(encoding="utf-8-sig")))
    assert len(rows) == 45 and all(row["file"].startswith(row["class"] + "/") for row in rows)
    assert {row["class"] for row in rows} == {"red", "grün", "'=blue"}
    (project.folder / "photos/red").rename(project.folder / "red")
    scores = project.json("eval", "run/latest.h5", "--data", "photos", ranks=2)
    assert scores["confusion"] == [[15, 0, 0], [0, 15, 0], [0, 0, 0]]
    assert "red/" not in (
        one := project.call("predict", "run/latest.h5", "--data", "red/0.jpg").stdout
    )
    assert one.splitlines()[1].startswith("0.jpg,red,")
    (project.folder / "red").rename(project.folder / "photos/pink")
    assert 'no class "pink"' in project.call("eval", "run/latest.h5", "--data", "photos").stderr
    assert "--train holds other data" in project.attempt(out="run").error()


def test_a_gpu_gets_the_same_pixels(project):
    project.defaults |= {"steps": 2, "epochs": None, "normalize": True, "class_weights": "1,2,3"}
    project.defaults["model"] = "zeropad(1, 0, 2, 0) " + project.defaults["model"]
    on_cpu = project.train()
    project.program = BUILD / "tests/gpu/lockstep_simulated"
    if not project.program.exists():
        pytest.skip("the build has no simulated GPU")
    assert project.train(device="cuda").losses == pytest.approx(on_cpu.losses, abs=1e-4)


def test_damaged_and_huge_pictures_are_all_named(project):
    whole = io.BytesIO()
    photo(1, 200, 200).save(whole, "JPEG")
    png = (project.folder / "photos/red/3.PNG").read_bytes()
    header = b"IHDR" + struct.pack(">II", 60000, 60000) + png[24:29]
    faults = {
        "cut.jpg": (whole.getvalue()[:1500], "is a damaged JPEG"),
        "cut.png": (png[:-200], "is a damaged PNG"),
        "empty.jpg": (b"", "is empty"),
        "page.jpg": (b"<html>404</html>", "is no picture"),
        "huge.png": (
            png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:],
            "has 60,000 by 60,000 pixels",
        ),
    }
    for name, (contents, _) in faults.items():
        (project.folder / "photos/red" / name).write_bytes(contents)
    error = project.attempt(2).error()
    assert all(f"photos/red/{name} {cause}" in error for name, (_, cause) in faults.items()), error


def test_what_does_not_fit_a_folder_is_refused(project):
    assert "differ in size" in project.attempt(crop=None).error()
    assert "subfolders name the classes" in project.attempt(target="x").error()
    assert "in subfolders" in project.attempt(train="photos/red").error()
    assert "--loss softmax" in project.attempt(loss="mse").error()
    (project.folder / "photos/red/loop").symlink_to("..")
    assert "circle" in project.attempt().error()


@pytest.mark.parametrize("ending", ["png", "tif"])
def test_sixteen_bits_all_arrive(project, ending):
    pixels = np.random.default_rng(0).integers(1 << 16, size=SIZE, dtype=np.uint16)
    save(Image.fromarray(pixels), project.folder / f"deep/a.{ending}")
    (seen,) = as_the_model_sees(project, "deep", channels=1).values()
    assert (np.round(257 * seen[..., 0]) == pixels).all()


@pytest.mark.parametrize("ending", ["png", "tif", "webp"])
def test_transparency_is_kept_or_put_on_a_ground(project, ending):
    picture = Image.fromarray(np.random.default_rng(0).integers(1, 256, (*SIZE, 4), np.uint8))
    save(picture, project.folder / f"clear/a.{ending}", lossless=True)
    (seen,) = as_the_model_sees(project, "clear", channels=4).values()
    assert (seen == np.array(picture)).all()
    for ground in ("white", "black"):
        (seen,) = as_the_model_sees(project, "clear", "--transparency", ground).values()
        theirs = Image.alpha_composite(Image.new("RGBA", picture.size, ground), picture)
        assert np.abs(seen - np.array(theirs)[..., :3]).max() <= 1
    assert "--transparency" in project.call("predict", "same.h5", "--data", "clear").stderr


@pytest.mark.parametrize("folder", ["photos", "valid"])
def test_a_picture_that_vanishes_costs_no_step(project, folder):
    shutil.copytree(project.folder / "photos", project.folder / "valid")
    project.defaults |= {"valid": "valid", "epochs": 40, "valid_every": 7}
    whole = project.train(2)
    process, _ = project.begin(2)
    (project.folder / folder / "red/0.jpg").rename(project.folder / "away")
    stopped = project.end(process)
    assert f"Step {len(stopped.metrics)} is saved" in stopped.error()
    (project.folder / "away").rename(project.folder / folder / "red/0.jpg")
    run = project.train(2, out="run")
    assert run.losses == whole.losses
    assert (run.digest, run.summary["best"]) == (whole.digest, whole.summary["best"])
