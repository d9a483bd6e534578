"""The report as Chromium renders it. `make test-browser` runs this."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import tilegrad
from tests.browser import chromium
from tests.device_sim.simulated import SMALL, Stack, simulator, trained

ODD_NAMES = ['<img src="x" onerror="throw 1">', "</td></table><script>throw 2</script>", "&amp;é"]
ODD_NAMES += ["{{ 7 * 7 }}", "long" * 60]
VERDICTS = {
    "fits": "Fits on 1 mk2 IPU",
    "overflows": "Does not fit on 1 small IPU",
    "pipelined": "Fits on 3 mk2 IPUs",
}


@pytest.fixture(scope="module")
def tab(tmp_path_factory):
    with chromium.started(tmp_path_factory.mktemp("profile")) as tab:
        yield tab


@pytest.fixture(scope="module")
def reports():
    odd = nn.Sequential()
    for name in ODD_NAMES:
        odd.add_module(name, nn.Linear(512, 512))
    return {
        "fits": trained(Stack(512, 3)),
        "overflows": tilegrad.estimate(odd, torch.zeros(8, 512), options=simulator(SMALL)),
        "pipelined": trained(Stack(64, 3).on_ipus(0, 1, 2), simulator(accumulation=1000)),
    }


@pytest.fixture
def show(tab, reports, tmp_path):
    def show(name, **window):
        reports[name].save(path := tmp_path / "report.html")
        tab.open(path, **window)
        return reports[name]

    return show


def each(tab, selector, expression):
    return tab.evaluate(f"[...document.querySelectorAll('{selector}')].map(e => {expression})")


def boxes(tab, selector):
    return each(tab, selector, "e.getBoundingClientRect().toJSON()")


@pytest.mark.parametrize("name", VERDICTS)
def test_the_verdict_comes_first(tab, show, name):
    report = show(name)
    assert tab.evaluate("document.body.innerText").splitlines()[0] == VERDICTS[name]
    tops = [box["top"] for box in boxes(tab, "h1, section")]
    assert len(tops) == 6 and tops == sorted(tops) and tops[0] < 100
    [(red, green, _)] = each(tab, "h1", r"getComputedStyle(e).color.match(/\d+/g).map(Number)")
    assert (green > red) == report.fits
    assert each(tab, "#advice li", "e.innerText") == report.advice


@pytest.mark.parametrize("name", VERDICTS)
def test_every_chart_is_drawn(tab, show, name):
    ipus = len(show(name).memory)
    assert len(boxes(tab, "svg")) == ipus + 1 and len(boxes(tab, ".lane")) == ipus
    for selector in ("svg path", ".stack", ".share", ".lane i", ".peak"):
        drawn = boxes(tab, selector)
        assert drawn and all(box["width"] >= 1 and box["height"] >= 1 for box in drawn), selector
    paints = each(tab, ".stack span, .lane i", "getComputedStyle(e).backgroundColor")
    assert "rgba(0, 0, 0, 0)" not in paints


@pytest.mark.parametrize("name", VERDICTS)
def test_memory_is_drawn_to_the_scale_of_the_capacity(tab, show, name):
    report = show(name)
    floor, line = (boxes(tab, f"#live {part}")[0]["bottom"] for part in ("svg", ".capacity"))
    summit = min(box["top"] for box in boxes(tab, "#live path"))
    fullness = report.peak_tile_bytes / report.tile_bytes
    assert (floor - summit) / (floor - line) == pytest.approx(fullness, rel=0.03)


@pytest.mark.parametrize("name", VERDICTS)
def test_nothing_fails_and_nothing_is_fetched(tab, show, name, tmp_path):
    show(name)
    assert tab.evaluate("document.scripts.length") == 0
    assert (tab.complaints, tab.requests) == ([], [(tmp_path / "report.html").as_uri()])


def test_a_faulty_page_would_be_noticed(tab, tmp_path):
    page = '<svg><path d="Vnan"/></svg><img src="absent.png"><script>throw 1</script>'
    (path := tmp_path / "faulty.html").write_text(page)
    tab.open(path)
    assert tab.evaluate("document.scripts.length") == 1 and len(tab.complaints) == 3
    assert (tmp_path / "absent.png").as_uri() in tab.requests


def test_odd_layer_names_stay_text(tab, show):
    show("overflows")
    for section in ("#live", "#cycles"):
        assert set(ODD_NAMES) <= set(each(tab, f"{section} td", "e.textContent"))
    assert not boxes(tab, "img, script")


@pytest.mark.parametrize("width", [380, 1150])
@pytest.mark.parametrize("name", VERDICTS)
def test_nothing_sticks_out_or_is_cut_off(tab, show, name, width):
    show(name, width=width)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width
    parts = "section, .phase" + ", .scroll" * (width > 1000)
    assert not any(each(tab, parts, "e.scrollWidth > e.clientWidth && e.innerText"))


@pytest.fixture
def compare(tab, reports, tmp_path):
    def compare(**window):
        odd = nn.Sequential()
        for name in ODD_NAMES:
            odd.add_module(name, nn.Linear(512, 512))
        baseline = tilegrad.estimate(odd, torch.zeros(8, 512))
        comparison = reports["overflows"].compare(baseline)
        comparison.save(path := tmp_path / "comparison.html")
        tab.open(path, **window)
        return comparison

    return compare


@pytest.mark.parametrize("width", [380, 1150])
def test_the_baseline_stands_beside_the_report_on_one_scale(tab, compare, width):
    comparison = compare(width=width)
    assert each(tab, "#comparison h2", "e.innerText") == ["Grew beyond the tolerance of 2%"]
    titles = [f"Baseline: {VERDICTS['fits']}", f"Now: {VERDICTS['overflows']}"]
    assert each(tab, ".pair h3", "e.innerText") == titles
    left, right = boxes(tab, ".pair > div")
    assert left["top"] == right["top"] and left["right"] < right["left"] <= right["right"] <= width
    heights = [
        max(box["height"] for box in boxes(tab, f".pair > div:nth-child({n}) path")) for n in (1, 2)
    ]
    ratio = comparison.report.peak_tile_bytes / comparison.baseline.peak_tile_bytes
    assert heights[1] / heights[0] == pytest.approx(ratio, rel=0.05)
    assert tab.evaluate("document.documentElement.scrollWidth") <= width


def test_each_layers_bars_show_its_growth_and_its_name_stays_text(tab, compare, tmp_path):
    layers = compare().cycles_by_layer
    assert each(tab, "#layer-cycles .name", "e.textContent") == [x.name for x in layers]
    assert set(ODD_NAMES) <= {x.name for x in layers}
    before, after = (boxes(tab, f"#layer-cycles .{side}") for side in ("before", "after"))
    for layer, a, b in zip(layers, before, after, strict=True):
        assert b["width"] / a["width"] == pytest.approx(1 + layer.growth, rel=0.05)
    assert len(boxes(tab, "#layer-cycles .grew")) == sum(x.growth > 0 for x in layers) > 0
    assert not boxes(tab, "img, script")
    assert (tab.complaints, tab.requests) == ([], [(tmp_path / "comparison.html").as_uri()])


def test_an_undecided_verdict_is_neither_green_nor_red(tab, reports, tmp_path):
    report = replace(reports["fits"], tile_bytes=reports["fits"].peak_tile_bytes)
    report.save(path := tmp_path / "report.html")
    tab.open(path)
    assert each(tab, "h1", "e.innerText") == ["Undecided, but likely to fit on 1 mk2 IPU"]
    [(red, green, blue)] = each(tab, "h1", r"getComputedStyle(e).color.match(/\d+/g).map(Number)")
    assert red > green > red / 2 > blue


def test_a_notebook_shows_the_page_and_keeps_its_own_style(tab, reports, tmp_path):
    frame = reports["overflows"]._repr_html_().replace("sandbox", 'sandbox="allow-same-origin"', 1)
    (path := tmp_path / "notebook.html").write_text(f"<meta charset=utf-8><h1>Mine</h1>{frame}")
    tab.open(path)  # with the sandbox opened just enough to look inside
    assert each(tab, "h1", "getComputedStyle(e).color") == ["rgb(0, 0, 0)"]
    [words] = each(tab, "iframe", "e.contentDocument.body.innerText")
    assert words.startswith(VERDICTS["overflows"]) and all(name in words for name in ODD_NAMES)
    assert not tab.complaints
