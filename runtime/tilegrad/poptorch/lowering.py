"""Turns a model and its options into a function, a back end and a batching."""

from __future__ import annotations

import inspect
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

from tilegrad.aliases import has_sdk
from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.interface import Backend
from tilegrad.backends.ipu import Ipu
from tilegrad.backends.provider import Provider
from tilegrad.backends.rehearsal import Rehearsal, Rehearsed
from tilegrad.compiled.disk_cache import DiskCache
from tilegrad.compiled.function import Jitted
from tilegrad.compiled.guards import Change
from tilegrad.compiled.variant import Variant
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.poptorch import replica_groups, strict
from tilegrad.poptorch.enums import CommGroupType, MeanReductionStrategy, OutputMode, ReductionType
from tilegrad.poptorch.extensions import extended
from tilegrad.poptorch.in_forward.context import Trace, current_trace
from tilegrad.poptorch.options import Options, synthetic_mode
from tilegrad.poptorch.progress import showing_progress
from tilegrad.poptorch.settings.groups import process_in_group, require_still_alone
from tilegrad.poptorch.simulator_settings import formats_of, settings_of
from tilegrad.training.known_optimizers import Optimizers
from tilegrad.training.retracing import settled
from tilegrad.training.state import State
from tilegrad.training.stepping import Stepping
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.tracing import tracing_lock
from tilegrad_compiler.capture.trees import with_tensors
from tilegrad_compiler.core.conventions import as_on_ipu
from tilegrad_compiler.errors import UsageError
from tilegrad_compiler.files import write_whole
from tilegrad_compiler.interrupts import holding_signals
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.model_step import StepFunction
from tilegrad_compiler.training.names import members
from tilegrad_compiler.training.optimizers import Training
from tilegrad_compiler.training.step import FINAL, Keeping, TracedStep


class ModelStep:
    """A model's step, with the blocks, hints and anchors of PopTorch."""

    def __init__(
        self, state: State, options: Options, is_on_ipu: bool = False, is_strict: bool = False
    ) -> None:
        self.state, self._options = state, options
        self._is_on_ipu, self._is_strict = is_on_ipu, is_strict
        self.name = getattr(options, "model_name", type(state.model).__name__)
        self.signature = inspect.signature(state.model.forward)
        self._optimizers = Optimizers(state.frontend)

    @holding_signals()
    def trace(
        self, call: inspect.BoundArguments, observe: Observer, is_whole: bool, freedom: Freedom
    ) -> TracedStep:
        state, adapts_scale = self.state, self._options.Training.automatic_loss_scaling
        with extended(), tracing_lock, state.in_held_modes():
            state.frontend.prepare(state.model, call)
            state.tell_names()
            training = state.link.training(adapts_scale) if state.link else None
            trace = partial(self._trace, call, observe, is_whole, freedom, training)
            if not (state.link and training and training.is_traced and freedom.updates):
                return trace(None)
            names = {id(x): name for name, x in members(state.model).items()}
            self._optimizers.expect(state.link.optimizer, names)
            return settled(trace, self._optimizers, freedom)

    def _trace(
        self,
        call: inspect.BoundArguments,
        observe: Observer,
        is_whole: bool,
        freedom: Freedom,
        training: Training | None,
        stepping: Stepping | None,
    ) -> TracedStep:
        state, options = self.state, self._options
        grouped = replica_groups.grouped_weights(state.model)
        with (
            tracing(state.frontend, options, self._is_on_ipu) as context,
            stepping.intercepting(context.recorder) if stepping else nullcontext(),
        ):
            recorder, link = context.recorder, state.link
            function = StepFunction(
                recorder,
                state.model,
                training,
                observe,
                {name: anchor.tensor for name, anchor in options.anchored_tensors.items()},
                options.module_namescope,
                partial(replica_groups.sliced, grouped, state, context) if grouped else nullcontext,
                partial(stepping.alone, link.optimizer) if stepping and link else None,
            )
            step = function.trace(call, state.frontend.library.is_grad_enabled(), is_whole, freedom)
        for name, (_, mode, period) in options.anchored_tensors.items():
            if mode not in (None, OutputMode.Default):
                step.keeping[step.anchors[name]] = _keeping(mode, period)
        marked = {"FromHost": context.overlapped_inputs, "ToHost": context.overlapped_outputs}
        step.overlaps = {transfer for transfer, tensors in marked.items() if tensors}
        strict.check_stage_order(step, options)
        if self._is_strict:
            strict.check_for_ipu(step, context)
        return step


