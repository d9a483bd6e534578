import json
from html.parser import HTMLParser
from itertools import pairwise

import pytest
import torch
from torch import nn

import tilegrad
from tests.device_sim.simulated import SMALL, Calling, Stack, simulator, trained


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.words = [], []
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.words.append(data.strip())


@pytest.fixture(scope="module")
def pipeline():
    return trained(Stack(64, 3).on_ipus(0, 1, 2), simulator(accumulation=1000))


def test_the_page_stands_alone_and_has_every_part(pipeline, tmp_path):
    pipeline.save(tmp_path / "report.html")
    page = Page(text := (tmp_path / "report.html").read_text(encoding="utf-8"))
    assert "Fits on 3 mk2 IPUs" in page.words and "url(" not in text
    assert not any(tag == "script" or {"src", "href"} & set(given) for tag, given in page.tags)
    sections = [given["id"] for tag, given in page.tags if tag == "section"]
    assert sections == ["advice", "tiles", "live", "cycles", "timeline"]
    assert sum(tag == "svg" for tag, _ in page.tags) == 4 and len(text) < 100_000


def test_names_are_escaped_on_the_page_and_in_a_notebook():
    name, model = '<script>alert("x")</script>', nn.Sequential()
    model.add_module(name, nn.Linear(1024, 1024))
    report = tilegrad.estimate(model, torch.zeros(8, 1024), options=simulator(SMALL))
    [(tag, frame)] = Page(report._repr_html_()).tags
    page = Page(frame["srcdoc"])
    assert tag == "iframe" and name in page.words and "script" not in dict(page.tags)
    assert "Does not fit on 1 small IPU" in page.words


def test_json_has_what_to_dict_does(pipeline, tmp_path):
    pipeline.save(tmp_path / "report.json")
    assert json.loads((tmp_path / "report.json").read_text()) == pipeline.to_dict()
    assert pipeline.to_dict()["cycles"] == pipeline.cycles
    with pytest.raises(tilegrad.Error, match=r"\.html or \.json"):
        pipeline.save(tmp_path / "report.pdf")


@pytest.mark.parametrize("strategy", [tilegrad.PipelinedExecution, tilegrad.ShardedExecution])
def test_the_trace_spans_the_call_and_no_ipu_does_two_things_at_once(strategy, tmp_path):
    options = simulator(accumulation=1000).setExecutionStrategy(strategy())
    report = trained(Stack(64, 3).on_ipus(0, 1, 2), options)
    report.save_trace(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    spans = sorted(
        (e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X" and not e["pid"]
    )
    assert max(end for *_, end in spans) == pytest.approx(report.seconds * 1e6, rel=1e-4)
    assert all(a[0] != b[0] or a[2] <= b[1] + 0.01 for a, b in pairwise(spans))
    assert {"sync", "exchange", "compute", "links", "host"} <= {event["name"] for event in events}


def test_a_model_that_computes_nothing_has_a_report(tmp_path):
    report = tilegrad.estimate(Calling(lambda: None))
    report.save(tmp_path / "report.html"), report.save_trace(tmp_path / "trace.json")
    assert report.cycles == 0 and str(report).startswith("Fits on 1 mk2 IPU")
