import json
import re
import struct
from html.parser import HTMLParser

import numpy as np
import pytest


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, text):
        self.texts.append(text)


def test_a_page_on_two_runs_loads_nothing_and_keeps_names_as_text(project):
    odd = "<script>alert('&')<"
    project.train(2, out=odd, codec="1bit", stop_after=10)
    coded = project.train(2, out=odd, codec="1bit")
    plain = project.train(out="plain", lr=0.01)
    assert project.call("report", odd, "plain").returncode == 0
    page = Page((project.folder / "report.html").read_text())
    assert odd in page.texts
    assert not [tag for tag, more in page.tags if tag == "script" or more.keys() & {"src", "href"}]
    lines = [more["points"].split() for tag, more in page.tags if tag == "polyline"]
    assert [len(points) for points in lines] == [27] * 4 + [3] * 12 + [27] * 4
    heights = [-float(point.split(",")[1]) for point in lines[1]]
    assert heights.index(max(heights)) == plain.losses.index(max(plain.losses))
    shaded = [more for tag, more in page.tags if tag == "td" and "style" in more]
    assert len(shaded) == 2 * 5 * 5 and str(plain.summary["valid"]["confusion"][0][0]) in page.texts
    assert "restart 1" in page.texts and "restart 2" not in page.texts
    in_fp32 = project.train(2, codec="fp32", stop_after=1).summary["bytes_sent_per_step"]
    saved = re.search(r"\((\d+)%\)", " ".join(page.texts))[1]
    assert int(saved) == round(100 * (1 - coded.summary["bytes_sent_per_step"] / in_fp32))
    second = json.loads((coded.folder / "starts.json").read_text())[1]
    seconds = sum(line["step_ms"] for line in coded.metrics[10:]) / 1000
    assert sum(of_ranks[0] for of_ranks in second["seconds"].values()) == pytest.approx(
        seconds, rel=0.25
    )


def test_a_running_job_is_reported_and_a_damaged_one_refused(project):
    log = project.train(out="run").folder / "metrics.jsonl"
    log.write_text(log.read_text()[:-30])
    assert project.call("report", "run").returncode == 0
    assert "unfinished" in (project.folder / "report.html").read_text()
    log.write_text("{}\n")
    assert "metrics.jsonl is damaged" in project.call("report", "run").stderr
    assert "not the folder of a run" in project.call("report", "train.npy").stderr


def test_event_files_hold_each_loss(project):
    """tests/pytorch opens them with TensorBoard itself."""
    run = project.train()
    (events,) = run.folder.glob("events.out.tfevents.*")
    found = re.findall(rb"train/loss\x15(....)", events.read_bytes(), re.DOTALL)
    assert [struct.unpack("<f", value)[0] for value in found] == pytest.approx(run.losses)


def test_a_logarithmic_axis_has_powers_of_ten(project):
    (project.folder / "run").mkdir()
    lines = [{"step": i, "seconds": i, "bytes_sent": 0, "loss": 0.3 * 7**i} for i in range(1, 5)]
    (project.folder / "run/metrics.jsonl").write_text(
        "".join(json.dumps(own) + "\n" for own in lines)
    )
    assert project.call("report", "run").returncode == 0
    ticks = re.findall(r'text-anchor="end">(.*?)<', (project.folder / "report.html").read_text())
    assert ticks == ["1", "10", "100", "1000"] * 2


def test_the_report_has_best_and_test_scores_and_a_flat_rate_has_short_ticks(project):
    run = project.train(test="valid.npy", test_labels="valid-labels.npy", lr=0.001, epochs=30)
    assert project.call("report", run.folder, "--out", "r.html").returncode == 0
    page = (project.folder / "r.html").read_text()
    best, test = re.findall(r"<td>(.*?)</td>", page)[5:7]
    for cell, scores in ((best, run.summary["best"]), (test, run.summary["test"])):
        shown = float(re.search(r"loss&nbsp;([\d.]+)", cell)[1])
        assert shown == pytest.approx(scores["loss"], rel=1e-3)
    assert not re.search(
        r">0\.00\d{3,}<", page.split("Learning rate</figcaption>")[1].split("</svg>")[0]
    )
    # Each point of the training loss is a mean over as many steps.
    across = [float(x) for x in re.findall(r"([\d.]+),", re.search('points="(.*?)"', page)[1])]
    assert np.ptp(np.diff(across)[:-1]) < 0.3
    assert max(map(len, re.findall(r"^(?:epoch|  .*(?:left|/s)).*", run.log, re.MULTILINE))) <= 80
