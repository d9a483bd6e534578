"""A comparison as Markdown tables."""

from __future__ import annotations

import re
from collections.abc import Iterable

from tilegrad_sim.report import text
from tilegrad_sim.report.changes import Change, Changes


def markdown(changes: Changes) -> str:
    """The totals, then the layers that changed."""
    before, after = changes.baseline, changes.report
    totals = [
        ("Verdict", before.verdict, after.verdict, ""),
        ("IPUs", *(f"{x.ipus} {literal(x.target)}" for x in (before, after)), ""),
        *((x.name, *x.cells[:2], _stressed(x)) for x in changes.totals),
    ]
    title = f"{literal(after.name)}: " * bool(after.name) + changes.outcome
    parts = [f"### {title}", changes.caveat, _table("Estimate", totals)]
    for heading, layers in (
        ("Cycles for a sample", changes.cycles_by_layer),
        ("On the fullest tile", changes.bytes_by_layer),
    ):
        parts += [_table(heading, ((literal(x.name), *x.cells) for x in layers))] * bool(layers)
    if after.verdict != "fits":
        parts.append(f"**{after.verdict.capitalize()}**: {text.reason(after)}.")
    return "\n\n".join(filter(None, parts)) + "\n"


def literal(name: str) -> str:
    """A code span, in which a user's name stays text, also in a table."""
    name = " ".join(name.split()).replace("|", "\\|")
    fence = "`" * (1 + max(map(len, re.findall("`+", name)), default=0))
    return f"{fence} {name} {fence}" if "`" in name else f"`{name}`"


def _stressed(change: Change) -> str:
    return f"**{change.cells[2]}**" if change.is_failure else change.cells[2]


def _table(heading: str, rows: Iterable[tuple[str, ...]]) -> str:
    lines = (heading, "Baseline", "Now", "Change"), (":--", "--:", "--:", "--:"), *rows
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)
