"""Which options would help, going by what fills the fullest tile and what takes the time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilegrad_sim.costs.classes import PRODUCTS
from tilegrad_sim.costs.kernel import Cycles
from tilegrad_sim.lowering.tasks import RECOMPUTE
from tilegrad_sim.pods.pipeline import UPDATE_SLOT, Pipeline
from tilegrad_sim.report.findings import IpuMemory
from tilegrad_sim.report.text import in_bytes
from tilegrad_sim.settings import DEFAULT_PROPORTION, MERGING, Location, Role
from tilegrad_sim.simulator import Simulation

_NOTABLE = 0.1  # of the memory or the time


def advise(simulation: Simulation, memory: Sequence[IpuMemory], cycles: Cycles) -> list[str]:
    """Sentences for the report: on memory if the step does not fit, and else on speed."""
    pipeline = simulation.pipeline
    needed = []
    if pipeline.overlaps and pipeline.micro_batches < pipeline.slots:
        needed = [
            f"This pipeline compiles only if {_count(pipeline)} is at least {pipeline.slots}."
        ]
    if simulation.fits:
        return [*needed, *_for_speed(simulation, cycles)]
    fullest = max(memory, key=lambda ipu: ipu.peak_tile_bytes)
    if not fullest.tiles_over:
        return [*needed, "Streaming memory is full. Shard what is off chip, or use more IPUs."]
    remedies = sorted(_for_memory(simulation, fullest), reverse=True)
    return [
        *needed,
        *(
            f"{what} {in_bytes(size)} of this tile. {remedy}"
            for size, what, remedy in remedies
            if size >= _NOTABLE * fullest.peak_tile_bytes
        ),
        "tilegrad.plan(model, *inputs, ipus=...) searches for a split over several IPUs that fits.",
    ]


def _count(pipeline: Pipeline) -> str:
    """The option that sets the number of micro-batches."""
    return "gradientAccumulation" if pipeline.is_training else "deviceIterations"


def _is_single_precision(simulation: Simulation) -> bool:
    weights = {x for task in simulation.tasks for x in task.reads if x.role is Role.WEIGHT}
    return 2 * sum(x.size for x in weights if x.dtype == "float32") > sum(x.size for x in weights)


def _for_memory(simulation: Simulation, memory: IpuMemory) -> Iterator[tuple[int, str, str]]:
    settings = simulation.settings

    def held(*roles: Role) -> int:
        return sum(memory.bytes_by_role.get(role.value, 0) for role in roles)

    proportion = settings.proportions.get(memory.ipu, DEFAULT_PROPORTION)
    lower = min(proportion, held(Role.SCRATCH) / settings.target.tile_bytes) / 2
    if lower >= 0.025 and memory.step_name.startswith(PRODUCTS):
        option = f'setAvailableMemoryProportion({{"IPU{memory.ipu}": {lower:.2f}}})'
        yield held(Role.SCRATCH), "Scratch takes", f"{option} makes products use less."
    remedy = f"Halve the micro-batch and double {_count(simulation.pipeline)}"
    if simulation.pipeline.is_training and all(t.phase != RECOMPUTE for t in simulation.tasks):
        remedy += ", or put recomputationCheckpoint between layers"
    flowing = held(Role.SCRATCH) * (not memory.step_name.startswith(PRODUCTS))
    flowing += held(Role.ACTIVATION, Role.GRADIENT, Role.INPUT)
    yield flowing, "Tensors that grow with the batch take", f"{remedy}."
    remedy = "Halve the micro-batch, or give this stage fewer layers and checkpoints."
    yield held(Role.STASH), "Pipeline stashes take", remedy
    is_on_chip = not settings.locations.get(Role.OPTIMIZER, Location()).off_chip
    if is_on_chip and settings.target.streaming_bytes:
        option = (
            "TensorLocations.setOptimizerLocation(TensorLocationSettings().useOnChipStorage(False))"
        )
        yield held(Role.OPTIMIZER), "Optimizer state takes", f"{option} moves it off the chip."
    if settings.accumulator_bytes != 2:
        remedy = "accum_type=torch.float16 on a tilegrad.optim optimizer halves them."
        yield held(Role.ACCUMULATOR), "Gradient accumulators take", remedy
    remedy = "Spread the layers over more IPUs with BeginBlock"
    remedy += ", or halve them with model.half()." if _is_single_precision(simulation) else "."
    yield held(Role.WEIGHT), "Weights take", remedy


def _for_speed(simulation: Simulation, cycles: Cycles) -> Iterator[str]:
    settings, pipeline, total = simulation.settings, simulation.pipeline, max(cycles.total, 1)
    busy = dict.fromkeys(simulation.memory, 0.0)
    for (ipu, slot), work in simulation.work_cycles.items():
        busy[ipu] += work * (slot != UPDATE_SLOT)
    count = _count(pipeline)
    if pipeline.overlaps:
        ramp = (pipeline.slots - 1) / (pipeline.micro_batches + pipeline.slots - 1)
        if ramp > _NOTABLE:
            yield f"The pipeline fills or drains in {ramp:.0%} of its beats. Raise {count}."
        most, least = max(busy, key=busy.__getitem__), min(busy, key=busy.__getitem__)
        if (idle := 1 - busy[least] / max(busy[most], 1)) > 3 * _NOTABLE:
            yield f"IPU {least} waits {idle:.0%} of the time for IPU {most}. Move layers to it."
    elif len(busy) > 1 and not pipeline.explicit:
        yield "The IPUs take turns. With PipelinedExecution they would work at once."
    streams = [t for t in simulation.tasks if t.name in ("FromHost", "ToHost")]
    counts = simulation.critical_counts
    share = (
        sum(t.kernel.cycles.host * counts[t.place.ipu, pipeline.slot(t)] for t in streams) / total
    )
    if share > _NOTABLE and not settings.overlapped:
        yield (
            f"Inputs and results take {share:.0%} of the time. Send smaller types, return less, "
            "or overlap them with numIOTiles and set_overlap_for_input."
        )
    if (share := cycles.host / total - share) > _NOTABLE and settings.locations:
        yield f"Streaming memory takes {share:.0%} of the time. Raise {count}, or stream less."
    if (share := cycles.links / total) > _NOTABLE and settings.replicas > 1:
        yield f"Links take {share:.0%} of the time. Raise {count}, so that replicas meet less."
        if not (settings.merges_all_reduces or any(x.sharded for x in settings.locations.values())):
            yield f'_Popart.set("{MERGING}", True) sums all gradients in one collective.'
    if _is_single_precision(simulation):
        yield "The weights are float32. model.half() halves memory and speeds up products."
    elif (
        not settings.half_partials
        and settings.target.half_macs > settings.target.half_macs_float_partials
    ):
        yield "Precision.setPartialsType(torch.float16) speeds up products, at some accuracy."
    if (used := simulation.peak_tile_bytes / settings.target.tile_bytes) < 0.5:
        yield f"The fullest tile is {used:.0%} full. A larger micro-batch would be faster."
