"""Traces one micro-batch of a call, under an executor's options."""

from __future__ import annotations

import inspect
from typing import Any

from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad.poptorch.enums import CommGroupType, MeanReductionStrategy, OutputMode, ReductionType
from tilegrad.poptorch.extensions import POST_COMPILE_HOOKS, PRE_COMPILE_HOOKS
from tilegrad.poptorch.in_forward.context import Trace, current_trace
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.strict import check_stage_order
from tilegrad_compiler.capture.trees import flatten, tensor_names, unflatten
from tilegrad_compiler.core.dtypes import FLOAT16
from tilegrad_compiler.errors import UsageError
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.optimizers import Training
from tilegrad_compiler.training.program import Keeping
from tilegrad_compiler.training.step import TracedStep, trace_step

_KEEPING: dict[OutputMode, Keeping] = {OutputMode.Final: "final", OutputMode.Sum: "sum"}


def batching_of(options: Options, training: Training | None) -> Batching:
    """How a call's micro-batches are cut, dealt to replicas and added up."""
    replicas, size = options.replication_factor, options.input_group_size
    if replicas % size:
        raise UsageError("The input group size must divide the replication factor.")
    chunks = [r // size for r in range(replicas)]
    if options.input_group_type == CommGroupType.Orthogonal:
        chunks = [r % (replicas // size) for r in range(replicas)]
    strategy = options.Training.mean_accumulation_and_replication_reduction_strategy
    return Batching(
        options.device_iterations,
        options.Training.gradient_accumulation,
        chunks,
        options.Training.accumulation_and_replication_reduction_type == ReductionType.Mean,
        strategy == MeanReductionStrategy.Running
        or bool(training and training.accumulator == FLOAT16),
        options.broadcast_buffers,
        options.synthetic_data,
    )


def output_modes(step: TracedStep, options: Options) -> dict[str, tuple[Keeping, int]]:
    """For each output, what the graph keeps of it, and every how many iterations one counts."""
    modes = dict.fromkeys(step.outputs, (OutputMode.Final, 1))
    modes |= dict.fromkeys(
        step.results, usual := (options.output_mode, options.output_return_period)
    )
    modes |= dict.fromkeys(step.written_arguments.values(), (OutputMode.All, 1))
    for name, (_, mode, period) in options.anchored_tensors.items():
        modes[step.anchors[name]] = usual if mode in (None, OutputMode.Default) else (mode, period)
    if any(period > options.device_iterations for _, period in modes.values()):
        raise UsageError("The period of OutputMode.EveryN must not be above deviceIterations.")
    return {name: (_KEEPING.get(mode, "all"), period) for name, (mode, period) in modes.items()}


def cut_to_micro_batch(call: inspect.BoundArguments, tensor_type: type, pieces: int) -> None:
    """Replaces each of the call's tensors with the first of its `pieces`."""
    for name, argument in call.arguments.items() if pieces > 1 else ():
        tensors: list[Tensor] = []
        tree = flatten(argument, tensor_type, tensors)
        for x, path in zip(tensors, tensor_names(tree, name), strict=True):
            if not x.ndim or x.shape[0] % pieces:
                raise UsageError(
                    f"Invalid batch dimension: {path} has the shape {tuple(x.shape)}, whose first "
                    f"size must be a multiple of {pieces}, the product of deviceIterations, "
                    "gradientAccumulation and replicationFactor. tilegrad.DataLoader sees to that."
                )
        firsts = (x.detach()[: len(x) // pieces].requires_grad_(x.requires_grad) for x in tensors)
        call.arguments[name] = unflatten(tree, firsts) if tensors else argument


@holding_ctrl_c()
def trace(
    model: Any,
    frontend: Frontend,
    options: Options,
    training: Training | None,
    call: inspect.BoundArguments,
    observe: Observer,
) -> tuple[TracedStep, Trace]:
    """`call` is one micro-batch."""
    for hook in list(PRE_COMPILE_HOOKS.values()):
        hook()
    recorder = frontend.recorder(model)
    recorder.excluded_paths = options.source_location_excludes
    recorder.names_have_modules = options.module_namescope
    token = current_trace.set(context := Trace(recorder, frontend, options))
    try:
        anchors = {name: anchor.tensor for name, anchor in options.anchored_tensors.items()}
        step = trace_step(recorder, model, call, training, observe, anchors)
    finally:
        current_trace.reset(token)
    for hook in list(POST_COMPILE_HOOKS.values()):
        hook()
    check_stage_order(step, options)
    return step, context
