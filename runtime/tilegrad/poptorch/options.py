"""Settings for compiling and running a model."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tilegrad.frontends import seed_hosts
from tilegrad.poptorch.enums import (
    CommGroupType,
    ConnectionType,
    MeanReductionStrategy,
    OutputMode,
    SyncPattern,
)
from tilegrad.poptorch.placement import ExecutionStrategy, PipelinedExecution
from tilegrad.poptorch.settings import groups
from tilegrad.poptorch.settings.base import Settings, proportion, strings, typed
from tilegrad.poptorch.settings.files import apply_file, apply_json
from tilegrad_compiler.errors import Error, InvalidValueError, UsageError

if TYPE_CHECKING:
    from tilegrad_compiler.training.batching import Synthetic

Folder = str | os.PathLike[str]
_TARGETS = {"ipu1": "mk1", "ipu2": "mk2", "ipu21": "c600"}
_MOST_REPLICAS = 2**16


class Anchor(NamedTuple):
    """A tensor to fetch. Without a mode of its own it takes the call's."""

    tensor: str
    output_mode: OutputMode | None
    period: int


def _is_on(variable: str) -> bool:
    return os.environ.get(variable) == "1"


def _checked_period(mode: OutputMode | None, period: int | None) -> int:
    if mode != OutputMode.EveryN:
        return 1
    if period is None or typed("output_return_period", period, int) < 1:
        raise UsageError("OutputMode.EveryN must have an output_return_period above 0.")
    return int(period)


