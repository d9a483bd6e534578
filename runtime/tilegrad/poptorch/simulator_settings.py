"""Reads the simulator's settings from `Options`."""

from __future__ import annotations

from tilegrad.poptorch.enums import Liveness, OutputMode
from tilegrad.poptorch.options import Options, synthetic_mode
from tilegrad.poptorch.placement import (
    ParallelPhasedExecution,
    SerialPhasedExecution,
    ShardedExecution,
)
from tilegrad_compiler.core.dtypes import FLOAT16
from tilegrad_compiler.errors import Error
from tilegrad_sim.numerics.formats import Formats
from tilegrad_sim.settings import MERGING, Execution, Location, Role, Settings
from tilegrad_sim.targets.target import Target

_SMALL_MODEL_TILES = 4
_LOCATED = (Role.ACTIVATION, Role.WEIGHT, Role.OPTIMIZER, Role.ACCUMULATOR)


def formats_of(options: Options) -> Formats:
    """How the simulator rounds. PopART's keys outrank `Precision`."""
    precision, popart = options.Precision, options._Popart.options
    given = {
        "matmul": popart.get("partialsTypeMatMuls"),
        "conv": popart.get("convolutionOptions", {}).get("partialsType"),
    }
    is_half = precision.partials_type == FLOAT16
    if precision.float8 == "products":  # which has no other partials
        given = dict.fromkeys(given, "half")
    return Formats(
        bool(popart.get("enableStochasticRounding", precision.stochastic_rounding)),
        tuple(kind for kind, name in given.items() if (name == "half" if name else is_half)),
        precision.floating_point_exceptions,
        precision.float8,
    )


def settings_of(options: Options, training: bool) -> Settings:
    target, strategy = Target.load(options.ipu_target), options.execution_strategy
    if options.small_model:
        target = target.replace(tiles=_SMALL_MODEL_TILES)
    if (io_tiles := options.TensorLocations.num_io_tiles) >= target.tiles:
        raise Error(f"numIOTiles({io_tiles}) leaves none of {target.tiles} tiles to compute.")
    if training and options.Precision.float8:
        raise Error("float8 is for inference. Train with options that lack Precision.setFloat8.")
    execution = Execution.SHARDED if isinstance(strategy, ShardedExecution) else Execution.PIPELINED
    overlapped = set()
    leaving: tuple[Role, ...] = ()
    if isinstance(strategy, SerialPhasedExecution | ParallelPhasedExecution):
        execution = Execution.PHASED
        leaving = _LOCATED[strategy.tensors_liveness == Liveness.AlwaysLive :]
    locations = {}
    for role in _LOCATED:
        given = getattr(options.TensorLocations, f"{role.name.lower()}_location")
        locations[role] = Location(
            role in leaving or not given.on_chip,
            given.replicated_tensor_sharding,
            given.min_elements_for_off_chip,
            given.min_elements_for_replicated_tensor_sharding,
        )
        for name, asked in (("Load", given.io_tiles_to_load), ("Store", given.io_tiles_to_store)):
            if (asked and io_tiles) or isinstance(strategy, ParallelPhasedExecution):
                overlapped.add(name)
    iterations, accumulation = options.device_iterations, options.Training.gradient_accumulation
    returned = {
        OutputMode.All: iterations * accumulation,
        OutputMode.EveryN: iterations // options.output_return_period * accumulation,
        OutputMode.Default: 1 if training else iterations,
    }
    return Settings(
        target,
        device_iterations=iterations,
        accumulation=accumulation,
        replicas=options.replication_factor * options.Distributed.numProcesses,
        returned=returned.get(options.output_mode, 1),
        half_partials=formats_of(options).half_partials,
        float8=options.Precision.float8,
        proportions=options.available_memory_proportion,
        execution=execution,
        recompute=options._Popart.options.get("autoRecomputation", 1) != 0,
        locations={role: at for role, at in locations.items() if at.off_chip or at.sharded},
        io_tiles=io_tiles,
        overlapped=overlapped,
        synthetic_data=bool(synthetic_mode(options)),
        merges_all_reduces=bool(options._Popart.options.get(MERGING)),
        dithering=options.Training.convolution_dithering,
    )
