"""Times each operator and each node of the backward pass. Times are in microseconds."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from typing import Any, Self

from tilegrad.eager._core.context import Switch, timer

__all__ = ["EventList", "FunctionEvent", "profile", "record_function"]


@dataclass
class _Interval:
    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


@dataclass
class FunctionEventAvg:
    """The events of one name, added up. `self` times leave out the events inside them."""

    key: str
    count: int = 0
    cpu_time_total: float = 0
    self_cpu_time_total: float = 0


class FunctionEvent(FunctionEventAvg):
    """One run of an operator, a backward node or a `record_function` block."""

    def __init__(self, name: str, start: float) -> None:
        super().__init__(name, count=1)
        self.name, self.time_range = name, _Interval(start, start)


class EventList(list[Any]):
    """Events, or their totals by name."""

    def key_averages(self) -> EventList:
        """One total for each name."""
        totals: dict[str, FunctionEventAvg] = {}
        for event in self:
            total = totals.setdefault(event.key, FunctionEventAvg(event.key))
            total.count += event.count
            total.cpu_time_total += event.cpu_time_total
            total.self_cpu_time_total += event.self_cpu_time_total
        return EventList(totals.values())

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The events as text, in descending order of the attribute `sort_by`."""
        events = sorted(self, key=attrgetter(sort_by), reverse=True) if sort_by else self
        width = max((len(event.key) for event in events), default=4)
        rows = [
            f"{e.key:{width}} {e.self_cpu_time_total:12.1f}us "
            f"{e.cpu_time_total:12.1f}us {e.count:10}"
            for e in (events if row_limit < 0 else events[:row_limit])
        ]
        return "\n".join([f"{'Name':{width}} {'Self CPU':>14} {'CPU total':>14} # of Calls", *rows])


class profile:
    """Collects `function_events`, in the order in which they start."""

    def __init__(self, enabled: bool = True) -> None:
        self.function_events = EventList()
        self._switch = Switch(timer, self._timed if enabled else timer.get())
        self._open: list[FunctionEvent] = []
        self._origin = time.perf_counter()

    def __enter__(self) -> Self:
        self._switch.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._switch.__exit__()

    def __str__(self) -> str:
        return self.table()

    def key_averages(self) -> EventList:
        """One total for each name."""
        return self.function_events.key_averages()

    def table(self, sort_by: str | None = None, row_limit: int = 100) -> str:
        """The events as text, in descending order of the attribute `sort_by`."""
        return self.function_events.table(sort_by, row_limit)

    def _now(self) -> float:
        return (time.perf_counter() - self._origin) * 1e6

    @contextmanager
    def _timed(self, name: str) -> Iterator[None]:
        event = FunctionEvent(name, self._now())
        self.function_events.append(event)
        self._open.append(event)
        try:
            yield
        finally:
            self._open.pop()
            event.time_range.end = self._now()
            event.cpu_time_total = event.time_range.elapsed_us()
            event.self_cpu_time_total += event.cpu_time_total
            if self._open:
                self._open[-1].self_cpu_time_total -= event.cpu_time_total


@contextmanager
def record_function(name: str) -> Iterator[None]:
    """Makes a block an event of its own."""
    with timed(name) if (timed := timer.get()) else nullcontext():
        yield
