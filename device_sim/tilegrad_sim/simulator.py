"""Takes a step through every stage of the simulator."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from tilegrad_compiler.core.values import Origin, Placement
from tilegrad_sim.lowering import memory, schedule
from tilegrad_sim.lowering.flattening import FlatStep
from tilegrad_sim.lowering.mapping import map_step
from tilegrad_sim.lowering.survey import Survey
from tilegrad_sim.lowering.tasks import BACKWARD, FORWARD, Place, Task
from tilegrad_sim.pods import links
from tilegrad_sim.pods.host import wait_for_host
from tilegrad_sim.pods.pipeline import OVERLAP, Beat, Overlap, Pipeline, Work, overlap
from tilegrad_sim.pods.streaming import insert_streaming
from tilegrad_sim.settings import Execution, Settings


@dataclass
class Simulation:
    """The tasks of one replica, with each IPU's memory and the beats of one round."""

    settings: Settings
    pipeline: Pipeline
    tasks: Sequence[Task]
    memory: dict[int, memory.Memory]
    streamed_bytes: dict[int, int]
    work_cycles: dict[Work, float]
    beats: Sequence[Beat]

    @property
    def critical_counts(self) -> dict[Work, int]:
        """How often in a call everything else waits for each piece of work."""
        counts: dict[Work, int] = defaultdict(int)
        for beat in self.beats:
            for work in beat.critical:
                counts[work] += beat.repeats * self.pipeline.rounds
        return counts

    @property
    def peak_tile_bytes(self) -> int:
        """Of the fullest tile of any IPU."""
        return max(int(held.tile_peaks.max()) for held in self.memory.values())

    @property
    def fits(self) -> bool:
        """Whether tile memory and streaming memory both suffice."""
        target, streamed = self.settings.target, max(self.streamed_bytes.values(), default=0)
        return self.peak_tile_bytes <= target.tile_bytes and streamed <= target.streaming_bytes

    @property
    def cycles(self) -> float:
        """Of one call."""
        return sum(self.work_cycles[work] * n for work, n in self.critical_counts.items())


def simulate(
    step: FlatStep,
    settings: Settings,
    moved: Mapping[str, Placement] | None = None,
    survey: Survey | None = None,
) -> Simulation:
    """`moved` puts blocks, by name, elsewhere than they were traced."""
    tasks = map_step(step, settings, _placer(step, settings, moved or {}), survey)
    stages = 1 + max((task.place.stage for task in tasks), default=0)
    ipus = 1 + max((task.place.ipu for task in tasks), default=0)
    pipeline = Pipeline(
        stages, any(task.phase == BACKWARD for task in tasks), settings, _explicit(step)
    )
    accumulates = pipeline.overlaps or settings.accumulation * settings.replicas > 1
    if accumulates:
        tasks = schedule.accumulate(tasks, settings)
    schedule.add_rows_in_place(tasks)
    if settings.recompute:
        tasks = schedule.recompute(tasks, _recomputed_stages(tasks, pipeline))
    tasks = schedule.order_for_memory(tasks, updates_last=accumulates)
    tasks = links.insert_copies(tasks, settings.target)
    if settings.replicas > 1:
        tasks = links.insert_all_reduce(tasks, settings, ipus)
    streamed = dict(settings.remote_bytes)
    if any(location.off_chip or location.sharded for location in settings.locations.values()):
        tasks, streamed = insert_streaming(tasks, settings, ipus)
    if pipeline.runs:
        tasks = pipeline.insert_stashes(tasks)
    if settings.overlapped:
        tasks = overlap(tasks, settings.overlapped)
    tasks = wait_for_host(tasks, pipeline, ipus)

    cycles: dict[Work, float] = defaultdict(float)
    for task in tasks:
        cycles[task.place.ipu, pipeline.slot(task)] += task.kernel.cycles.total
    held = {
        i: memory.account([t for t in tasks if t.place.ipu == i], settings) for i in range(ipus)
    }
    return Simulation(settings, pipeline, tasks, held, streamed, cycles, pipeline.beats(cycles))


def _placer(
    step: FlatStep, settings: Settings, moved: Mapping[str, Placement]
) -> Callable[[Origin], Place]:
    """Numbers the stages from 0. Neighbours on one IPU are one stage, unless they are phases."""
    if settings.execution is Execution.EXPLICIT:
        return lambda origin: Place(origin.placement.stage, origin.placement.ipu)
    traced = {s.origin.placement for s in step.steps if s.origin.phase == FORWARD}
    actual = {p: Place(q.stage, q.ipu) for p in traced for q in [moved.get(p.block, p)]}
    numbered: dict[Place, Place] = {}
    last: Place | None = None
    for place in sorted(set(actual.values())):
        is_phase = settings.execution is Execution.PHASED
        if last is None or last.ipu != place.ipu or is_phase:
            last = Place(last.stage + 1 if last else 0, place.ipu)
        numbered[place] = last
    places = {p: numbered[place] for p, place in actual.items()}
    first = min(places.values(), default=Place())
    return lambda origin: places.get(origin.placement, first)


def _explicit(step: FlatStep) -> list[Overlap]:
    found = (run for s in step.steps for name, run in s.origin.hints if name == OVERLAP)
    return list(dict.fromkeys(found))


def _recomputed_stages(tasks: Sequence[Task], pipeline: Pipeline) -> set[int]:
    if pipeline.overlaps:
        return set(range(pipeline.stages))
    return {task.place.stage for task in tasks if any(y.checkpoint for y in task.writes)}
