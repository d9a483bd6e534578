"""Orders a graph's work so that kernels which do not depend on each other share a launch."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from tilegrad_compiler.core.values import Value

Content = TypeVar("Content")


@dataclass(eq=False)
class Unit(Generic[Content]):
    content: Content
    reads: Sequence[Value]
    results: Sequence[Value]
    is_generated: bool = False
    is_light: bool = False
    """It makes nothing larger than it reads, so running it early costs little memory."""
    is_last: bool = False
    """It writes state, and so must wait for all that do not."""


def in_order(units: Sequence[Unit[Content]]) -> Iterator[list[Unit[Content]]]:
    """Each list is one launch, or one node. A kernel waits until a node needs it."""
    makers = {y: unit for unit in units for y in unit.results}
    before = {unit: {makers[x] for x in unit.reads if x in makers} for unit in units}
    done, waiting = set[Unit[Content]](), dict[Unit[Content], None]()

    def launch_until(needed: set[Unit[Content]]) -> Iterator[list[Unit[Content]]]:
        while not needed <= done:
            ready = [unit for unit in waiting if before[unit] <= done]
            assert ready, "a kernel needs what comes after it"
            yield ready
            done.update(ready)
            for unit in ready:
                del waiting[unit]

    for unit in units:  # such as the casts of weights, which then all take one launch
        if unit.is_light and not unit.is_last and before[unit] <= waiting.keys():
            waiting[unit] = None
    for unit in (x for x in units if x not in waiting and x not in done and not x.is_last):
        if unit.is_generated:
            waiting[unit] = None
        else:
            yield from launch_until(before[unit])
            yield [unit]
            done.add(unit)
    yield from launch_until(set(waiting))
    waiting.update(dict.fromkeys(unit for unit in units if unit.is_last))
    yield from launch_until(set(waiting))
