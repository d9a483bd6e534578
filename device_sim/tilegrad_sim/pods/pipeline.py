"""When each IPU does what, and what a pipeline must keep meanwhile.

A micro-batch passes through slots: the forward stages, and in training back again, with the last
stage's two passes in one slot. In a pipeline every slot works on another micro-batch, and all move
on together. Otherwise one micro-batch passes through them all before the next starts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import NamedTuple

from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.lowering.tasks import FORWARD, UPDATE, Task, readers
from tilegrad_sim.settings import Execution, Role, Settings

UPDATE_SLOT = -1
Work = tuple[int, int]
"""An IPU and a slot."""


OVERLAP = "overlap"
"""The hint of steps in a pipeline that the program spells out. Its value is an `Overlap`."""


class Overlap(NamedTuple):
    """Slots that work at once, until so many micro-batches have passed them all."""

    slots: range
    micro_batches: int


class Beat(NamedTuple):
    """Work that starts together, `repeats` times over. It lasts as long as `critical` does."""

    repeats: int
    work: Sequence[Work]
    critical: Sequence[Work]
    at_once: bool
    """Whether its IPUs work at the same time."""


@dataclass(frozen=True)
class Pipeline:
    """The stages of one replica. A single stage is a pipeline too."""

    stages: int
    is_training: bool
    settings: Settings
    explicit: Sequence[Overlap] = ()

    @property
    def overlaps(self) -> bool:
        """Whether several stages work at once."""
        return self.settings.execution is Execution.PIPELINED and self.stages > 1

    @property
    def slots(self) -> int:
        """How many a micro-batch passes through."""
        return 2 * self.stages - 1 if self.is_training else self.stages

    @property
    def micro_batches(self) -> int:
        """From filling to draining."""
        settings = self.settings
        return settings.accumulation if self.is_training else settings.device_iterations

    @property
    def runs(self) -> Sequence[Overlap]:
        """The slots that overlap, in order."""
        return [Overlap(range(self.slots), self.micro_batches)] if self.overlaps else self.explicit

    @property
    def rounds(self) -> int:
        """How often a call fills and drains it."""
        return self.settings.device_iterations if self.is_training else 1

    def slot(self, task: Task) -> int:
        """The one in which a task runs."""
        if task.phase == UPDATE:
            return UPDATE_SLOT if self.is_training else 0
        return task.place.stage if task.phase == FORWARD else self.slots - 1 - task.place.stage

    def insert_stashes(self, tasks: Sequence[Task]) -> list[Task]:
        """What a later slot reads is kept for every micro-batch that is on its way there."""
        users, result, target = readers(tasks), [], self.settings.compute_target
        runs = {slot: run for run in self.runs for slot in run.slots}
        for task in tasks:
            result.append(task)
            if task.phase == UPDATE or not (run := runs.get(slot := self.slot(task))):
                continue
            for y in task.writes:
                later = (x for x in map(self.slot, users.get(y, ())) if x in run.slots)
                wait = max(later, default=slot) - slot
                if wait > 0 and not y.replaces:
                    y.replaces = stash = y.copy(Role.STASH)
                    stash.size *= min(wait + 1, run.micro_batches)
                    stash.tiles = tiles.spread(target, stash.size)
                    cycles = tiles.share(y.size, y.tiles) / target.copy_bytes_per_cycle
                    kernel = tiles.compute(target, cycles).repeated(2)  # in, and out again
                    code = ("Stash", y.size)
                    stashing = replace(task, name="Stash", kernel=kernel, code=code)
                    result.append(replace(stashing, reads=(y,), writes=()))
        return result

    def beats(self, cycles: dict[Work, float]) -> list[Beat]:
        """One round. Their number does not grow with the micro-batches."""
        passes = sorted((w for w in cycles if w[1] != UPDATE_SLOT), key=lambda w: w[1])
        runs, beats = {slot: run for run in self.runs for slot in run.slots}, list[Beat]()
        for run, (*work,) in groupby(passes, lambda w: runs.get(w[1])):
            in_turn = [Beat(self.micro_batches, work, work, at_once=False)]
            beats += _overlapping(run, work, cycles) if run else in_turn
        updates = [work for work in cycles if work[1] == UPDATE_SLOT]
        return [*beats, _together(1, updates, cycles)] if updates else beats


def _together(count: int, work: Sequence[Work], cycles: dict[Work, float]) -> Beat:
    busy: dict[int, float] = defaultdict(float)
    for ipu, slot in work:
        busy[ipu] += cycles[ipu, slot]
    slowest = max(busy, key=busy.__getitem__, default=0)
    return Beat(count, work, [w for w in work if w[0] == slowest], at_once=True)


def _overlapping(run: Overlap, work: Sequence[Work], cycles: dict[Work, float]) -> Iterator[Beat]:
    """Filling, full and draining."""
    count = run.micro_batches
    for start, stop in pairwise(sorted({*run.slots, *(slot + count for slot in run.slots)})):
        yield _together(stop - start, [w for w in work if 0 <= start - w[1] < count], cycles)


def overlap(tasks: Sequence[Task], names: Collection[str]) -> list[Task]:
    """Of transfers that other tiles make meanwhile, only what outlasts the compute shows."""
    streams = {task for task in tasks if task.name in names and task.phase != UPDATE}
    moving = sum(task.kernel.cycles.total for task in streams)
    working = sum(t.kernel.cycles.total for t in tasks if t not in streams and t.phase != UPDATE)
    shown = max(0, 1 - working / moving) if moving else 0

    def hidden(kernel: Kernel) -> Kernel:
        return kernel.repeated(shown)

    return [replace(t, kernel=hidden(t.kernel)) if t in streams else t for t in tasks]
