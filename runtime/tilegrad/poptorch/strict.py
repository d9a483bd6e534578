"""What PopTorch refuses, and so the simulator does too."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from tilegrad.compiled.guards import Change
from tilegrad.poptorch.enums import OutputMode
from tilegrad.poptorch.in_forward.context import Trace
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.placement import PipelinedExecution
from tilegrad_compiler.capture.trees import flatten
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import steps_of
from tilegrad_compiler.training.step import TracedStep

MOST_IPUS = 64
_COMPILED_IN = (
    "Number of positional arguments",
    "Type",
    "Length",
    "Keys",
    "Value",
    "Data type",
    "Shape",
)


def check_call(call: inspect.BoundArguments, tensor_type: type, causes: Sequence[Change]) -> None:
    """`causes` are how the call differs from the nearest that has been compiled."""
    for name, argument in call.arguments.items():
        flatten(argument, tensor_type, tensors := list[Any]())
        if empty := [list(x.shape) for x in tensors if 0 in x.shape]:
            raise Error(f"Zero-sized tensors are unsupported (Got shape {empty[0]}) in {name}.")
    for cause in causes:
        if cause.fact.is_of_argument and cause.fact.what in _COMPILED_IN:
            raise Error(
                f"{cause} An IPU runs only what it was compiled for: keep the arguments alike, or "
                "call destroy() to compile again."
            )


def _forward_ipus(step: TracedStep) -> list[int]:
    return [s.origin.placement.ipu for s in step.steps if s.origin.phase == "forward"]


def check_stage_order(step: TracedStep, options: Options) -> None:
    """In a pipeline, no tensor may flow back to an earlier stage. Both back ends check this."""
    if not isinstance(options.execution_strategy, PipelinedExecution):
        return
    stages: dict[Value | None, int] = {}
    for s in step.steps:
        stage, latest = (
            s.origin.placement.stage,
            max((stages.get(x, 0) for x in s.inputs), default=0),
        )
        if s.origin.phase == "forward" and latest > stage:
            raise Error(
                f"Stage {stage} takes a tensor from stage {latest}, but stage numbers must not "
                "decrease. To come back to an IPU, use AutoStage.AutoIncrement.",
                str(s.origin),
            )
        stages |= dict.fromkeys(s.outputs, stage)


def check_for_ipu(step: TracedStep, context: Trace) -> None:
    """Checks the pipeline's depth, the number of IPUs, and overlapped transfers."""
    for name in step.reshaped:
        raise Error(
            f"Buffer {name} is reassigned within the model. It must keep its shape and type."
        )
    options, ipus = context.options, _forward_ipus(step)
    stages = len(list(groupby(ipus)))
    is_pipelined = isinstance(options.execution_strategy, PipelinedExecution) and stages > 1
    name, depth, needed = "deviceIterations", options.device_iterations, stages
    if step.training:
        name, depth, needed = (
            "gradientAccumulation",
            options.Training.gradient_accumulation,
            2 * stages - 1,
        )
    if is_pipelined and depth < needed:
        raise Error(
            f"{name} ({depth}) must be greater than or equal to the number of pipeline stages "
            f"({needed}). Raise it, or use ShardedExecution."
        )
    count = (max(ipus, default=0) + 1) * options.replication_factor
    rounded = 1 << (count - 1).bit_length()
    if rounded > MOST_IPUS:
        raise Error(f"Too many IPUs requested ({count}). One process can have {MOST_IPUS}.")
    if options.offline_target and rounded != count and not options.auto_round_num_ipus:
        raise Error(
            f"The model uses {count} IPUs, but you must reserve a minimum of {rounded} IPUs. "
            "Use a power of two, or autoRoundNumIPUs."
        )
    if context.overlapped_inputs or context.overlapped_outputs:
        _check_overlaps(step, context, is_pipelined)


def _check_overlaps(step: TracedStep, context: Trace, is_pipelined: bool) -> None:
    options, graph = context.options, context.recorder.builder.graph
    has_mode = options.output_mode in (OutputMode.All, OutputMode.Sum)
    if is_pipelined or not has_mode or not options.TensorLocations.num_io_tiles:
        raise Error(
            "Overlapped IO needs TensorLocations.numIOTiles, a strategy that is not pipelined, "
            "and OutputMode.All or OutputMode.Sum."
        )
    # The graph is as it was traced, whereas the step has lost the marks on the inputs.
    steps, names = steps_of(graph), {x: name for name, x in step.arguments.items()}
    for x in context.overlapped_inputs:
        if x not in names:
            raise Error("set_overlap_for_input takes only the model's inputs, as they arrive.")
        if sum(x in s.inputs for s in steps) > 1 or x in step.results:
            raise Error(
                f"set_overlap_for_input must be the only op applied to an input, but {names[x]} "
                "has another use. Use the tensor that it returns in its place."
            )
    for y in context.overlapped_outputs:
        if (count := sum(result is y for result in step.results)) != 1:
            raise Error(
                f"A tensor of set_overlap_for_output must be returned once, not {count} times. "
                "Call it on the results, just before they are returned."
            )