class Options(Settings):
    """Setters chain. Passing the object to a wrapper freezes it; `clone` gives an editable copy.

    Values are read back in snake case, as `options.device_iterations`.
    """

    Training: groups.TrainingOptions
    Precision: groups.PrecisionOptions
    TensorLocations: groups.TensorLocationOptions
    Distributed: groups.DistributedOptions
    Jit: groups.JitOptions
    _Popart: groups.PopartOptions

    def __init__(self) -> None:
        version = os.environ.get("POPTORCH_IPU_MODEL_VERSION", "ipu2")
        super().__init__(
            device_iterations=1,
            replication_factor=1,
            input_group_size=1,
            input_group_type=CommGroupType.Consecutive,
            broadcast_buffers=True,
            output_mode=OutputMode.Default,
            output_return_period=1,
            anchored_tensors={},
            synthetic_data=False,
            native_kernels=True,
            execution_providers=None,
            use_model=_is_on("POPTORCH_IPU_MODEL") or _is_on("POPTORCH_SMALL_IPU_MODEL"),
            small_model=_is_on("POPTORCH_SMALL_IPU_MODEL") and not _is_on("POPTORCH_IPU_MODEL"),
            ipu_target=_TARGETS.get(version, version),
            execution_strategy=PipelinedExecution(),
            available_memory_proportion={},
            auto_round_num_ipus=False,
            stable_norm=False,
            updatable_named_buffers=[],
            connection_type=ConnectionType.Always,
            offline_target=False,
            sync_pattern=SyncPattern.Full,
            cache_path=os.environ.get("POPTORCH_CACHE_DIR") or None,
            profile_dir=None,
            log_cycle_count=False,
            show_compilation_progress_bar=True,
            module_namescope=True,
            log_dir=".",
            max_repeat_logs=4,
            source_location_excludes=[],
            Training=groups.TrainingOptions(),
            Precision=groups.PrecisionOptions(),
            TensorLocations=groups.TensorLocationOptions(),
            Distributed=groups.DistributedOptions(),
            Jit=groups.JitOptions(),
            _Popart=groups.PopartOptions(),
        )
        if defaults := os.environ.get("POPTORCH_DEFAULT_OPTIONS"):
            try:
                apply_json(self, defaults)
            except Error as error:
                error.location = "the variable POPTORCH_DEFAULT_OPTIONS"
                raise

    def clone(self) -> Self:
        """An editable copy."""
        return copy.deepcopy(self)

    @property
    def _popart(self) -> groups.PopartOptions:
        return self._Popart

    def toDict(self) -> dict[str, Any]:
        """Every value by its name, with those of the groups and of `_Popart.set`."""
        groups = self.Training, self.Precision, self.TensorLocations
        found = {k: x for k, x in self._values.items() if not isinstance(x, Settings)}
        found |= {k: x for group in groups for k, x in group._values.items()}
        processes = {
            "distributed_process_id": self.Distributed.processId,
            "num_distributed_processes": self.Distributed.numProcesses,
        }
        return copy.deepcopy(found | processes | dict(self._Popart.options))

    def loadFromFile(self, filepath: Folder) -> Self:
        """Calls each line's setter, such as `deviceIterations(4)`. A bad file changes nothing."""
        self._require_editable()
        apply_file(self, Path(filepath))
        return self

    def from_json(self, string: str) -> Self:
        """Calls setters by dotted name, each with its argument or list of arguments."""
        apply_json(self, string)
        return self

    def deviceIterations(self, device_iterations: int) -> Self:
        """How many updates, or rounds of inference, one call makes."""
        return self._set_count("device_iterations", device_iterations)

    def replicationFactor(self, replication_factor: int) -> Self:
        """How many data-parallel copies of the model this process has."""
        if typed("replication_factor", replication_factor, int) > _MOST_REPLICAS:
            raise UsageError(f"replication_factor must be at most {_MOST_REPLICAS:,}.")
        return self._set_count("replication_factor", replication_factor)

    def inputReplicaGrouping(self, input_group_size: int, input_group_type: CommGroupType) -> Self:
        """Groups of this many replicas get the same input. Set the replication factor first."""
        if (
            typed("input_group_size", input_group_size, int) < 1
            or self.replication_factor % input_group_size
        ):
            raise InvalidValueError("input_group_size must divide the replication factor.")
        if typed("input_group_type", input_group_type, CommGroupType) == CommGroupType.All:
            raise InvalidValueError(
                "input_group_type must not be All. Use Consecutive or Orthogonal."
            )
        return self._set("input_group_size", input_group_size, int)._set(
            "input_group_type", input_group_type
        )

    def broadcastBuffers(self, broadcast_buffers: bool = True) -> Self:
        """Whether all replicas start each update from the first one's buffers."""
        return self._set("broadcast_buffers", broadcast_buffers, bool)

    def outputMode(self, output_mode: OutputMode, output_return_period: int | None = None) -> Self:
        """Which micro-batches' results a call returns."""
        period = _checked_period(output_mode, output_return_period)
        return self._set("output_mode", output_mode, OutputMode)._set(
            "output_return_period", period
        )

    def defaultOutputMode(self) -> bool:
        """Whether the mode is left at `Final` for training and `All` for inference."""
        return bool(self.output_mode == OutputMode.Default)

    def anchorTensor(
        self,
        short_name: str,
        long_name: str,
        output_mode: OutputMode | None = None,
        output_return_period: int = 1,
    ) -> None:
        """Also fetches one of `getTensorNames()`, for `getAnchoredTensor(short_name)`."""
        mode = typed("output_mode", output_mode, OutputMode | None)
        anchor = Anchor(
            typed("long_name", long_name, str), mode, _checked_period(mode, output_return_period)
        )
        self._set("anchored_tensors", {**self.anchored_tensors, short_name: anchor})

    def randomSeed(self, random_seed: int) -> Self:
        """Seeds dropout and the other random operators, and the host's generator too."""
        seed_hosts(self._set("random_seed", random_seed, int).random_seed)
        return self

    def enableSyntheticData(self, enabled: bool) -> Self:
        """Replaces float inputs with normal noise and others with zeros."""
        return self._set("synthetic_data", bool(enabled))

    def useNativeKernels(self, use: bool) -> Self:
        """With False, standard ONNX operators do all the arithmetic. Slower; for comparing."""
        return self._set("native_kernels", use, bool)

    def useExecutionProviders(self, providers: Iterable[Any]) -> Self:
        """onnxruntime's providers, best first: names, or pairs of a name and its settings."""
        given = [providers] if isinstance(providers, str) else list(providers)
        pairs: list[Any] = [(p, {}) if isinstance(p, str) else p for p in given]
        if not pairs or any(len(typed("providers", p, tuple | list)) != 2 for p in pairs):
            raise UsageError("providers takes names, or pairs of a name and its settings.")
        chosen = [(name, dict(typed(name, settings, Mapping))) for name, settings in pairs]
        is_default = given == ["CPUExecutionProvider"]
        return self._set("execution_providers", None if is_default else chosen)

    def useIpuModel(self, use_model: bool) -> Self:
        """Runs on the IPU simulator instead of plainly on onnxruntime."""
        return self._set("use_model", use_model, bool)

    def ipuTarget(self, target: Any) -> Self:
        """What is simulated: "mk1", "mk2", "bow", "c600", a `Target` or a TOML file of one."""
        return self._set("ipu_target", target)._set("small_model", False)

    def setExecutionStrategy(self, strategy: ExecutionStrategy) -> Self:
        """How blocks are spread over IPUs and time."""
        return self._set("execution_strategy", strategy, ExecutionStrategy)

    def setAvailableMemoryProportion(
        self, available_memory_proportion: Mapping[str, float]
    ) -> Self:
        """Each IPU's share of memory for the scratch space of one operator, as `{"IPU0": 0.3}`."""
        shares = {}
        for key, share in typed(
            "available_memory_proportion", available_memory_proportion, Mapping
        ).items():
            if not (str(key).startswith("IPU") and key[3:].isdigit()):
                raise UsageError(f"Available memory proportions are keyed as 'IPU0', not {key!r}.")
            shares[int(key[3:])] = proportion(key, share)
        return self._set("available_memory_proportion", shares)

    def autoRoundNumIPUs(self, auto_round_num_ipus: bool = True) -> Self:
        """Reserves the next power of two of IPUs, rather than fail."""
        return self._set("auto_round_num_ipus", auto_round_num_ipus, bool)

    def enableStableNorm(self, enabled: bool) -> Self:
        """Norms always centre before they square here, so this changes no value."""
        return self._set("stable_norm", enabled, bool)

    def updatableNamedBuffers(self, buffers: Iterable[str]) -> Self:
        """The buffers that `copyNamedBuffersToDevice` is for."""
        return self._set("updatable_named_buffers", strings("buffers", buffers))

    def connectionType(self, connection_type: ConnectionType) -> Self:
        """With `Never`, an executor compiles but does not run."""
        return self._set("connection_type", connection_type, ConnectionType)

    def useOfflineIpuTarget(self, ipu_version: int = 2) -> Self:
        """Only compiles, with the checks of an IPU of version 1, 2 or 21."""
        if f"ipu{ipu_version}" not in _TARGETS:
            raise UsageError(f"The IPU version must be 1, 2 or 21, not {ipu_version!r}.")
        self.ipuTarget(_TARGETS[f"ipu{ipu_version}"])._set("offline_target", True)
        return self.connectionType(ConnectionType.Never)

    def enableExecutableCaching(self, path: Folder | None) -> Self:
        """Keeps compiled programs in this folder. None turns that off."""
        return self._set("cache_path", None if path is None else os.fspath(path))

    def enableProfiling(self, profile_dir: Folder | None = None) -> Self:
        """Writes the simulator's reports to this folder, or the working one."""
        return self._set("profile_dir", os.fspath(profile_dir or "."))

    def logCycleCount(self, log_cycle_count: bool) -> Self:
        """Allows `cycleCount()`."""
        return self._set("log_cycle_count", log_cycle_count, bool)

    def showCompilationProgressBar(self, show: bool = True) -> Self:
        """Whether a terminal shows how far compiling is."""
        return self._set("show_compilation_progress_bar", show, bool)

    def modelName(self, name: str) -> Self:
        """What the progress bar calls the model."""
        return self._set("model_name", name, str)

    def disableModuleNamescope(self) -> Self:
        """Leaves the modules' paths out of tensor names."""
        return self._set("module_namescope", False)

    def sourceLocationExcludes(self, excludes: Iterable[str]) -> Self:
        """Errors and reports name the first line whose file's path has none of these in it."""
        return self._set("source_location_excludes", strings("excludes", excludes))

    def appendToLocationExcludes(self, *excludes: str) -> Self:
        """Adds to `sourceLocationExcludes`."""
        return self.sourceLocationExcludes([*self.source_location_excludes, *excludes])

    def useIpuId(self, ipu_id: int) -> Self:
        """Has no effect: it chooses hardware."""
        return self._set("ipu_id", ipu_id, int)

    def syncPattern(self, sync_pattern: SyncPattern) -> Self:
        """Has no effect: it configures hardware."""
        return self._set("sync_pattern", sync_pattern, SyncPattern)

    def relaxOptimizerAttributesChecks(self, relax: bool = True) -> Self:
        """Has no effect: unknown attributes of an optimizer draw no warning anyway."""
        return self._set("relax_optimizer_checks", relax, bool)

    def logDir(self, log_dir: Folder) -> Self:
        """Has no effect: tilegrad writes no log files of its own."""
        return self._set("log_dir", os.fspath(log_dir))

    def maxRepeatLogs(self, max_lines: int | None) -> Self:
        """Has no effect: Python shows each warning once."""
        return self._set("max_repeat_logs", max_lines, int | None)


