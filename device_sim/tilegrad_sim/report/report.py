"""The simulator's findings, in the forms that users ask for."""

from __future__ import annotations

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import StrPath, write_whole
from tilegrad_sim.report.changes import TOLERANCE, Changes
from tilegrad_sim.report.findings import Findings
from tilegrad_sim.report.markdown import markdown
from tilegrad_sim.report.page import inline, render
from tilegrad_sim.report.stored import as_data, read_reports
from tilegrad_sim.report.text import describe, explain_overflow
from tilegrad_sim.report.trace import trace_of


@dataclass(frozen=True, repr=False)
class Report(Findings):
    """Whether a step fits, and an estimate of one call's time.

    Each `cycles_by_*` adds up to `cycles`: of IPUs that work at once, the slowest one counts.
    """

    def __str__(self) -> str:
        return describe(self)

    def __repr__(self) -> str:
        return f"<Report: {self.verdict}, {self.peak_tile_bytes} bytes, {self.cycles} cycles>"

    def _repr_html_(self) -> str:
        return inline(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON has."""
        result: dict[str, Any] = json.loads(json.dumps(as_data(self)))
        return result

    def save(self, path: StrPath) -> None:
        """Writes a self-contained `.html` page, or `.json`."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".json"):
            raise Error(f"A report is saved as .html or .json, but {path} is neither.")
        text = render(self) if suffix == ".html" else json.dumps(as_data(self))
        write_whole(path, text.encode())

    @classmethod
    def load(cls, path: StrPath) -> Report:
        """The report that `save` wrote as `.json`, in this release or an earlier one."""
        if len(reports := read_reports(path, cls)) != 1:
            raise Error(f"{path} has the reports of {len(reports)} programs, not of one.")
        return reports[0]

    def compare(self, baseline: Report | StrPath, tolerance: float = TOLERANCE) -> Comparison:
        """What changed since `baseline`, and whether time or memory grew beyond `tolerance`."""
        earlier = baseline if isinstance(baseline, Report) else Report.load(baseline)
        return Comparison(earlier, self, tolerance)

    def save_trace(self, path: StrPath) -> None:
        """Writes Chrome trace JSON, which Perfetto opens."""
        write_whole(path, json.dumps(trace_of(self)).encode())


@dataclass(frozen=True, repr=False)
class Comparison(Changes):
    """A report beside its baseline. It prints as Markdown, for a pull request."""

    def __str__(self) -> str:
        return markdown(self)

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return inline(self.report, self)

    def save(self, path: StrPath) -> None:
        """Writes the report's `.html` page with the baseline beside it, or `.md`."""
        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".md"):
            raise Error(f"A comparison is saved as .html or .md, but {path} is neither.")
        write_whole(path, (render(self.report, self) if suffix == ".html" else str(self)).encode())


class OutOfMemoryError(Error):
    """A step that does not fit the simulated IPUs. `report` has the details."""

    def __init__(self, report: Report, preface: str = "") -> None:
        super().__init__(preface + explain_overflow(report))
        self.report, self._preface = report, preface

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, self._preface)
