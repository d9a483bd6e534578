"""Makes a report of a simulation."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping
from importlib.metadata import version
from itertools import groupby

from tilegrad_compiler.core.values import Origin
from tilegrad_sim.costs.kernel import Cycles
from tilegrad_sim.lowering.memory import (
    ALWAYS_LIVE,
    OVERHEADS,
    Allocation,
    Memory,
    exchange_code_bytes,
)
from tilegrad_sim.lowering.tasks import BACKWARD, FORWARD, STATE, UPDATE, Task, Tensor
from tilegrad_sim.pods.pipeline import UPDATE_SLOT
from tilegrad_sim.report.advice import advise
from tilegrad_sim.report.findings import HeldTensor, IpuMemory, Operation, Span
from tilegrad_sim.report.report import Report
from tilegrad_sim.settings import Role
from tilegrad_sim.simulator import Simulation

ROOT = "(model)"
_TRAFFIC = {"FromHost": "(host)", "ToHost": "(host)", "AllReduce": "(replicas)"}
_LISTED_TENSORS = 8


def summarize(simulation: Simulation, micro_batch: int) -> Report:
    """`micro_batch` is the number of samples in one."""
    settings, pipeline, target = (
        simulation.settings,
        simulation.pipeline,
        simulation.settings.target,
    )
    cycles, counts = round(simulation.cycles), simulation.critical_counts
    by_kind, by_phase, by_layer = (
        Cycles(),
        defaultdict[str, float](float),
        defaultdict[str, float](float),
    )
    for task in simulation.tasks:
        waited = task.kernel.cycles.times(counts[task.place.ipu, pipeline.slot(task)])
        by_kind = by_kind.plus(waited)
        by_phase[task.phase] += waited.total
        by_layer[_layer(task)] += waited.total
    memory = [_memory(ipu, held, simulation) for ipu, held in simulation.memory.items()]
    samples = micro_batch * settings.device_iterations * settings.accumulation * settings.replicas
    return Report(
        target=target.name,
        fits=simulation.fits,
        peak_tile_bytes=simulation.peak_tile_bytes,
        tile_bytes=target.tile_bytes,
        streaming_capacity=int(target.streaming_bytes),
        cycles=cycles,
        seconds=cycles / target.clock_hz,
        samples=samples,
        samples_per_second=samples * target.clock_hz / max(cycles, 1),
        ipus=len(memory) * settings.replicas,
        replicas=settings.replicas,
        stages=pipeline.stages,
        cycles_by_kind=_whole(by_kind._asdict(), cycles),
        cycles_by_phase=_whole(by_phase, cycles),
        cycles_by_layer=_whole(dict(sorted(by_layer.items(), key=lambda item: -item[1])), cycles),
        memory=memory,
        advice=advise(simulation, memory, by_kind),
        timeline=_timeline(simulation),
        operations=[_operation(task) for task in simulation.tasks if task.kernel.cycles.total],
        release=version("tilegrad"),
    )


def _whole(parts: Mapping[str, float], total: int) -> dict[str, int]:
    """Rounds the parts so that they still add up."""
    rounded = {name: round(part) for name, part in parts.items()}
    if rounded:
        rounded[max(rounded, key=rounded.__getitem__)] += total - sum(rounded.values())
    return rounded


def _layer_at(origin: Origin) -> str:
    """An update's origin names its weight, whose layer is meant."""
    if origin.phase == UPDATE:
        return origin.module.rpartition(".")[0] or (ROOT if origin.module else "(optimizer)")
    return origin.module or ROOT


def _layer(task: Task) -> str:
    return _TRAFFIC.get(task.name) or _layer_at(task.origin)


def _owner(x: Tensor) -> str:
    return f"({x.role.value})" if x.role in OVERHEADS else _layer_at(x.origin)


def _operation(task: Task) -> Operation:
    cycles = {kind: round(n) for kind, n in task.kernel.cycles._asdict().items() if n}
    return Operation(
        task.place.ipu, task.name, _layer(task), task.origin.source, task.phase, cycles
    )


