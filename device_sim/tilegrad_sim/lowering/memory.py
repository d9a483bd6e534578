"""What each tile of one IPU holds while its tasks run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.values import Origin
from tilegrad_sim import _native
from tilegrad_sim.costs.classes import PRODUCTS
from tilegrad_sim.costs.tiles import share
from tilegrad_sim.lowering.tasks import PERSISTENT, Task, Tensor
from tilegrad_sim.settings import Role, Settings

OVERHEADS = (Role.CODE, Role.GAPS)
ALWAYS_LIVE = (Role.CODE, *PERSISTENT)


class Allocation(NamedTuple):
    """`size` bytes on each of `tiles` tiles from `first_tile` on, in the steps [start, stop)."""

    start: int
    stop: int
    first_tile: int
    tiles: int
    size: int
    tensor: Tensor


@dataclass
class Memory:
    """Each tile's peak and its step, and each step's fullest tile and total, in bytes."""

    tasks: Sequence[Task]
    allocations: Sequence[Allocation]
    tile_peaks: NDArray
    tile_peak_steps: NDArray
    worst_by_step: NDArray
    total_by_step: NDArray

    @property
    def most_tile_bytes(self) -> int:
        """The fullest tile's need if each product had the hungriest of its likely plans."""
        doubts = [task.kernel.doubt for task in self.tasks] or [0]
        return int((self.worst_by_step + doubts).max())

    def held(self, tile: int, step: int) -> list[Allocation]:
        """What is on a tile during a step."""
        count = len(self.tile_peaks)
        live = (a for a in self.allocations if a.start <= step < a.stop)
        return [a for a in live if (tile - a.first_tile) % count < a.tiles]


def exchange_code_bytes(tasks: Sequence[Task], settings: Settings) -> int:
    """On each tile. Repeated layers share their exchanges."""
    exchanges = sum({task.code: task.kernel.exchanges for task in tasks}.values())
    return round(exchanges * settings.target.exchange_code_bytes)


def code_bytes(tasks: Sequence[Task], settings: Settings) -> int:
    """On each tile. Repeated layers share their kernels too."""
    target = settings.target
    kinds = {(t.name, *(y.dtype for y in t.writes[:1])) for t in tasks if t.kernel.cycles.compute}
    return (
        target.reserved_bytes
        + len(kinds) * target.kernel_code_bytes
        + exchange_code_bytes(tasks, settings)
        + len(tasks) * target.call_code_bytes
    )


def account(tasks: Sequence[Task], settings: Settings) -> Memory:
    """Lays out what one IPU's tasks need, and adds it up."""
    count, steps = settings.compute_target.tiles, max(len(tasks), 1)
    code = Tensor("code", (), "", 0, count, Role.CODE, Origin())
    allocations = [Allocation(0, steps, 0, count, code_bytes(tasks, settings), code)]
    cursor = 0

    def allocate(start: int, stop: int, tiles: int, size: int, tensor: Tensor) -> None:
        """Small tensors take turns round the tiles. Large ones start at 0, unless dithered."""
        nonlocal cursor
        rotates = settings.dithering or 2 * tiles <= count
        allocations.append(Allocation(start, stop, cursor * rotates, tiles, size, tensor))
        cursor = (cursor + tiles * rotates) % count

    for tensor, (start, stop) in _lifetimes(tasks).items():
        allocate(start, stop, tensor.tiles, share(tensor.size, tensor.tiles), tensor)
    for step, task in enumerate(tasks):
        if size := task.kernel.scratch:
            tiles = task.kernel.tiles
            scratch = Tensor(task.name, (), "", size * tiles, tiles, Role.SCRATCH, task.origin)
            allocate(step, step + 1, tiles, size, scratch)
            # Operands and sums begin in separate memory elements. Beside small ones there is room.
            if task.name in (*PRODUCTS, "Scan") and (gap := min(size, settings.target.gap_bytes)):
                gaps = Tensor("gaps", (), "", 0, tiles, Role.GAPS, Origin())
                allocations.append(allocations[-1]._replace(size=gap, tensor=gaps))
    table = np.array([allocation[:5] for allocation in allocations], np.int64)
    return Memory(tasks, allocations, *_native.account(table, count, steps))


def passing_bytes(memory: Memory) -> int:
    """The most that a tile holds beyond what is always live."""
    tile = int(memory.tile_peaks.argmax())
    held = memory.held(tile, int(memory.tile_peak_steps[tile]))
    return sum(a.size for a in held if a.tensor.role not in (*ALWAYS_LIVE, Role.GAPS))


def _lifetimes(tasks: Sequence[Task]) -> dict[Tensor, tuple[int, int]]:
    first: dict[Tensor, int] = {}
    stop: dict[Tensor, int] = {}
    for step, task in enumerate(tasks):
        for tensor in (*task.reads, *task.writes):
            first.setdefault(tensor.storage, step)
            stop[tensor.storage] = step + 1
    for step, task in enumerate(tasks):
        for y in task.writes if task.in_place else ():
            spare = (x for x in task.reads if stop.get(x) == step + 1 and x.size == y.size)
            if not y.replaces and (x := next((x for x in spare if x.role not in PERSISTENT), None)):
                stop[x] = step
    always = 0, len(tasks)
    return {x: always if x.role in PERSISTENT else (first[x], stop[x]) for x in first}
