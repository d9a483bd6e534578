"""Traffic between IPUs: copies from stage to stage, and the replicas' collectives."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilegrad_compiler.core.values import Origin
from tilegrad_sim.costs.kernel import Cycles, Kernel
from tilegrad_sim.costs.tiles import off_chip
from tilegrad_sim.costs.transfers import ring
from tilegrad_sim.lowering.tasks import FORWARD, PERSISTENT, UPDATE, Place, Task, Tensor
from tilegrad_sim.settings import Role, Settings
from tilegrad_sim.targets.target import Target

_KEPT_EVERYWHERE = 16  # bytes; hyper-parameters and the random state


def insert_copies(tasks: Sequence[Task], target: Target) -> list[Task]:
    """A tensor lives where it is first used, and is sent to the other IPUs that read it."""
    homes: dict[Tensor, Task] = {}
    copies: dict[tuple[Tensor, int, str], Tensor] = {}
    result: list[Task] = []

    def local(x: Tensor, task: Task) -> Tensor:
        home, is_state = homes.setdefault(x, task), x.role in PERSISTENT
        everywhere = x.role is Role.CONSTANT or (is_state and x.size <= _KEPT_EVERYWHERE)
        if everywhere or home.place.ipu == task.place.ipu:
            return x
        key = (x, task.place.ipu, task.phase if is_state else "")
        if key not in copies:
            copies[key] = copy = x.copy(Role.FETCHED if is_state else x.role)
            sender, stage = home, home.place.stage + (1 if home.phase == FORWARD else -1)
            if is_state or UPDATE in (home.phase, task.phase):  # a tied weight travels each time
                stage = task.place.stage
                sender = replace(task, place=Place(stage, home.place.ipu))
            seconds = target.link_seconds * abs(task.place.ipu - home.place.ipu)
            cycles = Cycles(links=off_chip(target, x.size, target.link_bytes_per_second, seconds))
            arrival = Place(stage, task.place.ipu)
            for name, kernel, reads, writes, place in (
                ("Send", Kernel(cycles, exchanges=1), (x,), (), sender.place),
                ("Receive", Kernel(exchanges=1), (), (copy,), arrival),
            ):
                code = (name, x.size)
                result.append(
                    Task(name, kernel, reads, writes, x.origin, sender.phase, place, code)
                )
        return copies[key]

    for task in tasks:
        result.append(task.reading(tuple(local(x, task) for x in task.reads)))
        homes.update(dict.fromkeys(task.writes, task))
    return result


def insert_all_reduce(tasks: Sequence[Task], settings: Settings, ipus: int) -> list[Task]:
    """Each IPU sums its accumulators with the other replicas', one by one unless they are merged.

    Sharded state takes a reduce-scatter and an all-gather instead, which cost the same.
    """
    is_sharded = any(location.sharded for location in settings.locations.values())
    totals: dict[int, dict[Tensor, None]] = {}
    for task in tasks:
        if task.name == "Accumulate":
            totals.setdefault(task.place.ipu, {})[task.reads[0]] = None
    sums = []
    for ipu, tensors in totals.items():
        count = 1 if settings.merges_all_reduces and not is_sharded else len(tensors)
        cycles = ring(settings, sum(x.size for x in tensors) / count, ipus).times(2 * count)
        kernel, origin = Kernel(cycles, exchanges=2), Origin(phase=UPDATE)
        sums.append(Task("AllReduce", kernel, (), (), origin, UPDATE, Place(0, ipu), "AllReduce"))
    updates = [task for task in tasks if task.phase == UPDATE]
    return [*(task for task in tasks if task.phase != UPDATE), *sums, *updates]
