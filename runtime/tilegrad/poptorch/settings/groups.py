"""The groups of options, such as `options.Training`. Their setters return the group."""

from __future__ import annotations

import copy
import os
import sys
import warnings
from collections.abc import Mapping
from typing import Any, Self

from tilegrad.poptorch.enums import MeanReductionStrategy, ReductionType
from tilegrad.poptorch.settings.base import Settings, environment_number, half_or_single, typed
from tilegrad_compiler.capture.origins import current_origin
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.errors import Error, InvalidValueError, UsageError

_LAUNCHERS = (("WORLD_SIZE", "RANK"), ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"))
"""`mpirun` may start `torchrun`, and never the other way round."""


def _deprecated(name: str) -> None:
    warnings.warn(
        f"{name} is deprecated in PopTorch, and has no effect.", FutureWarning, stacklevel=3
    )


class TrainingOptions(Settings):
    """`options.Training`: how gradients are accumulated and scaled."""

    def __init__(self) -> None:
        super().__init__(
            gradient_accumulation=1,
            accumulation_and_replication_reduction_type=ReductionType.Mean,
            mean_accumulation_and_replication_reduction_strategy=MeanReductionStrategy.Post,
            automatic_loss_scaling=False,
            convolution_dithering=False,
        )

    def gradientAccumulation(self, gradient_accumulation: int) -> Self:
        """How many micro-batches each replica adds to one update."""
        return self._set_count("gradient_accumulation", gradient_accumulation)

    def accumulationAndReplicationReductionType(self, reduction_type: ReductionType) -> Self:
        """Whether an update takes the mean or the sum of its micro-batches' gradients."""
        if not isinstance(reduction_type, ReductionType) or reduction_type > ReductionType.Mean:
            raise InvalidValueError(
                "reduction_type must be ReductionType.Mean or ReductionType.Sum."
            )
        return self._set("accumulation_and_replication_reduction_type", reduction_type)

    def setMeanAccumulationAndReplicationReductionStrategy(
        self, mean_reduction_strategy: MeanReductionStrategy
    ) -> Self:
        """`Running` keeps the mean up to date, so that a float16 total cannot overflow."""
        name = "mean_accumulation_and_replication_reduction_strategy"
        return self._set(name, mean_reduction_strategy, MeanReductionStrategy)

    @property
    def meanAccumulationAndReplicationReductionStrategy(self) -> MeanReductionStrategy:
        """In an executor's options it is `Running` if the `accum_type` is float16."""
        return MeanReductionStrategy(self.mean_accumulation_and_replication_reduction_strategy)

    def setAutomaticLossScaling(self, enabled: bool) -> Self:
        """Seeks the largest loss scale that does not overflow, and skips updates that do."""
        return self._set("automatic_loss_scaling", enabled, bool)

    def setConvolutionDithering(self, enabled: bool) -> Self:
        """Staggers the tiles on which convolutions start."""
        return self._set("convolution_dithering", enabled, bool)


class PrecisionOptions(Settings):
    """`options.Precision`: how the simulator rounds."""

    def __init__(self) -> None:
        super().__init__(
            stochastic_rounding=False,
            partials_type=FLOAT32,
            floating_point_exceptions=False,
            float8=None,
        )

    def enableStochasticRounding(self, enabled: bool) -> Self:
        """Rounds to float16 at random, without bias."""
        return self._set("stochastic_rounding", enabled, bool)

    def setPartialsType(self, dtype: Any) -> Self:
        """The type in which matrix products and convolutions add up: float32 or float16."""
        return self._set("partials_type", half_or_single(dtype))

    def setFloat8(self, use: str | None) -> Self:
        """For a float16 model's inference: "weights" stores those of its products in float8.

        "products" also multiplies in float8, with float16 partials, which takes the target "c600".
        """
        if use not in (None, "weights", "products"):
            raise InvalidValueError(f'setFloat8 takes "weights", "products" or None, not {use!r}.')
        return self._set("float8", use)

    def enableFloatingPointExceptions(self, enabled: bool) -> Self:
        """Fails on an invalid operation, a division by zero or an overflow."""
        return self._set("floating_point_exceptions", enabled, bool)

    def halfFloatCasting(self, half_float_casting: object) -> Self:
        """Has no effect."""
        _deprecated("halfFloatCasting")
        return self

    def runningStatisticsAlwaysFloat(self, value: bool) -> Self:
        """Has no effect."""
        _deprecated("runningStatisticsAlwaysFloat")
        return self


class JitOptions(Settings):
    """`options.Jit`, which PopTorch has deprecated."""

    def traceModel(self, trace_model: bool) -> Self:
        """Has no effect, and must be False."""
        if trace_model:
            raise InvalidValueError("traceModel(True) is no longer supported. Remove this call.")
        _deprecated("traceModel")
        return self


class TensorLocationSettings(Settings):
    """Where one kind of tensor lives on an IPU."""

    def __init__(self) -> None:
        super().__init__(
            on_chip=True,
            replicated_tensor_sharding=False,
            min_elements_for_replicated_tensor_sharding=8192,
            min_elements_for_off_chip=2,
            io_tiles_to_load=False,
            io_tiles_to_store=False,
        )

    def useOnChipStorage(self, use: bool = True) -> Self:
        """With False, the tensors live in streaming memory."""
        return self._set("on_chip", use, bool)

    def useReplicatedTensorSharding(self, use: bool = True) -> Self:
        """Each replica keeps only its share."""
        return self._set("replicated_tensor_sharding", use, bool)

    def minElementsForReplicatedTensorSharding(self, min_elements: int) -> Self:
        """Smaller tensors are not sharded."""
        return self._set("min_elements_for_replicated_tensor_sharding", min_elements, int)

    def minElementsForOffChip(self, min_elements: int) -> Self:
        """Smaller tensors stay on the chip."""
        return self._set("min_elements_for_off_chip", min_elements, int)

    def useIOTilesToLoad(self, use: bool = True) -> Self:
        """Loads the tensors through the I/O tiles."""
        return self._set("io_tiles_to_load", use, bool)

    def useIOTilesToStore(self, use: bool = True) -> Self:
        """Stores the tensors through the I/O tiles."""
        return self._set("io_tiles_to_store", use, bool)


class TensorLocationOptions(Settings):
    """`options.TensorLocations`: what the simulator keeps off the chip, or in shards."""

    def __init__(self) -> None:
        kinds = ("activation", "weight", "optimizer", "accumulator")
        locations = {f"{kind}_location": TensorLocationSettings() for kind in kinds}
        super().__init__(num_io_tiles=0, **locations)

    def numIOTiles(self, num_tiles: int) -> Self:
        """Sets tiles aside for transfers, so that those overlap with compute."""
        if typed("num_tiles", num_tiles, int) not in range(32, 193, 2):
            raise UsageError("numIOTiles must be an even number between 32 and 192.")
        return self._set("num_io_tiles", num_tiles, int)

    def setActivationLocation(self, location: TensorLocationSettings) -> Self:
        """Where activations wait for the backward pass."""
        return self._place("activation", location)

    def setWeightLocation(self, location: TensorLocationSettings) -> Self:
        """Where weights live."""
        return self._place("weight", location)

    def setOptimizerLocation(self, location: TensorLocationSettings) -> Self:
        """Where the optimizer's state lives."""
        return self._place("optimizer", location)

    def setAccumulatorLocation(self, location: TensorLocationSettings) -> Self:
        """Where accumulated gradients live."""
        return self._place("accumulator", location)

    def _place(self, kind: str, location: TensorLocationSettings) -> Self:
        return self._set(f"{kind}_location", copy.deepcopy(location), TensorLocationSettings)


class DistributedOptions(Settings):
    """Which of how many processes this is.

    By default the script's own process group says, or else `torchrun`, or else Open MPI.
    """

    def __init__(self) -> None:
        super().__init__(processId=None, numProcesses=None)
        _launched_process()  # which refuses variables that make no sense

    @property
    def processId(self) -> int:
        """This process's rank."""
        return self._identity()[0]

    @property
    def numProcesses(self) -> int:
        """How many processes train together."""
        return self._identity()[1]

    num_distributed_processes = numProcesses

    def _identity(self) -> tuple[int, int]:
        """It is looked up each time, for the group may start after the options were made."""
        if self._values["processId"] is None:
            return process_in_group() or _launched_process()
        return self._values["processId"], self._values["numProcesses"]

    def configureProcessId(self, process_id: int, num_processes: int) -> Self:
        """Says so directly."""
        if (
            not 0
            <= typed("process_id", process_id, int)
            < typed("num_processes", num_processes, int)
        ):
            raise UsageError(f"There is no process {process_id} among {num_processes}.")
        return self._set("processId", process_id, int)._set("numProcesses", num_processes, int)

    def setEnvVarNames(self, var_num_processes: str, var_process_id: str) -> Self:
        """Reads both from these environment variables."""
        return self.configureProcessId(*_process_from(var_num_processes, var_process_id))

    def disable(self) -> Self:
        """Trains alone, whatever the launcher says."""
        return self.configureProcessId(0, 1)


def process_in_group() -> tuple[int, int] | None:
    """The rank and the size of PyTorch's default process group, if it has started."""
    library = sys.modules.get("torch.distributed")
    if library and getattr(library, "is_initialized", bool)():  # some builds lack it
        return library.get_rank(), library.get_world_size()
    return None


def _launched_process() -> tuple[int, int]:
    given = (names for names in _LAUNCHERS if all(name in os.environ for name in names))
    return next((_process_from(*names) for names in given), (0, 1))


def require_still_alone(options: DistributedOptions, what: str) -> None:
    """For what was set up for one process."""
    if options.numProcesses > 1:
        raise Error(
            f"This {what} was set up for one process, and now there are {options.numProcesses}. "
            "Call init_process_group first, or options.Distributed.disable() to work alone.",
            current_origin({}).source,
        )


def _process_from(count_variable: str, rank_variable: str) -> tuple[int, int]:
    rank, count = environment_number(rank_variable, 0, 0), environment_number(count_variable, 1)
    if rank >= count:
        raise UsageError(f"{rank_variable} is {rank}, but must be below {count_variable}, {count}.")
    return rank, count


class PopartOptions(Settings):
    """The settings of PopTorch's own compiler. `options` holds them all, by key."""

    def __init__(self) -> None:
        super().__init__(options={})

    def set(self, key: str, value: Any) -> Self:
        """Takes any key. The manual says which have an effect."""
        return self._set("options", {**self.options, typed("key", key, str): value})

    def setPatterns(self, patterns: Mapping[str, bool], level: int = 2) -> Self:
        """Has no effect: these name passes of PopTorch's compiler."""
        return self.set("patterns_level", level).set("patterns", dict(patterns))

    def setEngineOptions(self, engine_options: Mapping[str, str]) -> Self:
        """Has no effect: these are for the SDK."""
        return self.set("engineOptions", dict(engine_options))
