"""Files and flags as people really bring them give the result of clean ones, or a clear message."""

import gzip
import json
import time

import h5py
import numpy as np
import pytest

CONV = "conv(4,3) relu globalpool dense(outputs)"
TEXT = {"model": "embedding(8) flatten dense(outputs)", "train_labels": None}


@pytest.fixture
def plain(project):
    project.defaults |= {"valid": None, "valid_labels": None, "epochs": None, "steps": 12}
    project.x, project.y = (np.load(project.folder / f"train{n}.npy") for n in ("", "-labels"))
    return project


def save(project, name, values):
    np.save(project.folder / name, values)
    return name


def save_h5(project, values, **attributes):
    with h5py.File(project.folder / "x.h5", "w") as file:
        file.create_dataset("x", data=values).attrs.update(attributes)
    return "x.h5:/x"


def score(project, run, data):
    words = ["eval", run.folder / "latest.h5", "--data", data, "--labels", "train-labels.npy"]
    return project.call(*words, "--json")


def test_packed_netcdf_values_are_unpacked(plain):
    stored = np.round(plain.x * 256).astype("i2")
    clean = plain.train(train=save(plain, "clean.npy", stored / 256 + 3))
    run = plain.train(train=save_h5(plain, stored, scale_factor=[1 / 256], add_offset=3.0))
    assert run.digest == clean.digest and "scale_factor 0.00390625" in run.log
    raw = plain.train(
        train=save_h5(plain, stored, scale_factor=[1 / 256]), raw_values=True, lr=1e-6
    )
    assert raw.digest == plain.train(train=save(plain, "raw.npy", stored), lr=1e-6).digest
    pixels = np.clip(plain.x * 30 + 128, 0, 255).astype("u1")
    signed = plain.train(train=save_h5(plain, pixels.view("i1"), _Unsigned="true"))
    assert signed.digest == plain.train(train=save(plain, "clean.npy", pixels)).digest
    assert (
        "scaling_factor is not applied"
        in plain.train(train=save_h5(plain, stored / 256, scaling_factor=2.0)).log
    )


@pytest.mark.parametrize("name", ["_FillValue", "missing_value"])
def test_a_value_that_is_marked_as_missing_is_refused(plain, name):
    plain.train(train=save_h5(plain, plain.x, **{name: np.float32(-9999)}))
    plain.x[77, 1, 2] = -9999
    error = plain.attempt(train=save_h5(plain, plain.x, **{name: np.float32(-9999)})).error()
    assert "sample 77" in error and name in error


@pytest.mark.parametrize("compression", [None, "gzip"])
def test_chunks_that_were_never_written_are_refused(plain, compression):
    with h5py.File(plain.folder / "x.h5", "w") as file:
        made = file.create_dataset(
            "x", (503, 8, 9), "f4", chunks=(50, 4, 9), compression=compression
        )
        made[:300] = plain.x[:300]
    assert "10 of its 22 chunks were never written" in plain.attempt(train="x.h5").error()


def test_soft_links_are_followed_but_never_out_of_the_file(plain):
    with h5py.File(plain.folder / "x.h5", "w") as file:
        file["entry/detector/frames"] = plain.x
        file["entry/data"] = h5py.SoftLink("detector/frames")
        file["scan"] = h5py.SoftLink("/entry")
        file["loop"] = h5py.SoftLink("/loop")
        file["outside"] = h5py.ExternalLink("other.h5", "/x")
        file["sly"] = h5py.SoftLink("/outside")
    assert plain.train(train="x.h5:/scan/data").digest == plain.train().digest
    assert "circle" in plain.attempt(train="x.h5:/loop").error()
    assert "link to somewhere else" in plain.attempt(train="x.h5:/sly").error()


def test_one_hot_rows_are_classes(plain):
    rows = np.eye(5, dtype="f4")[plain.y]
    run = plain.train(train_labels=save(plain, "hot.npy", rows))
    assert run.digest == plain.train().digest and "one-hot rows of classes from 0 to 4" in run.log
    rows[9] = 0.2
    assert "label 9" in plain.attempt(train_labels=save(plain, "hot.npy", rows)).error()


