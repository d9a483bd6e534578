"""Tensors that are not whole on the chip: in streaming memory, or sharded over the replicas."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import RANDOM_STATE
from tilegrad_sim.costs.kernel import Kernel, divide_up
from tilegrad_sim.costs.transfers import ring, streamed
from tilegrad_sim.lowering.tasks import FORWARD, UPDATE, Task, Tensor, readers
from tilegrad_sim.settings import Location, Role, Settings

_SHARDABLE = (Role.WEIGHT, Role.OPTIMIZER)
_NORMS = {"LambUpdate": 2}
"""The norms of a whole tensor that an update takes, each by an all-reduce over the shards."""


def insert_streaming(
    tasks: Sequence[Task], settings: Settings, ipus: int
) -> tuple[list[Task], dict[int, int]]:
    """Loads them before each use and stores them after each write. Gives the bytes off each IPU."""
    streaming = _Streaming(tasks, settings, ipus)
    result = [new for task in tasks for new in streaming.around(task)]
    held = {ipu: sum(sizes.values()) for ipu, sizes in streaming.held.items()}
    if (most := max(held.values(), default=0)) and not settings.target.streaming_bytes:
        raise Error(
            f"The target {settings.target.name} has no streaming memory, but {most:,} bytes are "
            "placed off chip. Use useOnChipStorage(True), or another target."
        )
    return result, held


class _Streaming:
    def __init__(self, tasks: Sequence[Task], settings: Settings, ipus: int) -> None:
        self._settings, self._ipus = settings, ipus
        self._saved = {x for x, users in readers(tasks).items() if users[-1].phase != FORWARD}
        self._saved &= {y for task in tasks if task.phase == FORWARD for y in task.writes}
        tensors = {x for task in tasks for x in (*task.reads, *task.writes)}
        located = (x for x in tensors if x.storage.role in settings.locations)
        self._placed = {
            x for x in located if self._is_off_chip(x.storage) or self._is_sharded(x.storage)
        }
        self._shards: dict[Tensor, Tensor] = {}
        self.held: dict[int, dict[Tensor, int]] = {}

    def around(self, task: Task) -> list[Task]:
        """The task, with the transfers that must come before and after it."""
        if self._placed.isdisjoint((*task.reads, *task.writes)):
            return [task]
        before: list[Task] = []
        reads = {x: self._fetched(x, task, before) for x in dict.fromkeys(task.reads)}
        writes = {y: self._written(y) for y in task.writes}
        leaving = [(y, new) for y, new in writes.items() if self._is_off_chip(y.storage)]
        if task.name == "Accumulate" and self._is_off_chip(total := task.reads[0]):
            leaving.append((total, reads[total]))
        after = [self._transfer("Store", task, y, (new,), ()) for y, new in leaving]
        kernel = task.kernel
        if task.phase == UPDATE and any(self._is_sharded(x.storage) for x in task.reads):
            replicas = self._settings.replicas  # each updates its own part
            kernel = kernel.repeated(1 / replicas)._replace(scratch=kernel.scratch // replicas)
            rings = 2 * _NORMS.get(task.name, 0)
            kernel = kernel.then(Kernel(ring(self._settings, 0, self._ipus).times(rings)))
        new_reads, new_writes = tuple(map(reads.__getitem__, task.reads)), tuple(writes.values())
        return [*before, replace(task, kernel=kernel, reads=new_reads, writes=new_writes), *after]

    def _location(self, x: Tensor) -> Location:
        return self._settings.locations.get(x.role, Location())

    def _is_off_chip(self, x: Tensor) -> bool:
        location = self._location(x)
        is_kept = x.role is not Role.ACTIVATION or x in self._saved
        is_large = x.elements >= location.least_off_chip and x.name != RANDOM_STATE
        return location.off_chip and is_kept and is_large

    def _is_sharded(self, x: Tensor) -> bool:
        location = self._location(x)
        is_large = x.elements >= location.least_sharded
        return (
            location.sharded and is_large and x.role in _SHARDABLE and self._settings.replicas > 1
        )

    def _shard(self, x: Tensor) -> Tensor:
        if self._is_sharded(x) and x not in self._shards:
            self._shards[x] = replace(x, size=divide_up(x.size, self._settings.replicas))
        return self._shards.get(x, x)

    def _written(self, y: Tensor) -> Tensor:
        if y.replaces and self._is_off_chip(y.replaces):
            return self._shard(y.replaces).copy(Role.FETCHED)
        if y.replaces:
            y.replaces = self._shard(y.replaces)
        return y

    def _fetched(self, x: Tensor, task: Task, before: list[Task]) -> Tensor:
        if x not in self._placed:
            return x
        stored = x.storage
        here = self._shard(stored) if self._is_sharded(stored) else x
        is_fresh = stored.role is Role.ACTIVATION and task.phase == FORWARD
        if self._is_off_chip(stored) and not is_fresh:
            here = self._shard(stored).copy(Role.FETCHED)
            before.append(self._transfer("Load", task, stored, (), (here,)))
        if self._is_sharded(stored) and task.phase != UPDATE:
            kernel = Kernel(ring(self._settings, x.size, self._ipus), exchanges=1)
            part, here = here, x.copy(Role.FETCHED)
            before.append(_beside(task, "AllGather", kernel, (part,), (here,)))
        return here

    def _transfer(
        self,
        name: str,
        task: Task,
        x: Tensor,
        reads: tuple[Tensor, ...],
        writes: tuple[Tensor, ...],
    ) -> Task:
        size = self._shard(x.storage).size
        self.held.setdefault(task.place.ipu, {})[x.storage] = size
        return _beside(task, name, streamed(self._settings, size), reads, writes)


def _beside(
    task: Task, name: str, kernel: Kernel, reads: tuple[Tensor, ...], writes: tuple[Tensor, ...]
) -> Task:
    code = (name, (*reads, *writes)[0].size)
    return Task(name, kernel, reads, writes, task.origin, task.phase, task.place, code)
