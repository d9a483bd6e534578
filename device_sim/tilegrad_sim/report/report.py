"""The simulator's findings, as plain data."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from tilegrad_compiler.errors import Error
from tilegrad_compiler.files import StrPath, write_whole


@dataclass(frozen=True)
class HeldTensor:
    name: str
    type: str
    role: str
    layer: str
    source: str
    tile_bytes: int


@dataclass(frozen=True)
class IpuMemory:
    """One IPU of one replica. All but the lists concern its fullest tile, when that is fullest."""

    ipu: int
    peak_tile_bytes: int
    tile: int
    tiles_over: int
    step: int
    step_name: str
    always_live_bytes: int
    bytes_by_role: dict[str, int]
    largest: list[HeldTensor]
    streaming_bytes: int
    tile_peaks: list[int]
    live_bytes: list[int]
    """On the fullest tile of each step."""
    phases: list[tuple[str, int]]
    """Each run of steps in one phase of training, and where it starts."""


@dataclass(frozen=True)
class Span:
    """An IPU at work in the timeline. One that `repeats` stands for a run of equal beats."""

    ipu: int
    name: str
    phase: str
    start: int
    cycles: int
    period: float
    repeats: int


@dataclass(frozen=True)
class Operation:
    """One task of one micro-batch or of the update."""

    ipu: int
    name: str
    layer: str
    source: str
    phase: str
    cycles: dict[str, int]


@dataclass(frozen=True, repr=False)
class Report:
    """Whether a step fits, and an estimate of one call's time.

    Each `cycles_by_*` adds up to `cycles`: of IPUs that work at once, the slowest one counts.
    """

    target: str
    fits: bool
    peak_tile_bytes: int
    tile_bytes: int
    streaming_capacity: int
    cycles: int
    seconds: float
    samples: int
    samples_per_second: float
    ipus: int
    replicas: int
    stages: int
    cycles_by_kind: dict[str, int]
    cycles_by_phase: dict[str, int]
    cycles_by_layer: dict[str, int]
    memory: list[IpuMemory]
    advice: list[str]
    timeline: list[Span]
    operations: list[Operation]

    @property
    def fullest(self) -> IpuMemory:
        """The IPU whose fullest tile needs the most."""
        return max(self.memory, key=lambda memory: memory.peak_tile_bytes)

    def __str__(self) -> str:
        from tilegrad_sim.report.text import describe

        return describe(self)

    def __repr__(self) -> str:
        return f"<Report: fits={self.fits}, {self.peak_tile_bytes} bytes, {self.cycles} cycles>"

    def _repr_html_(self) -> str:
        from tilegrad_sim.report.page import inline

        return inline(self)

    def to_dict(self) -> dict[str, Any]:
        """Everything, in types that JSON has."""
        result: dict[str, Any] = json.loads(json.dumps(asdict(self)))
        return result

    def save(self, path: StrPath) -> None:
        """Writes a self-contained `.html` page, or `.json`."""
        from tilegrad_sim.report.page import render

        suffix = Path(path).suffix.lower()
        if suffix not in (".html", ".json"):
            raise Error(f"A report is saved as .html or .json, but {path} is neither.")
        text = render(self) if suffix == ".html" else json.dumps(asdict(self))
        write_whole(path, text.encode())

    def save_trace(self, path: StrPath) -> None:
        """Writes Chrome trace JSON, which Perfetto opens."""
        from tilegrad_sim.report.trace import trace_of

        write_whole(path, json.dumps(trace_of(self)).encode())


class OutOfMemoryError(Error):
    """A step that does not fit the simulated IPUs. `report` has the details."""

    def __init__(self, report: Report, preface: str = "") -> None:
        from tilegrad_sim.report.text import explain_overflow

        super().__init__(preface + explain_overflow(report))
        self.report, self._preface = report, preface

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.report, self._preface)
