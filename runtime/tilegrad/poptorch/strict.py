"""What PopTorch refuses, and so the simulator does too."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from tilegrad.poptorch.enums import OutputMode
from tilegrad.poptorch.in_forward.context import Trace
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.placement import PipelinedExecution
from tilegrad_compiler.capture.trees import Branch, Constant, Parsed, Tree, flatten
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import steps_of, value_of
from tilegrad_compiler.training.step import TracedStep

MOST_IPUS = 64
Types = Iterator[tuple[Any, Any]]


class CallShape:
    """All that PopTorch compiles in of a call's arguments."""

    def __init__(self, call: inspect.BoundArguments, tensor_type: type) -> None:
        call.apply_defaults()
        self._trees: dict[str, tuple[Tree, list[tuple[Any, Any]]]] = {}
        self._tensor_type = tensor_type
        parameters = call.signature.parameters.values()
        self._rest = next((p.name for p in parameters if p.kind is p.VAR_POSITIONAL), None)
        self._positional = len(call.args)
        for name, argument in call.arguments.items():
            tensors: list[Any] = []
            tree = flatten(argument, tensor_type, tensors)
            self._trees[name] = tree, [(x.shape, x.dtype) for x in tensors]
            if empty := [list(x.shape) for x in tensors if 0 in x.shape]:
                raise Error(f"Zero-sized tensors are unsupported (Got shape {empty[0]}) in {name}.")

    def check(self, new: CallShape) -> None:
        """Raises PopTorch's error for the first way in which a new call differs."""
        if self._rest and new._positional != self._positional:
            counts = f"expected {self._positional} arguments but got {new._positional}"
            raise Error(f"Number of positional arguments mismatch: {counts}.")
        for name, (tree, types) in self._trees.items():
            self._compare(name, tree, iter(types), new._trees[name][0], iter(new._trees[name][1]))

    def _kind(self, tree: Tree) -> type:
        if isinstance(tree, (Constant, Parsed)):
            return type(tree.value if isinstance(tree, Constant) else tree.original)
        return tree.kind if tree else self._tensor_type

    def _compare(self, name: str, old: Tree, olds: Types, new: Tree, news: Types) -> None:
        _expect("Type", name, self._kind(old), self._kind(new))
        if isinstance(old, Branch) and isinstance(new, Branch):
            if not issubclass(old.kind, dict):
                _expect("Length", name, len(old.items), len(new.items))
            was, now = (dict((*tree.items, *tree.attributes)) for tree in (old, new))
            keys = {"Missing": was.keys() - now.keys(), "Unexpected": now.keys() - was.keys()}
            if faults := [
                f"{k} arguments: {', '.join(sorted(map(str, x)))}." for k, x in keys.items() if x
            ]:
                raise Error(f"The keys of {name} have changed. {' '.join(faults)}")
            theirs = {key: [next(news) for _ in _leaves(child)] for key, child in now.items()}
            for key, child in was.items():
                self._compare(f"{name}[{key}]", child, olds, now[key], iter(theirs[key]))
        elif old != new:
            raise _mismatch("Value", name, getattr(old, "value", old), getattr(new, "value", new))
        else:
            for _, was_type, now_type in zip(_leaves(old), olds, news, strict=False):
                _expect("Data type", name, was_type[1], now_type[1])
                _expect("Shape", name, was_type[0], now_type[0])


def _leaves(tree: Tree) -> range:
    if isinstance(tree, Branch):
        return range(sum(len(_leaves(child)) for _, child in (*tree.items, *tree.attributes)))
    return range(tree.count if isinstance(tree, Parsed) else tree is None)


def _expect(what: str, name: str, expected: Any, got: Any) -> None:
    if expected != got:
        raise _mismatch(what, name, expected, got)


def _mismatch(what: str, name: str, expected: Any, got: Any) -> Error:
    return Error(
        f"{what} mismatch for {name}: expected {expected} but got {got}. An IPU runs only what "
        "it was compiled for: keep the arguments alike, or call destroy() to compile again."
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


def check_for_ipu(step: TracedStep, context: Trace, training: bool) -> None:
    """Checks the pipeline's depth, the number of IPUs, and overlapped transfers."""
    options, ipus = context.options, _forward_ipus(step)
    stages = len(list(groupby(ipus)))
    is_pipelined = isinstance(options.execution_strategy, PipelinedExecution) and stages > 1
    name, depth, needed = "deviceIterations", options.device_iterations, stages
    if training:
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
        if sum(x in s.inputs for s in steps) > 1:
            raise Error(
                f"set_overlap_for_input must be the only op applied to an input, but {names[x]} "
                "has another use. Use the tensor that it returns in its place."
            )
    sources = {y: s.inputs[0] for s in steps for y in s.outputs if s.operator.name == "Identity"}
    returned = {y.name: sources.get(value_of(y), value_of(y)) for y in graph.outputs}
    for y in context.overlapped_outputs:
        if (count := sum(returned[name] is y for name in step.results)) != 1:
            raise Error(
                f"A tensor of set_overlap_for_output must be returned once, not {count} times. "
                "Call it on the results, just before they are returned."
            )