def given_options(options: Options | None) -> Options:
    """What a caller passed as `options`, where None stands for the defaults."""
    if not isinstance(options, Options | None):
        raise UsageError(f"Invalid type {type(options).__name__} for options: expected Options.")
    return options or Options()


def frozen(options: Options, training: bool | None = None, optimizer: Any = None) -> Options:
    """Freezes them, and gives a frozen copy with what an executor decides for itself."""
    twin = options.clone()
    is_half = str(getattr(optimizer, "accum_type", "")).endswith(".float16")
    if is_half and not getattr(optimizer, "use_combined_accum", False):
        twin.Training.setMeanAccumulationAndReplicationReductionStrategy(
            MeanReductionStrategy.Running
        )
    if training is not None and twin.defaultOutputMode():
        twin.outputMode(OutputMode.Final if training else OutputMode.All)
    for each in (options, twin):
        each._set_frozen(True)
    return twin


def synthetic_mode(options: Options) -> Synthetic | None:
    """PopART's key outranks `enableSyntheticData`."""
    modes: dict[int, Synthetic | None] = {0: None, 1: "zeros", 2: "normal", 3: "uniform"}
    number = options._Popart.options.get("syntheticDataMode", 2 * options.synthetic_data)
    if number not in modes:
        raise InvalidValueError(f"syntheticDataMode must be 0, 1, 2 or 3, not {number!r}.")
    return modes[number]


def with_values(options: Options, **values: Any) -> Options:
    """An editable copy, with values that no setter gives or that a subclass refuses to set."""
    (twin := options.clone())._values |= values
    return twin