def _memory(ipu: int, memory: Memory, simulation: Simulation) -> IpuMemory:
    tile = int(memory.tile_peaks.argmax())
    step = int(memory.tile_peak_steps[tile])
    held = sorted(memory.held(tile, step), key=lambda allocation: -allocation.size)
    by_role = {role: sum(a.size for a in held if a.tensor.role is role) for role in Role}
    by_layer, target = Counter[str](), simulation.settings.target
    for allocation in held:
        by_layer[_owner(allocation.tensor)] += allocation.size
    peak, exact = int(memory.tile_peaks[tile]), sum(by_role[role] for role in (*STATE, Role.INPUT))
    most = memory.most_tile_bytes if target.memory_error else peak
    name, phases, start = "an idle step", [], 0
    if memory.tasks:
        task = memory.tasks[step]
        name = f"{task.name} in {_layer(task)}, {task.phase}"
    for phase, run in groupby(FORWARD if t.phase == FORWARD else BACKWARD for t in memory.tasks):
        phases.append((phase, start))
        start += len(list(run))
    updates = [i for i, task in enumerate(memory.tasks) if task.phase != UPDATE]
    if updates and updates[-1] + 1 < len(memory.tasks):
        phases.append((UPDATE, updates[-1] + 1))
    return IpuMemory(
        ipu=ipu,
        peak_tile_bytes=peak,
        tile=tile,
        tiles_over=int((memory.tile_peaks > target.tile_bytes).sum()),
        step=step,
        step_name=name,
        always_live_bytes=sum(by_role[role] for role in ALWAYS_LIVE),
        bytes_by_role={role.value: size for role, size in by_role.items() if size},
        largest=[_held(a) for a in held if a.tensor.role not in OVERHEADS][:_LISTED_TENSORS],
        streaming_bytes=simulation.streamed_bytes.get(ipu, 0),
        tile_peaks=memory.tile_peaks.tolist(),
        live_bytes=memory.worst_by_step.tolist(),
        phases=phases,
        margin_below=round(target.memory_error * (peak - exact)),
        margin_above=round(target.memory_error * (most - exact)) + most - peak,
        exchange_code_bytes=exchange_code_bytes(memory.tasks, simulation.settings),
        excess_code_bytes=max(0, by_role[Role.CODE] - (target.low_region_bytes or peak)),
        bytes_by_layer=dict(by_layer.most_common()),
    )


def _held(allocation: Allocation) -> HeldTensor:
    x = allocation.tensor
    kind = f"{x.dtype}[{','.join(map(str, x.shape))}]" if x.dtype else ""
    layer = x.origin.module or ROOT
    return HeldTensor(x.name, kind, x.role.value, layer, x.origin.source, allocation.size)


def _timeline(simulation: Simulation) -> list[Span]:
    """One round: from the first micro-batch entering to the end of the update."""
    pipeline, cycles, spans, now = simulation.pipeline, simulation.work_cycles, [], 0.0
    for beat in simulation.beats:
        period = sum(cycles[work] for work in beat.critical)
        busy: dict[int, float] = defaultdict(float)
        for ipu, slot in beat.work:
            stage = min(slot, pipeline.slots - 1 - slot) if pipeline.is_training else slot
            phase = FORWARD if slot < pipeline.stages else BACKWARD
            if pipeline.is_training and slot == pipeline.stages - 1:
                phase = f"{FORWARD} and {BACKWARD}"
            name = f"stage {stage}, {phase}"
            if slot == UPDATE_SLOT:
                name = phase = UPDATE
            lane = ipu if beat.at_once else 0
            start, length = round(now + busy[lane]), round(cycles[ipu, slot])
            spans.append(Span(ipu, name, phase, start, length, period, beat.repeats))
            busy[lane] += cycles[ipu, slot]
        now += period * beat.repeats
    return spans
