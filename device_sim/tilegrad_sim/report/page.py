"""A report as one page, with no script and nothing to fetch."""

from __future__ import annotations

import html
import re
from collections import Counter
from collections.abc import Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from tilegrad_sim.costs.kernel import Cycles
from tilegrad_sim.lowering.tasks import BACKWARD, FORWARD, RECOMPUTE, UPDATE
from tilegrad_sim.report import text
from tilegrad_sim.report.changes import Changes
from tilegrad_sim.report.findings import Findings, Span
from tilegrad_sim.settings import Role

WIDTH, HEIGHT = 1000, 100
"""The coordinates of every chart, which the page stretches."""
_SHOWN_REPEATS = 3
_SHOWN_LAYERS = 12
_SHOWN_IPUS = 16
_LEAST_SHARE = 0.005  # of the cycles, for a layer to be listed
_COLOURS = {
    name: number
    for names in (
        Cycles._fields,
        (FORWARD, BACKWARD, f"{FORWARD} and {BACKWARD}", UPDATE, RECOMPUTE),
        [role.value for role in Role],
    )
    for number, name in enumerate(names)
}
"""A name has one colour in every chart and every report."""


class Bar(NamedTuple):
    """A span's place in the timeline."""

    span: Span
    left: float
    width: float
    """Both in percent."""


def render(report: Findings, changes: Changes | None = None) -> str:
    """The whole HTML document. With `changes`, the baseline stands beside the report."""
    import jinja2  # slow to load, and few programs render a page

    source = Path(__file__).with_name("page.html").read_text(encoding="utf-8")
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined)
    environment.filters.update(
        bytes=text.in_bytes,
        seconds=lambda seconds: text.in_seconds(seconds).replace("us", "\N{MICRO SIGN}s"),
        count="{:,.0f}".format,
        percent="{:.0%}".format,
        short=lambda place: place.partition(": ")[0].rpartition("/")[2],
    )
    shown = [report, *([changes.baseline] if changes else [])]
    top = 1.12 * max(max(x.tile_bytes, x.peak_tile_bytes) for x in shown)
    by_fullness = sorted(report.memory, key=lambda memory: -memory.peak_tile_bytes)
    bars, omitted = _bars(report.timeline)
    return environment.from_string(source).render(
        report=report,
        changes=changes,
        verdict=text.verdict,
        reason=text.reason(report),
        colours=_COLOURS,
        top=top,
        area=lambda values: _area(values, top),
        ipus=sorted(by_fullness[:_SHOWN_IPUS], key=lambda memory: memory.ipu),
        layers=_layers(report),
        bars=bars,
        omitted=omitted,
    )


def inline(report: Findings, changes: Changes | None = None) -> str:
    """In a frame, so that the page and the notebook keep their own styles."""
    page = html.escape(render(report, changes))
    return f'<iframe sandbox srcdoc="{page}" style="width:100%;height:900px;border:0"></iframe>'


def _area(values: Sequence[int], top: float) -> str:
    """An SVG path under a staircase."""
    path, done = [f"M0 {HEIGHT}"], 0
    for value, run in groupby(round(HEIGHT * (1 - value / top), 1) for value in values):
        done += len(list(run))
        path.append(f"V{value}H{WIDTH * done / len(values):.1f}")
    return "".join((*path, f"V{HEIGHT}Z"))


def _layers(report: Findings) -> list[tuple[str, int]]:
    """The costliest. Where there are many, repeated layers count as one."""
    members: dict[str, list[str]] = {}
    is_crowded = len(report.cycles_by_layer) > 2 * _SHOWN_LAYERS
    for layer in filter(report.cycles_by_layer.get, report.cycles_by_layer):
        pattern = re.sub(r"(?<=\.)\d+(?=\.|$)", "*", layer, count=1)
        members.setdefault(pattern if is_crowded else layer, []).append(layer)
    totals = Counter(
        {
            pattern if len(layers) > 1 else layers[0]: sum(
                report.cycles_by_layer[k] for k in layers
            )
            for pattern, layers in members.items()
        }
    )
    least = _LEAST_SHARE * report.cycles
    shown = [(name, n) for name, n in totals.most_common(_SHOWN_LAYERS) if n >= least]
    rest = report.cycles - sum(cycles for _, cycles in shown)
    return [*shown, ("all others", rest)] if rest else shown


def _bars(timeline: Sequence[Span]) -> tuple[list[Bar], int]:
    """A long steady state is cut short. Also gives the number of beats left out."""
    longest = max(timeline, key=lambda span: span.repeats, default=None)
    if longest is None:
        return [], 0
    omitted = max(0, longest.repeats - _SHOWN_REPEATS)
    resumes = longest.start + (longest.repeats - 0.5) * longest.period
    placed = []
    for span in timeline:
        is_cut = span.repeats == longest.repeats
        start = span.start - omitted * longest.period * (not is_cut and span.start > resumes)
        placed += [(span, start + i * span.period) for i in range(span.repeats - omitted * is_cut)]
    passes = max(
        (start + span.cycles for span, start in placed if span.phase != "update"), default=0
    )
    update = max((span.cycles for span in timeline if span.phase == "update"), default=0)
    # Beside a shortened steady state, a whole update would seem to take most of the time.
    shrink = min(1, passes / 5 / update) if omitted and update else 1
    end = max(1, passes + shrink * update)
    return [
        Bar(
            span,
            100 * start / end,
            100 * span.cycles * (shrink if span.phase == "update" else 1) / end,
        )
        for span, start in placed
    ], omitted