def test_pixels_score_alike_in_any_type(plain):
    pixels = np.clip(plain.x * 30 + 128, 0, 255).astype("u1")
    names = [save(plain, f"{kind}.npy", pixels.astype(kind)) for kind in ("u1", "i8", "f4")]
    for trained in (names[1], names[0]):
        run = plain.train(train=trained, lr=1e-4)
        assert len({score(plain, run, name).stdout for name in names}) == 1
    scaled = save(plain, "scaled.npy", pixels / np.float32(255))
    assert score(plain, run, scaled).stdout == score(plain, run, names[0]).stdout
    assert "divided by 255" in score(plain, run, save(plain, "odd.npy", pixels + 0.5)).stderr


@pytest.mark.parametrize("shape", [(7, 9, 3), (8, 8, 1)])
def test_channels_first_images_are_the_same_images(plain, shape):
    last = np.random.default_rng(0).integers(0, 256, (503, *shape), "u1")
    save(plain, "first.npy", last.transpose(0, 3, 1, 2).copy())
    plain.defaults |= {"model": CONV, "flip": True, "crop": 6, "normalize": True}
    clean = plain.train(train=save(plain, "last.npy", last))
    run = plain.train(train="first.npy")
    assert run.digest == clean.digest and "channels first" in run.log
    assert (
        len({score(plain, r, n).stdout for r in (run, clean) for n in ("first.npy", "last.npy")})
        == 1
    )
    assert "the model takes" in plain.attempt(train="first.npy", channels="last").error()


@pytest.fixture
def tables(plain):
    plain.defaults |= {"train_labels": None, "target": "kind", "model": "dense(9) dense(outputs)"}
    plain.rows = [
        [f"{a:.3f}", f"{b:.3f}", str(k)]
        for (a, b), k in zip(plain.x[:, 0, :2], plain.y, strict=True)
    ]
    return plain


def write(project, header, rows, mark=",", name="t.csv"):
    lines = [*([header] if header else []), *(mark.join(map(str, row)) for row in rows)]
    (project.folder / name).write_text("\n".join(lines) + "\n")
    return name


def test_tables_as_pandas_r_and_numpy_write_them(tables):
    rows = tables.rows
    numbered = [[f'"{i + 1}"', *row] for i, row in enumerate(rows)]
    clean = tables.train(train=write(tables, "a,b,kind", rows)).digest
    for header, cells, mark in [
        ("Unnamed: 0,a,b,kind", numbered, ","),
        ("...1,a,b,kind", numbered, ","),
        ('"a" "b" "kind"', numbered, " "),
        ('"a"\t"b"\t"kind"', numbered, "\t"),
        ("a|b|kind", rows, "|"),
        ("  a   b\tkind ", rows, "  "),
        ("# made today\n# a b kind", [[f"{float(c):.18e}" for c in row] for row in rows], " "),
        ("# a,b,kind", rows, ","),
    ]:
        run = tables.train(train=write(tables, header, cells, mark))
        assert run.digest == clean and "numbers: " in run.log, header
    assert tables.train(train=write(tables, None, rows, " "), target=3).digest == clean


@pytest.mark.parametrize("mark", ["NA", "NaN", "<NA>", "#N/A"])
def test_a_missing_target_is_no_class(tables, mark):
    clean = tables.train(train=write(tables, "a,b,kind", tables.rows))
    tables.defaults["train"] = write(tables, "a,b,kind", [*tables.rows, [1, 2, mark]])
    assert "line 505" in tables.attempt().error()
    assert tables.train(missing="drop").digest == clean.digest
    run = tables.train(categorical="kind")
    assert "6 classes" in run.log
    assert tables.json("eval", run.folder / "latest.h5", "--data", "t.csv")["samples"] == 504


