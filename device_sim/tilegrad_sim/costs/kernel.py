"""The cost of running something on the tiles."""

from __future__ import annotations

from collections.abc import Callable
from operator import add
from typing import NamedTuple


class Cycles(NamedTuple):
    """Bulk-synchronous phases by kind, each as long as its slowest tile takes."""

    compute: float = 0
    exchange: float = 0
    sync: float = 0
    links: float = 0
    host: float = 0

    @property
    def total(self) -> float:
        """Of all kinds."""
        return sum(self)

    def plus(self, other: Cycles) -> Cycles:
        """The sum, kind by kind."""
        return Cycles(*map(add, self, other))

    def times(self, factor: float) -> Cycles:
        """Each kind scaled."""
        return Cycles(*(a * factor for a in self))


class Kernel(NamedTuple):
    """The time that something takes, and the memory that it needs meanwhile."""

    cycles: Cycles = Cycles()
    scratch: int = 0
    """Bytes on each of `tiles` tiles while it runs."""
    tiles: int = 0
    exchanges: float = 0
    """Each is timed at compile time, so it needs code. One is as much as an operand's takes."""
    doubt: int = 0
    """How much more scratch another compiler's plan could take, at about the same speed."""
    planned: Callable[[float], Kernel] | None = None
    """A product's part of it that depends on the memory proportion, for any proportion."""

    def then(self, other: Kernel) -> Kernel:
        """This one and then the other, which reuses the scratch."""
        larger = self if self.scratch >= other.scratch else other
        exchanges = self.exchanges + other.exchanges
        return Kernel(
            self.cycles.plus(other.cycles),
            larger.scratch,
            larger.tiles,
            exchanges,
            max(self.doubt, other.doubt),
        )

    def feeding(self, other: Kernel) -> Kernel:
        """As `then`, but this one's scratch is the other's operand and so stays live."""
        tiles = max(self.tiles, other.tiles)
        return self.then(other)._replace(scratch=self.scratch + other.scratch, tiles=tiles)

    def repeated(self, count: float) -> Kernel:
        """In a loop, which adds neither scratch nor code."""
        return self._replace(cycles=self.cycles.times(count))


def divide_up(a: int, b: int) -> int:
    """`a / b`, rounded up."""
    return -(-a // b)
