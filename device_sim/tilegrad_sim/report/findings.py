"""The simulator's findings, as plain data."""

from __future__ import annotations

from dataclasses import dataclass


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

    @property
    def fullest(self) -> IpuMemory:
        """The IPU whose fullest tile needs the most."""
        return max(self.memory, key=lambda memory: memory.peak_tile_bytes)
