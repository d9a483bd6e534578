"""The lowered program: tensors mapped onto tiles, and the tasks that read and write them."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple

from tilegrad_compiler.core.values import Origin
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.settings import Role

FORWARD, RECOMPUTE, BACKWARD, UPDATE = "forward", "recompute", "backward", "update"
STATE = frozenset({Role.WEIGHT, Role.OPTIMIZER, Role.ACCUMULATOR})
"""Its size follows from the model alone, whatever a compiler does."""
PERSISTENT = STATE | {Role.CONSTANT, Role.STASH}


class Place(NamedTuple):
    """A stage, counted from 0, and its IPU within a replica."""

    stage: int = 0
    ipu: int = 0


@dataclass(eq=False)
class Tensor:
    """Memory that is spread over tiles."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    size: int
    """In bytes, divided evenly over `tiles` tiles."""
    tiles: int
    role: Role
    origin: Origin
    layout: Hashable = None
    """Tensors with equal layouts have matching elements on the same tiles. None is undecided."""
    turned: bool = False
    """Whether a product chose to store another axis innermost than the last."""
    checkpoint: bool = False
    replaces: Tensor | None = None
    """The state that this is the next value of, and is written over."""

    def __post_init__(self) -> None:
        self.elements = math.prod(self.shape)

    @property
    def storage(self) -> Tensor:
        """The tensor whose memory this one occupies."""
        return self.replaces or self

    def copy(self, role: Role) -> Tensor:
        """One like it, in memory of its own."""
        given = self.name, self.shape, self.dtype, self.size, self.tiles
        return Tensor(*given, role, self.origin, self.layout, self.turned)


@dataclass(eq=False)
class Task:
    """A kernel at its place in the program."""

    name: str
    kernel: Kernel
    reads: tuple[Tensor, ...]
    writes: tuple[Tensor, ...]
    origin: Origin
    phase: str
    place: Place
    code: Hashable = None
    """Tasks with equal code share one copy of it."""
    in_place: bool = False
    """Whether it can write over an operand that it is the last to read."""

    def reading(self, reads: tuple[Tensor, ...]) -> Task:
        """This task itself, if they are its own."""
        return self if reads == self.reads else replace(self, reads=reads)


def producers(tasks: Iterable[Task]) -> dict[Tensor, Task]:
    """The task that writes each tensor."""
    return {tensor: task for task in tasks for tensor in task.writes}


def readers(tasks: Iterable[Task]) -> dict[Tensor, list[Task]]:
    """The tasks that read each tensor, in order."""
    found: dict[Tensor, list[Task]] = {}
    for task in tasks:
        for tensor in dict.fromkeys(task.reads):
            found.setdefault(tensor, []).append(task)
    return found
