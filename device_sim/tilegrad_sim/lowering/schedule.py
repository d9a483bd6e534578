"""The order of the tasks, and what training adds to them: accumulation and recomputation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import partial

from tilegrad_compiler.core.dataflow import makers_in_order
from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.classes import RATES
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.lowering.tasks import (
    BACKWARD,
    FORWARD,
    PERSISTENT,
    RECOMPUTE,
    UPDATE,
    Task,
    Tensor,
    producers,
    readers,
)
from tilegrad_sim.settings import Role, Settings


def accumulate(tasks: Sequence[Task], settings: Settings) -> list[Task]:
    """Adds each gradient to a tensor that is always live, from which the update reads."""
    target, makers, users = settings.compute_target, producers(tasks), readers(tasks)
    totals: dict[Tensor, Tensor] = {}
    additions: dict[Task, list[Task]] = {}
    dropped: set[Task] = set()

    def add_up(gradient: Tensor, total: Tensor, ipu: int) -> None:
        maker = makers[gradient]
        is_sum = maker.name == "Add" and len(users[gradient]) == 1
        if is_sum and all(x in makers and x.shape == gradient.shape for x in maker.reads):
            dropped.add(maker)  # a tied weight's terms need not wait for each other
            for term in maker.reads:
                add_up(term, total, ipu)
            return
        rate = RATES["Add"][total.size > 2 * total.elements]
        move = tiles.receive(target, tiles.share(gradient.size, total.tiles), total.tiles)
        kernel = move.then(tiles.elementwise(target, total.elements, total.tiles, rate))
        place = maker.place._replace(ipu=ipu)
        task = Task("Accumulate", kernel, (total, gradient), (), maker.origin, BACKWARD, place)
        task.code = (task.name, total.shape)
        additions.setdefault(maker, []).append(task)

    for gradient, maker in makers.items():
        updates = [task for task in users.get(gradient, ()) if task.phase == UPDATE]
        if maker.phase == BACKWARD and updates:
            width = settings.accumulator_bytes
            total = totals[gradient] = gradient.copy(Role.ACCUMULATOR)
            total.name, total.dtype = "accumulator", f"float{8 * width}"
            total.size = total.elements * width
            total.tiles = tiles.spread(target, total.size)
            add_up(gradient, total, maker.place.ipu)

    result = []
    for task in tasks:
        if task.phase == UPDATE:
            for x in task.reads:  # scaling and clipping are done in place
                total = totals.get(x, x).storage
                is_last = task.in_place and users[x][-1] is task and len(task.writes) == 1
                if is_last and total.role is Role.ACCUMULATOR:
                    y = task.writes[0]
                    y.replaces = y.replaces or (total if y.elements == total.elements else None)
            task = task.reading(tuple(totals.get(x, x) for x in task.reads))
        if task not in dropped:
            result += [task, *additions.get(task, ())]
    return result


def add_rows_in_place(tasks: Sequence[Task]) -> None:
    """An embedding's gradient goes straight to its accumulator, or by plain SGD to the table."""
    users = readers(tasks)
    for task in (task for task in tasks if task.name == "GatherGrad"):
        match users.get(task.writes[0]):
            case [Task(name="Accumulate") as user] | [
                Task(name="SgdUpdate", writes=[_, _]) as user
            ]:
                task.writes[0].size, user.kernel = 0, Kernel()


def recompute(tasks: Sequence[Task], stages: Collection[int]) -> list[Task]:
    """In these stages the backward pass makes again what it needs, from the nearest checkpoints.

    What enters a stage is kept. So is all after the last checkpoint, which is needed at once.
    """
    forward = [task for task in tasks if task.phase == FORWARD]
    last_stage = max((task.place.stage for task in forward), default=0)
    marks = [i for i, task in enumerate(forward) if any(y.checkpoint for y in task.writes)]
    forgotten = {
        y: task
        for i, task in enumerate(forward)
        if task.place.stage in stages and task.name not in ("FromHost", "HostCall")
        if task.place.stage != last_stage or (marks and i <= marks[-1])
        for y in task.writes
        if not y.checkpoint
    }
    again: dict[tuple[Tensor, int], Tensor] = {}
    result: list[Task] = []

    def to_repeat(stage: int, x: Tensor) -> Task | None:
        maker = forgotten.get(x)
        return maker if maker and maker.place.stage == stage and (x, stage) not in again else None

    def reading_copies(task: Task, stage: int) -> tuple[Tensor, ...]:
        return tuple(again.get((x, stage), x) for x in task.reads)

    for task in tasks:
        if task.phase == BACKWARD:
            stage = task.place.stage
            for maker in makers_in_order(task.reads, partial(to_repeat, stage), lambda t: t.reads):
                copies = tuple(y.copy(y.role) for y in maker.writes)
                reads = reading_copies(maker, stage)
                result.append(replace(maker, reads=reads, writes=copies, phase=RECOMPUTE))
                again.update(zip(((y, stage) for y in maker.writes), copies, strict=True))
            task = task.reading(reading_copies(task, stage))
        result.append(task)
    return result


def order_for_memory(tasks: Sequence[Task], updates_last: bool) -> list[Task]:
    """Keeps the order, but runs a task as soon as it can if that frees more than it takes."""
    users, makers = readers(tasks), producers(tasks)
    position = {task: i for i, task in enumerate(tasks)}
    followers: dict[Task, list[Task]] = {task: [] for task in tasks}
    blockers: Counter[Task] = Counter()
    for task in tasks:
        before = {makers[x] for x in task.reads if x in makers}
        for y in task.writes:  # state is overwritten after its readers
            if y.replaces:
                before.update(t for t in users.get(y.replaces, ()) if position[t] < position[task])
        for other in before:
            followers[other].append(task)
        blockers[task] = len(before)
    unread = {tensor: len(found) for tensor, found in users.items()}

    def is_worth_hastening(task: Task, now: Task) -> bool:
        if task.phase != now.phase and not (task.phase == UPDATE and not updates_last):
            return False
        last_read = (x for x in set(task.reads) if unread[x] == 1 and not x.replaces)
        freed = sum(x.size for x in last_read if x.role not in PERSISTENT)
        taken = sum(y.size for y in task.writes if not y.replaces)
        return task.place.stage == now.place.stage and freed >= taken

    done: dict[Task, None] = {}
    for now in tasks:
        ready = [now]
        while ready:
            if (task := ready.pop()) not in done:
                done[task] = None
                for x in set(task.reads):
                    unread[x] -= 1
                blockers.subtract(followers[task])
                free = (t for t in reversed(followers[task]) if not blockers[t])
                ready += [t for t in free if is_worth_hastening(t, now)]
    return list(done)