def test_large_numbers_keep_their_digits(tables):
    tables.defaults |= {"loss": "mse", "model": "dense(outputs)", "steps": 200, "lr": 0.1}
    small = [[i * 7 % 60, i * 7 % 60 + 5] for i in range(300)]
    clean = tables.train(train=write(tables, "start,kind", small))
    large = np.array(small) + 1_700_000_000
    run = tables.train(train=write(tables, "start,kind", large))
    assert run.losses == pytest.approx(clean.losses, rel=1e-2, abs=1e-6)
    printed = tables.call("predict", run.folder / "latest.h5", "--data", "t.csv").stdout.split()
    assert np.abs(np.array(printed[1:], float) - large[:, 1]).max() < 0.1


@pytest.mark.parametrize(
    "form",
    [
        "%Y-%m-%d %H:%M:%S",
        "%Y-%m-%dT%H:%M:%S.000Z",
        "%d.%m.%Y %H:%M",
        "%d/%m/%Y %H:%M",
        "%m/%d/%y %I:%M %p",
        "%d-%b-%Y %H:%M",
        "east",
    ],
)
def test_dates_are_points_in_time(tables, form):
    seconds = 1_704_067_200 + 36_000 * np.arange(503)

    def spell(moment):
        if form == "east":
            return time.strftime("%Y-%m-%d %H:%M:%S+02:00", time.gmtime(moment + 7200))
        return time.strftime(form, time.gmtime(moment))

    rows = [[spell(moment), *row] for moment, row in zip(seconds, tables.rows, strict=True)]
    run = tables.train(train=write(tables, "day,a,b,kind", rows))
    day = tables.json("inspect", run.folder / "latest.h5")["columns"]["features"][0]
    assert [day["mean"], day["deviation"]] == pytest.approx([seconds.mean(), seconds.std()], abs=1)
    assert "dates, as points in time: day" in run.log


def test_a_date_that_could_be_two_days_needs_a_flag(tables):
    rows = [[f"0{1 + i % 2}/03/2024", *row] for i, row in enumerate(tables.rows)]
    tables.defaults["train"] = write(tables, "day,a,b,kind", rows)
    assert "--dates day-first" in tables.attempt().error()
    assert "one-hot: day (2)" in tables.train(categorical="day").log
    for order, days in (("day-first", 1), ("month-first", 31)):
        model = tables.train(dates=order).folder / "latest.h5"
        day = tables.json("inspect", model)["columns"]["features"][0]
        assert day["deviation"] == pytest.approx(days * 86400 / 2, rel=1e-4)
        assert tables.call("predict", model, "--data", "t.csv").returncode == 0


def test_json_lines_give_their_text(plain):
    plain.defaults |= TEXT
    lines = [f'the "{noun}"\nsat down' for noun in ("cat", "café", "😀")] * 50
    (plain.folder / "t.txt").write_text("\n".join(lines))
    objects = "\r\n".join(json.dumps({"id": [i], "body": line}) for i, line in enumerate(lines))
    (plain.folder / "t.gz").write_bytes(gzip.compress(objects.encode()))
    assert "--text-field. That line has text in body" in plain.attempt(train="t.gz").error()
    run = plain.train(train="t.gz", text_field="body")
    assert run.digest == plain.train(train="t.txt").digest
    losses = [plain.json("eval", run.folder / "latest.h5", "--data", n) for n in ("t.gz", "t.txt")]
    assert losses[0] == losses[1]
    assert plain.train(train="t.gz", text_field="*").digest != run.digest
    (plain.folder / "cut.jsonl").write_text(objects[:-5])
    assert "line 150 is not a whole" in plain.attempt(train="cut.jsonl", text_field="body").error()
    (plain.folder / "all.json").write_text(f"[{objects}]")
    assert "one JSON array" in plain.attempt(train="all.json").error()


