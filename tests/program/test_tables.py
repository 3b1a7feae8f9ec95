import csv
import gzip
import io
import re

import numpy as np
import pytest
from launch import ROOT

HEADER = ["Größe", "age", "town", "kind"]
RANDOM = np.random.default_rng(0)
ROWS = [
    [round(float(size), 2), int(age), str(town), "flat" if size < 60 else "château"]
    for size, age, town in zip(
        RANDOM.uniform(20, 110, 90),
        RANDOM.integers(-5, 80, 90),
        RANDOM.choice(["Köln", 'Le "Havre"', "Rome, west; 2"], 90),
        strict=True,
    )
]


def saved(rows=(HEADER, *ROWS), comma=False, **dialect):
    text = io.StringIO()
    cells = [
        [str(c).replace(".", ",") if comma and isinstance(c, float) else c for c in row]
        for row in rows
    ]
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(cells)
    return text.getvalue()


def with_cell(row, column, value):
    rows = [list(each) for each in (HEADER, *ROWS)]
    rows[row][column] = value
    return saved(rows)


WAYS = {
    "crlf": saved(lineterminator="\r\n"),
    "cr": saved(lineterminator="\r"),
    "no last line end": saved().rstrip(),
    "semicolons": saved(delimiter=";"),
    "tabs": saved(delimiter="\t"),
    "decimal commas": saved(comma=True, delimiter=";"),
    "quoted decimal commas": saved(comma=True),
    "all quoted": saved(quoting=csv.QUOTE_ALL),
    "mark": saved(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "utf-16": saved(delimiter="\t", lineterminator="\r\n").encode("utf-16"),
    "german excel": saved(comma=True, delimiter=";", lineterminator="\r\n").encode("utf-8-sig"),
    "blank rows": "\n\n" + saved().replace("\n", "\n,,,\n\n", 5) + " \n",
    "title": "Houses, by kind\nas of May\n\n" + saved(),
    "padded title": "kind;;;\n;;;\n" + saved(delimiter=";"),
    "sep line": "sep=;\n" + saved(delimiter=";"),
    "spaces": saved([[f" {cell} " for cell in row] for row in (HEADER, *ROWS)]),
    "upper case": saved([["GRÖßE", "Age", "TOWN", "KIND"], *ROWS]),
    "trailing delimiter": saved().replace("\n", ",\n"),
    "pandas index": saved([["", *HEADER], *([i, *row] for i, row in enumerate(ROWS))]),
    "exponents": saved([HEADER, *([f"{a:.6E}", f"{b:+}", c, d] for a, b, c, d in ROWS)]),
    "gzip": gzip.compress(saved().encode("utf-16")),
}


@pytest.fixture
def table(project):
    project.defaults = {
        "train": "t.csv",
        "target": " Kind",
        "model": "dense(8) tanh dense(outputs)",
        "device": "cpu",
    }
    project.defaults |= {"batch": 16, "epochs": 2, "lr": 0.3}

    def write(contents, name="t.csv"):
        (project.folder / name).write_bytes(
            contents if isinstance(contents, bytes) else contents.encode()
        )
        return project

    return write


def test_every_way_of_saving_trains_to_the_same_digest(table):
    clean = table(saved()).train()
    assert "numbers: Größe, age" in clean.log and "one-hot: town (3)" in clean.log
    assert {way: table(text).train().digest for way, text in WAYS.items()} == dict.fromkeys(
        WAYS, clean.digest
    )
    assert table(saved(ROWS)).train(target=4).digest == clean.digest


def test_it_equals_training_on_the_arrays_that_numpy_makes_of_it(table):
    project = table(saved())
    numbers = np.array([row[:2] for row in ROWS], np.float32).astype(float)
    towns = [[row[2] == town for town in sorted({row[2] for row in ROWS})] for row in ROWS]
    np.save(
        project.folder / "x.npy", np.hstack([(numbers - numbers.mean(0)) / numbers.std(0), towns])
    )
    np.save(project.folder / "y.npy", [int(row[3] == "flat") for row in ROWS])
    arrays = project.train(train="x.npy", train_labels="y.npy", target=None)
    assert project.train().losses == pytest.approx(arrays.losses, rel=1e-5)


@pytest.mark.parametrize(
    ("contents", "settings", "cause"),
    [
        (with_cell(7, 1, ""), {}, 'line 8, column "age": the cell is empty'),
        (with_cell(7, 1, "NA"), {}, 'line 8, column "age": "NA" marks a missing value'),
        (with_cell(7, 3, ""), {"missing": "fill"}, 'line 8, column "kind"'),
        (with_cell(9, 0, "12,5 k"), {}, 'line 10, column "Größe": "12,5 k" is not a number'),
        (with_cell(9, 0, "12,5"), {}, "not a number with a decimal point"),
        (with_cell(9, 0, "1e39"), {}, "too large"),
        (with_cell(0, 1, "kind"), {"target": "kind"}, "several columns"),
        (saved() + "1,2\n", {}, "line 92 has 2 cells"),
        (saved() + '1,2,"Rome\n', {}, "line 92: a quote is never closed"),
        (saved([HEADER[1:], *ROWS]), {}, "line 1 has 3 cells"),
        (saved().encode() + saved(ROWS).encode("cp1252"), {}, "see line 92. Give its --encoding"),
        (saved([HEADER]), {}, "no rows"),
        (saved(ROWS), {}, "no header"),
        (saved(), {"target": "knid"}, 'Did you mean "kind"'),
        (saved(), {"target": "größe"}, "--loss mse"),
        (saved(), {"target": None}, "--target"),
        (
            saved([["id", *HEADER], *([f"n{i}", *row] for i, row in enumerate(ROWS))]),
            {"categorical": "id"},
            "--ignore",
        ),
        ("a;kind\n1,250;x\n2,500;y\n", {}, "thousands separator"),
        ("a,kind\n$1,x\n$2,y\n", {}, '"$1" is not a number'),
        ("0,1,2\n5,6,0\n7,8,1\n", {"target": 3}, "--header"),
        ("a,b;c\nd,e;f\n", {"target": 2}, "--delimiter"),
        (b"PK\3\4\0\0", {}, "save the sheet as CSV"),
        (b"a,kind\n" + b"1," * 300_000, {}, "limit of 262,144 columns"),
        (gzip.compress(b"a,kind\n" + b"1,x\n" * 10_000_000), {}, "compression bomb"),
    ],
    ids=range(24),
)
def test_a_refusal_names_the_cause(table, contents, settings, cause):
    assert cause in table(contents).attempt(**settings).error()


def test_a_category_typed_in_two_ways_is_pointed_out(table):
    assert '"town" has both "KÖLN." and "Köln"' in table(with_cell(7, 2, "KÖLN.")).train().log


def test_empty_cells_can_be_dropped_or_filled(table):
    dropped = table(with_cell(7, 1, "")).train(missing="drop")
    assert dropped.digest == table(saved([HEADER, *ROWS[:6], *ROWS[7:]])).train().digest
    project = table(with_cell(7, 1, ""))
    run = project.train(missing="fill")
    mean = project.json("inspect", run.folder / "latest.h5")["columns"]["features"][1]["mean"]
    assert mean == pytest.approx(np.mean([row[1] for row in ROWS[:6] + ROWS[7:]]))
    table(saved([HEADER, [50, "", "Köln", ""], [50, mean, "Köln", ""]]), "new.csv")
    _, empty, filled = csv.reader(
        io.StringIO(project.call("predict", run.folder / "latest.h5", "--data", "new.csv").stdout)
    )
    assert float(empty[1]) == pytest.approx(float(filled[1]), rel=1e-6)


def test_rows_that_span_the_pieces_in_which_a_file_is_read(table):
    rows = [HEADER, *([a, b, c + "\r\n" + "é" * 90, d] for a, b, c, d in ROWS * 300)]
    digests = {
        table(saved(rows, lineterminator=end).encode(code)).train(batch=4096, encoding=code).digest
        for end, code in (("\r\n", "utf-8"), ("\n", "utf-16"), ("\r", "cp1252"))
    }
    assert len(digests) == 1


def test_predict_matches_columns_by_name_and_keeps_text_from_running(table):
    names = {"flat": "=1+1", "château": "-2"}
    project = table(saved([HEADER, *([*row[:3], names[row[3]]] for row in ROWS)]))
    model = project.train(epochs=30).folder / "latest.h5"
    table(
        saved(
            [["TOWN", "note", "age", "größe"], *([c, "x", b, a] for a, b, c, _ in ROWS)],
            comma=True,
            delimiter=";",
        ),
        "new.csv",
    )
    result = project.call("predict", model, "--data", "new.csv")
    assert result.stdout == project.call("predict", model, "--data", "t.csv").stdout
    header, *rows = csv.reader(io.StringIO(result.stdout))
    assert header == ["kind", "p_-2", "p_=1+1"]
    right = np.mean(
        [
            row[0] == {"flat": "'=1+1", "château": "-2"}[known[3]]
            for row, known in zip(rows, ROWS, strict=True)
        ]
    )
    assert right == project.json("eval", model, "--data", "t.csv")["accuracy"] > 0.9
    table(saved([HEADER[1:], *(row[1:] for row in ROWS)]), "new.csv")
    assert 'no column "Größe"' in project.call("predict", model, "--data", "new.csv").stderr
    table(with_cell(3, 2, "Oslo"), "new.csv")
    assert "Oslo" in project.call("predict", model, "--data", "new.csv").stderr
    assert re.search('line 2.*no class "', project.call("eval", model, "--data", "new.csv").stderr)
    assert "overwrite" in project.call("predict", model, "--data", "t.csv", "--out", "t.csv").stderr


def test_regression_repeats_and_speaks_in_the_user_s_units(project):
    project.defaults = {"config": ROOT / "examples/regression.ini", "device": "cpu"}
    data = ROOT / "examples/houses.csv"
    models = [project.train(threads=threads).folder / "latest.h5" for threads in (1, 2, 3)]
    (text,) = {project.call("predict", model, "--data", data).stdout for model in models}
    assert text.startswith("price,rent\n")
    wanted = np.loadtxt(data, delimiter=",", skiprows=1, usecols=(4, 5))
    errors = np.loadtxt(io.StringIO(text), delimiter=",", skiprows=1) - wanted
    assert (errors.std(0) < 0.25 * wanted.std(0)).all()
    scores = project.json("eval", models[0], "--data", data, ranks=3)
    for found, own in ((scores, errors), (scores["targets"]["rent"], errors[:, 1])):
        assert [found["rmse"], found["mae"]] == pytest.approx(
            [np.sqrt((own**2).mean()), np.abs(own).mean()], rel=1e-4
        )


def test_fine_tuning_keeps_the_scaling_and_can_take_new_classes(table):
    project = table(saved())
    first = project.train().folder / "latest.h5"
    table(saved([HEADER, *([a + 9, b, c, f"k{b % 3}"] for a, b, c, _ in ROWS)]))
    project.defaults |= {"model": None, "init": first}
    assert 'no class "k' in project.attempt().error()
    whole = project.train(replace_last=True)
    before, after = (
        project.json("inspect", path)["columns"] for path in (first, whole.folder / "latest.h5")
    )
    assert after["features"] == before["features"]
    assert after["targets"][0]["categories"] == ["k0", "k1", "k2"]
    project.train(replace_last=True, out="paused", stop_after=3)
    first.unlink()
    assert project.train(replace_last=True, out="paused").digest == whole.digest
