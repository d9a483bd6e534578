"""When each IPU does what, and what a pipeline must keep meanwhile.

A micro-batch passes through slots: the forward stages, and in training back again, with the last
stage's two passes in one slot. In a pipeline every slot works on another micro-batch, and all move
on together. Otherwise one micro-batch passes through them all before the next starts.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.lowering.tasks import FORWARD, UPDATE, Task, readers
from tilegrad_sim.settings import Execution, Role, Settings

UPDATE_SLOT = -1
Work = tuple[int, int]
"""An IPU and a slot."""


class Beat(NamedTuple):
    """Work that starts together, `repeats` times over. It lasts as long as `critical` does."""

    repeats: int
    work: Sequence[Work]
    critical: Sequence[Work]


@dataclass(frozen=True)
class Pipeline:
    """The stages of one replica. A single stage is a pipeline too."""

    stages: int
    is_training: bool
    settings: Settings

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
        for task in tasks:
            result.append(task)
            for y in task.writes if task.phase != UPDATE else ():
                wait = max(map(self.slot, users.get(y, [task]))) - self.slot(task)
                if wait > 0 and not y.replaces:
                    y.replaces = stash = y.copy(Role.STASH)
                    stash.size *= min(wait + 1, self.micro_batches)
                    stash.tiles = tiles.spread(target, stash.size)
                    cycles = tiles.share(y.size, y.tiles) / target.copy_bytes_per_cycle
                    kernel = tiles.compute(target, cycles).repeated(2)  # in, and out again
                    code = ("Stash", y.size)
                    stashing = replace(task, name="Stash", kernel=kernel, code=code)
                    result.append(replace(stashing, reads=(y,), writes=()))
        return result

    def beats(self, cycles: dict[Work, float]) -> list[Beat]:
        """One round. Their number does not grow with the micro-batches."""
        count, slots = self.micro_batches, self.slots
        passes = sorted((w for w in cycles if w[1] != UPDATE_SLOT), key=lambda w: w[1])
        beats = [Beat(count, passes, passes)]
        if self.overlaps:
            edges = sorted({*range(slots), *range(count, count + slots)})
            beats = [
                _together(stop - start, [w for w in passes if 0 <= start - w[1] < count], cycles)
                for start, stop in pairwise(edges)
            ]
        updates = [work for work in cycles if work[1] == UPDATE_SLOT]
        return [*beats, _together(1, updates, cycles)] if updates else beats


def _together(count: int, work: Sequence[Work], cycles: dict[Work, float]) -> Beat:
    busy: dict[int, float] = defaultdict(float)
    for ipu, slot in work:
        busy[ipu] += cycles[ipu, slot]
    slowest = max(busy, key=busy.__getitem__, default=0)
    return Beat(count, work, [w for w in work if w[0] == slowest])


def overlap(tasks: Sequence[Task], names: Collection[str]) -> list[Task]:
    """Of transfers that other tiles make meanwhile, only what outlasts the compute shows."""
    streams = {task for task in tasks if task.name in names and task.phase != UPDATE}
    moving = sum(task.kernel.cycles.total for task in streams)
    working = sum(t.kernel.cycles.total for t in tasks if t not in streams and t.phase != UPDATE)
    shown = max(0, 1 - working / moving) if moving else 0

    def hidden(kernel: Kernel) -> Kernel:
        return kernel.repeated(shown)

    return [replace(t, kernel=hidden(t.kernel)) if t in streams else t for t in tasks]
