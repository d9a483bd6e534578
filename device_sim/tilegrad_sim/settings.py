"""What the simulator needs to know besides the graph."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import NamedTuple

from tilegrad_sim.targets.target import Target

DEFAULT_PROPORTION = 0.6
MERGING = "replicatedCollectivesSettings.mergeAllReduceCollectives"
"""PopART's key for `Settings.merges_all_reduces`."""


class Role(Enum):
    """What memory is used for."""

    CODE = "code and stacks"
    GAPS = "gaps"
    WEIGHT = "weights"
    OPTIMIZER = "optimizer state"
    ACCUMULATOR = "gradient accumulators"
    CONSTANT = "constants"
    STASH = "pipeline stashes"
    INPUT = "inputs"
    ACTIVATION = "activations"
    GRADIENT = "gradients"
    FETCHED = "copies from off the chip"
    SCRATCH = "scratch"

    __hash__ = object.__hash__  # Enum's is written in Python, and every tensor's role is looked up


class Execution(Enum):
    """How stages share time."""

    PIPELINED = "pipelined"
    SHARDED = "sharded"
    PHASED = "phased"
    EXPLICIT = "explicit"
    """They take turns, but for those whose steps have the hint `OVERLAP`."""


class Location(NamedTuple):
    """Where the tensors of one role live. Those with fewer elements than given stay as they are."""

    off_chip: bool = False
    sharded: bool = False
    least_off_chip: int = 2
    least_sharded: int = 8192


@dataclass(frozen=True)
class Settings:
    """An executor's options, in the simulator's terms."""

    target: Target
    device_iterations: int = 1
    accumulation: int = 1
    replicas: int = 1
    returned: int = 1
    """The micro-batches of one replica whose results go to the host in a call."""
    half_partials: Collection[str] = ()
    """Which of "matmul" and "conv" add up in float16."""
    float8: str | None = None
    """With "weights", products' weights are stored so. With "products", also multiplied so."""
    accumulator_bytes: int = 4
    """Per element."""
    proportions: Mapping[int, float] = field(default_factory=dict)
    """The available memory proportion by IPU."""
    execution: Execution = Execution.PIPELINED
    recompute: bool = True
    """In a pipeline, and wherever there are checkpoints."""
    locations: Mapping[Role, Location] = field(default_factory=dict)
    remote_bytes: Mapping[int, int] = field(default_factory=dict)
    """What the program itself keeps in each IPU's streaming memory."""
    io_tiles: int = 0
    overlapped: Collection[str] = ()
    """The transfers that go on during compute: "FromHost", "ToHost", "Load" or "Store"."""
    synthetic_data: bool = False
    dithering: bool = False
    merges_all_reduces: bool = False

    @property
    def returning(self) -> float:
        """The share of the micro-batches whose results go to the host."""
        return self.returned / (self.device_iterations * self.accumulation)

    @property
    def compute_target(self) -> Target:
        """The target without its I/O tiles."""
        return self.target.replace(tiles=self.target.tiles - self.io_tiles)