def test_token_files_of_nanogpt_and_llm_c(plain):
    plain.defaults |= TEXT | {"vocab_size": 1000}
    ids = np.random.default_rng(0).integers(1000, size=3000)
    clean = plain.train(train=save(plain, "ids.npy", ids)).digest
    file = plain.folder / "train.bin"
    for magic, version, kind in [(20240520, 1, "<u2"), (20240801, 7, "<u4")]:
        header = np.array([magic, version, len(ids)] + [0] * 253, "<i4")
        file.write_bytes(header.tobytes() + ids.astype(kind).tobytes())
        assert plain.train(train=file).digest == clean
    file.write_bytes(file.read_bytes()[:-4])
    assert "truncated" in plain.attempt(train=file).error()
    ids.astype("<u2").tofile(file)
    assert "--tokens ids" in plain.attempt(train=file).error()
    assert plain.train(train=file, tokens="ids").digest == clean
    ids.astype("<u4").tofile(file)
    assert "more than 16 bits" in plain.attempt(train=file, tokens="ids").error()
    file.write_text(" ".join(map(str, ids)))
    assert "is text" in plain.attempt(train=file, tokens="ids").error()


def test_the_command_line_wins_over_its_rival_in_a_file(plain):
    (plain.folder / "c.ini").write_text("epochs = 5\nvalid-split = 0.5\n")
    run = plain.train(config="c.ini", valid="valid.npy", valid_labels="valid-labels.npy")
    assert run.summary["steps"] == 12 and run.summary["valid"]["samples"] == 301
    assert "not both" in plain.attempt(epochs=2).error()


def test_other_tools_flags_point_to_ours(plain):
    for theirs, ours in [
        ("--learning-rate", "Did you mean --lr?"),
        ("--batch_size", "Did you mean --batch?"),
        ("--num_train_epochs", "Did you mean --epochs?"),
        ("--weight_decay", "Did you mean --weight-decay?"),
        ("--push-to-hub", "See --help."),
    ]:
        assert ours in plain.call("train", theirs, 1).stderr


def test_replace_last_resets_the_output_layer_or_says_why_not(plain):
    (plain.folder / "t.txt").write_text("a b c d e f g\n" * 50)
    tied = "embedding(8) layernorm dense(outputs, tied=true, bias=false)"
    for settings, cause in [
        ({"model": tied, "train": "t.txt", "train_labels": None}, "shares its weights"),
        ({"model": "flatten dense(outputs) batchnorm"}, "those of batchnorm_1"),
    ]:
        start = plain.train(**settings).folder / "latest.h5"
        assert cause in plain.attempt(init=start, replace_last=True, **settings).error()
    before = plain.train()
    after = plain.train(init=before.folder / "latest.h5", replace_last=True, stop_after=0).weights()
    changed = [name for name, old in before.weights().items() if (old != after[name]).any()]
    assert changed == ["dense_3/bias", "dense_3/weight"]


def test_what_does_not_belong_is_named_for_what_it_is(plain):
    for name, contents in {
        "cat.png": b"\x89PNG\r\n\x1a\n" + bytes(30),
        "photos/cats/1.jpg": b"\xff\xd8\xff\xe0" + bytes(30),
        "smol/config.json": b"{}",
        "smol/model.safetensors": b"\x08" + bytes(7) + b'{"a":{}}',
    }.items():
        (plain.folder / name).parent.mkdir(parents=True, exist_ok=True)
        (plain.folder / name).write_bytes(contents)
    plain.train(out="run")
    for name, what in [
        ("cat.png", "a picture"),
        ("photos", "a folder of pictures"),
        ("smol", "the folder of a Hugging Face model"),
        ("smol/model.safetensors", "a safetensors file"),
        ("run", "the folder of a run"),
    ]:
        are_samples = "picture" in what
        for flag in ("init", "model") if are_samples else ("train", "init", "model"):
            assert f"--{flag}: {name} is {what}" in plain.attempt(**{flag: name}).error()
        assert what in plain.call("inspect", name).stderr
        error = plain.call("predict", "run/latest.h5", "--data", name).stderr
        assert ("is a damaged" if are_samples else what) in error
