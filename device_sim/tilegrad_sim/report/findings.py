"""The simulator's findings, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal

Verdict = Literal["fits", "undecided", "overflows"]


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
    margin_below: int = 0
    margin_above: int = 0
    """By how many bytes `peak_tile_bytes` may be too high, and too low."""
    exchange_code_bytes: int = 0
    excess_code_bytes: int = 0
    """Beyond the region of a tile that code must lie in."""
    bytes_by_layer: dict[str, int] = field(default_factory=dict)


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
class Findings:
    """What a `Report` holds, and its text, page and trace show."""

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
    name: str = ""
    """Of the program, where a script has several."""
    release: str = ""
    """Of the simulator."""

    @property
    def verdict(self) -> Verdict:
        """Undecided if the capacity is within the margin of error. `fits` is the best guess."""
        if any(
            ipu.peak_tile_bytes - ipu.margin_below > self.tile_bytes
            or ipu.streaming_bytes > self.streaming_capacity
            for ipu in self.memory
        ):
            return "overflows"
        most = max(ipu.peak_tile_bytes + ipu.margin_above for ipu in self.memory)
        has_excess = any(ipu.excess_code_bytes for ipu in self.memory)
        return "undecided" if has_excess or most > self.tile_bytes else "fits"

    @property
    def fullest(self) -> IpuMemory:
        """The IPU whose fullest tile needs the most."""
        return max(self.memory, key=lambda memory: memory.peak_tile_bytes)