@contextmanager
def tracing(frontend: Frontend, options: Options, is_on_ipu: bool) -> Iterator[Trace]:
    context = Trace(frontend.recorder(), frontend, options)
    tokens = current_trace.set(context), as_on_ipu.set(is_on_ipu or has_sdk())
    try:
        yield context
    finally:
        current_trace.reset(tokens[0])
        as_on_ipu.reset(tokens[1])


def _keeping(mode: OutputMode, period: int) -> Keeping:
    kept = {OutputMode.Final: FINAL, OutputMode.Sum: Keeping("sum")}
    return kept.get(mode, Keeping("all", period))


def batching_of(options: Options) -> Batching:
    """How a call's micro-batches are cut, dealt to replicas and added up, in one process."""
    replicas, size = options.replication_factor, options.input_group_size
    if replicas % size:
        raise UsageError("The input group size must divide the replication factor.")
    chunks = [r // size for r in range(replicas)]
    if options.input_group_type == CommGroupType.Orthogonal:
        chunks = [r % (replicas // size) for r in range(replicas)]
    periods = [options.output_return_period, *(x.period for x in options.anchored_tensors.values())]
    if max(periods) > options.device_iterations:
        raise UsageError("The period of OutputMode.EveryN must not be above deviceIterations.")
    strategy = options.Training.mean_accumulation_and_replication_reduction_strategy
    return Batching(
        options.device_iterations,
        options.Training.gradient_accumulation,
        chunks,
        options.Training.accumulation_and_replication_reduction_type == ReductionType.Mean,
        strategy == MeanReductionStrategy.Running,
        options.broadcast_buffers,
        synthetic_mode(options),
        _keeping(options.output_mode, options.output_return_period),
    )


def simulator_of(options: Options, host: Backend, trains: bool, rounds: bool = True) -> Ipu:
    formats = formats_of(options) if rounds else None
    return Ipu(host, settings_of(options, trains), formats, options.profile_dir)


def is_for_ipu(options: Options) -> bool:
    return bool(options.use_model or options.offline_target or Rehearsal.current)


def backend_of(
    options: Options, frontend: Frontend, trains: bool, name: str
) -> tuple[Backend, DiskCache]:
    backend: Backend = Cpu(frontend.threads, options.native_kernels)
    if options.execution_providers:
        backend = Provider(options.execution_providers, frontend.threads)
    if rehearsal := Rehearsal.current:
        name = f"{name}, {'training' if trains else 'inference'}"
        return Rehearsed(rehearsal, simulator_of(options, backend, trains), name), DiskCache()
    if is_for_ipu(options):
        backend = simulator_of(options, backend, trains, options.use_model)
    return backend, DiskCache(options.cache_path)


class JittedModel(Jitted):
    """Compiles as an executor with these options does."""

    example: inspect.BoundArguments | None = None
    """The latest call that was traced, with zeros for its data."""

    def __init__(self, state: State, options: Options) -> None:
        self._options, is_on_ipu = options, is_for_ipu(options)
        step = ModelStep(state, options, is_on_ipu, is_strict=is_on_ipu)
        backend, cache = backend_of(options, state.frontend, bool(state.link), step.name)
        batching, processes = batching_of(options), options.Distributed.numProcesses
        if state.link and processes > 1 and not (options.offline_target or Rehearsal.current):
            from tilegrad.training.distributed import peers_of  # needs PyTorch

            batching = batching._replace(
                peers=peers_of(state, options.Distributed.processId, processes)
            )
        self._trains_alone = bool(state.link) and processes == 1
        super().__init__(step, backend, batching._replace(stores=True), cache)

    def prepare(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Variant, list[Any]]:
        if self._trains_alone and process_in_group():
            require_still_alone(self._options.Distributed, "trainingModel")
        return super().prepare(args, kwargs)

    def add_trace(self, tensors: list[Tensor], causes: Sequence[Change]) -> None:
        if self._options.use_model:
            strict.check_call(
                self.arguments.bound(), self.function.state.frontend.library.Tensor, causes
            )
        super().add_trace(tensors, causes)
        library = self.function.state.frontend.library
        self.example = with_tensors(
            self.arguments.bound(),
            library.Tensor,
            lambda x, _: library.zeros((), dtype=x.dtype).expand(x.shape),
        )
        self.example.apply_defaults()
        if path := os.environ.get("POPTORCH_EXPORT_PROTO_FILE"):
            write_whole(Path(path), self.traces[0].program.loaded.executable.image.model)

    @contextmanager
    def observing(self) -> Iterator[Observer]:
        """A later trace may need no compiling, so its bar waits for the first sign of that."""
        is_shown = self._options.show_compilation_progress_bar
        with (
            super().observing() as observe,
            showing_progress(self.function.name, observe, is_shown, bool(self.traces)) as advancing,
        ):
            yield advancing
