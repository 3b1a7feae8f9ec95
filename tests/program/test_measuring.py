import json
from collections import Counter

import pytest


def test_a_trace_has_every_span_of_every_rank_on_one_clock(project):
    project.defaults["allreduce"] = "direct"  # So that every rank decodes.
    words = project.train_words(out="run", trace="trace.json", codec="1bit")
    result = project.call(*words, ranks="abb")
    assert all(text in result.stdout for text in ("dense_2 backward", "waiting", "slowest is rank"))
    events = json.loads((project.folder / "trace.json").read_text())["traceEvents"]
    spans = [event for event in events if event["ph"] == "X"]
    for rank in range(3):
        counts = Counter(span["name"] for span in spans if span["pid"] == rank)
        assert counts["step"] == counts["dense_3 forward"] == counts["dense_1 backward"] == 27
        assert all(
            counts[name] for name in ("decode and add", "record wait", "data load", "checkpoint")
        )
    assert any(span["name"] == "message wait" for span in spans)
    steps = [[s for s in spans if (s["name"], s["pid"]) == ("step", rank)] for rank in range(3)]
    for same in zip(*steps, strict=True):  # No rank can end a step before all have begun it.
        assert max(s["ts"] for s in same) < min(s["ts"] + s["dur"] for s in same)
    assert project.train("abb", codec="1bit").digest in result.stdout


def test_the_exchange_starts_during_the_backward_pass(project):
    model = "flatten dense(600) relu dense(600) relu dense(outputs)"
    project.train("ab", model=model, trace="trace.json", epochs=None, steps=1)
    events = json.loads((project.folder / "trace.json").read_text())["traceEvents"]
    first = {e["name"]: e["ts"] for e in reversed(events) if e["ph"] == "X" and e["pid"] == 0}
    assert first["encode"] < first["dense_1 backward"]


def test_a_trace_that_cannot_be_written_is_refused_at_the_start(project):
    assert "--trace" in project.attempt(2, trace="nowhere/trace.json").error()


def test_bench_reports_every_case(project):
    words = [
        "--sizes",
        "4KiB,1MiB",
        "--codec",
        "fp32,1bit,vote",
        "--time",
        "0.01s",
        "--device",
        "cpu",
    ]
    found = project.json("bench", *words, ranks="aabb")
    large = {(r["allreduce"], r["codec"]): r for r in found["results"] if r["bytes"] == 2**20}
    assert len(large) == 1 + 6 + 6 + 5
    ring = large["ring", "fp32"]
    assert ring["bytes_sent"] == 1.5 * 2**20 and ring["error"] < 1e-6
    assert ring["bus_gb_per_s"] == pytest.approx(1.5 * 2**20 / ring["ms"] / 1e6)
    assert ring["speed_up"] == pytest.approx(large["MPI_Allreduce", "fp32"]["ms"] / ring["ms"])
    assert 0.7 < large["direct", "1bit"]["error"] < 1.2
    table = project.call("bench", *words, ranks=2).stdout
    assert "MPI_Allreduce" in table and "Recommended: --codec" in table


@pytest.mark.parametrize("size", ["0", "1XB", "999999GiB", "1000GiB"])
def test_bench_refuses_bad_sizes(project, size):
    result = project.call("bench", "--sizes", size, "--device", "cpu", ranks=2)
    assert result.returncode == 2 and result.stderr.count("error: --sizes") == 1, result.stderr
