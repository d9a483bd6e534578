"""Verdicts, stored reports, and comparisons with them."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import tilegrad
from tests.device_sim.simulated import SMALL, inferred, simulator

STORED = Path(__file__).parents[1] / "stored" / "63bd46b.report.json"


def perceptron(width=64, rows=8, name="wide", target="mk2"):
    model = nn.Sequential(nn.Linear(64, 64))
    model.add_module(name, nn.Linear(64, width))
    return tilegrad.estimate(model, torch.zeros(rows, 64), options=simulator(target))


@pytest.fixture(scope="module")
def baseline():
    return perceptron()


def test_only_a_clear_overflow_raises(caplog):
    def compiled(tile_bytes):
        options = simulator(SMALL.replace(tile_bytes=tile_bytes))
        (step := tilegrad.inferenceModel(nn.Tanh(), options)).compile(torch.zeros(16, 4096))
        return step.report()

    memory = compiled(10**6).fullest
    need, margin = memory.peak_tile_bytes, memory.margin_below
    assert margin == memory.margin_above > 0 and not caplog.text
    found = [compiled(size) for size in (need + margin, need, need - 1, need - margin)]
    assert [x.verdict for x in found] == ["fits", "undecided", "undecided", "undecided"]
    assert [x.fits for x in found] == [True, True, False, False]
    assert "Undecided, but unlikely to fit" in caplog.text
    with pytest.raises(tilegrad.OutOfMemoryError):
        compiled(need - margin - 1)


def test_weights_leave_no_doubt():
    model = nn.Sequential(*(nn.Linear(64, 64, bias=False) for _ in range(200)))
    memory = tilegrad.estimate(model, torch.zeros(1, 64), options=simulator(SMALL)).fullest
    others = memory.peak_tile_bytes - sum(
        memory.bytes_by_role.get(x, 0) for x in ("weights", "inputs")
    )
    assert memory.margin_below == round(SMALL.memory_error * others) < memory.peak_tile_bytes / 20


def test_a_memory_proportion_narrows_the_margin_above():
    def margins(proportion):
        options = simulator().setAvailableMemoryProportion({"IPU0": proportion})
        memory = inferred(torch.matmul, (60_000, 256), (256, 256), options=options).fullest
        return memory.margin_above - memory.margin_below

    assert margins(0.8) > 5 * margins(0.15) >= 0


def test_more_code_than_its_region_holds_is_not_said_to_fit():
    report = perceptron(target=SMALL.replace(low_region_bytes=1000))
    assert (report.fits, report.verdict) == (True, "undecided") and "its code may" in str(report)


def test_a_report_loads_as_it_was_saved(baseline, tmp_path):
    baseline.save(tmp_path / "report.json")
    assert tilegrad.Report.load(tmp_path / "report.json") == baseline
    comparison = baseline.compare(tmp_path / "report.json", tolerance=0)
    assert comparison.passed and not comparison.cycles_by_layer and not comparison.bytes_by_layer


def test_a_report_of_an_earlier_release_is_a_baseline(baseline, tmp_path):
    old, comparison = tilegrad.Report.load(STORED), baseline.compare(STORED)
    assert (old.verdict, old.cycles) == ("fits", json.loads(STORED.read_text())["cycles"])
    comparison.save(tmp_path / "page.html")
    assert "another release" in str(comparison) and "`weights`" in str(comparison)


def test_growth_is_traced_to_its_layer(baseline):
    report = perceptron(width=16384)
    comparison, growth = report.compare(baseline), report.cycles / baseline.cycles - 1
    assert not comparison.passed and baseline.compare(report).passed
    assert [x.name for x in comparison.cycles_by_layer] == ["(host)", "wide"]
    assert comparison.bytes_by_layer[0].name == "wide"
    assert f"**{growth:+.1%}**" in str(comparison)
    assert report.compare(baseline, 1.01 * growth).passed
    assert not report.compare(baseline, 0.99 * growth).passed


def test_a_larger_batch_is_not_slower(baseline):
    report = perceptron(rows=64)
    assert report.cycles > baseline.cycles and report.compare(baseline).totals[0].growth < 0


def test_a_name_stays_text_in_markdown(baseline):
    lines = str(perceptron(name="a|b`<i>\n@c").compare(baseline)).splitlines()
    assert any(line.startswith("| `` a\\|b`<i> @c `` | 0") for line in lines)


@pytest.mark.parametrize(
    ("spoil", "phrase"),
    [
        (lambda data: {}, "report has no target"),
        (lambda data: [], "no IPU's memory"),
        (lambda data: {**data, "cycles": "many"}, 'report.cycles cannot be "many"'),
        (lambda data: {**data, "seconds": float("nan")}, "report.seconds cannot be NaN"),
        (lambda data: [data, data], "2 programs"),
    ],
)
def test_what_is_not_a_report_is_refused(baseline, tmp_path, spoil, phrase):
    (path := tmp_path / "report.json").write_text(json.dumps(spoil(baseline.to_dict())))
    with pytest.raises(tilegrad.Error, match=phrase):
        baseline.compare(path)
