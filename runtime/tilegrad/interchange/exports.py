"""Writes the trained model, or one step of its training, in standard ONNX."""

from __future__ import annotations

import inspect
import re
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from tilegrad.backends.interface import unobserved
from tilegrad.compiled.arguments import shapes_in
from tilegrad.compiled.binding import Binding
from tilegrad.compiled.function import Jitted
from tilegrad.interchange import batch_norms, naming, serving, standard
from tilegrad.interchange.faults import lower_for_training
from tilegrad.interchange.free_sizes import DynamicAxes, FreeSizes, Generalized
from tilegrad.interchange.size_checks import add_checks, name_sizes
from tilegrad.logs import logger
from tilegrad.storage.onnx_models import write_model
from tilegrad.training import checkpoints
from tilegrad.training.state import State
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.trees import tensor_names
from tilegrad_compiler.core.dtypes import FLOATS, NDArray
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath, replacing
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.training.assembly import assemble
from tilegrad_compiler.training.names import members
from tilegrad_compiler.training.program import NEXT, HostTensor, Program
from tilegrad_compiler.training.step import TracedStep


class Request(NamedTuple):
    call: inspect.BoundArguments
    path: StrPath
    dynamic_axes: DynamicAxes | None
    input_names: Sequence[str] = ()
    output_names: Sequence[str] = ()


def write_prediction(forward: Jitted, request: Request, has_loss: bool) -> None:
    state = forward.function.state
    own = [name for name, _ in shapes_in(request.call, state.frontend.library.Tensor, 1)]
    renamed = naming.paired(own, request.input_names, "input_names")
    if axes := request.dynamic_axes:
        former = {new: old for old, new in renamed.items()}
        request = request._replace(dynamic_axes={former.get(k, k): x for k, x in axes.items()})
    with holding_ctrl_c(), _in_mode(state.model, training=False):
        found = _generalized(forward, request)
    ignored = _ignored(found.step)
    if ignored and has_loss:  # labels are often read only while training
        with holding_ctrl_c(), _in_mode(state.model, training=True):
            ignored &= _ignored(
                forward.standing_alone(request.call, unobserved, Freedom(data=True))
            )

    def prediction() -> ir.Graph:
        add_checks(graph := _prediction(found.step, has_loss), found, 1)
        serving.lower_for_serving(graph)
        return graph

    graph = _lowered(prediction, found)
    weights = {k: np.asarray(state.frontend.to_numpy(x.host)) for k, x in found.step.state.items()}
    batch_norms.fold(graph, weights)
    for unused in [x for x in graph.inputs if not x.uses() and x.name not in ignored]:
        graph.inputs.remove(unused)
    outputs = [str(y.name) for y in graph.outputs]
    naming.rename(graph, renamed | naming.paired(outputs, request.output_names, "output_names"))
    standard.draw_random_state(model := standard.as_model(graph), RANDOM_STATE)
    write_model(*standard.with_stored_inputs(model, weights), request.path)
    if found.obstacle:
        warnings.warn(f"{request.path} has a fixed batch size. {found.obstacle}", stacklevel=4)


def write_update(update: Jitted, request: Request) -> None:
    path, owner = request.path, update.function.state
    if (beside := Path(path).with_suffix(".safetensors")) == Path(path):
        raise UsageError(f"The state goes to {beside}, so the graph needs another name.")
    found = _generalized(update, request)
    if found.obstacle:
        logger.info("%s has a fixed batch size. %s", path, found.obstacle)
    state, constants = checkpoints.state_of(owner), dict[str, NDArray]()

    def training() -> ir.Graph:
        graph = (program := assemble(found.step, update.batching)).graph
        for name, x in _state_for(program, owner).items():
            if _is_written(graph, name) or _is_optimizers(name):
                state[name] = x
            elif name not in state:
                constants[name] = x
        add_checks(graph, found, update.batching.pieces)
        builder, inputs = GraphBuilder(graph), {x.name: value_of(x) for x in graph.inputs}
        for name, x in state.items():
            if not _is_written(graph, name):
                builder.output(name + NEXT, inputs.get(name) or builder.input(name, Array(x)))
        lower_for_training(graph)
        return graph

    model = standard.as_model(_lowered(training, found))
    with ExitStack() as drafted:
        checkpoints.write(owner, state, drafted.enter_context(replacing(beside)))
        write_model(*standard.with_stored_inputs(model, constants), path, drafted.close)


def _generalized(jitted: Jitted, request: Request) -> Generalized:
    def trace(call: inspect.BoundArguments, freedom: Freedom) -> TracedStep:
        freedom.random_state = state.claimed_random_state
        return jitted.standing_alone(call, unobserved, freedom, repeats=True)

    state = jitted.function.state
    sizes = FreeSizes(trace, request.call, state.frontend, jitted.batching.pieces)
    return sizes.all() if request.dynamic_axes is None else sizes.named(request.dynamic_axes)


def _lowered(lower: Callable[[], ir.Graph], found: Generalized) -> ir.Graph:
    """Again if lowering has assumed more, for which the graph has no check."""
    conditions, count = found.step.assumptions.conditions, -1
    while count < len(conditions):
        count, graph = len(conditions), lower()
    name_sizes(graph, found.names)
    return graph


def _is_written(graph: ir.Graph, name: str) -> bool:
    return any(y.name == name + NEXT for y in graph.outputs)


@contextmanager
def _in_mode(model: Any, training: bool) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.train() if training else model.eval()
        yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode


def _ignored(step: TracedStep) -> set[str]:
    """The arguments that nothing reads, not even a loss."""
    read = {*step.outputs.values(), *(x for s in step.steps for x in s.inputs)}
    return {name for name, x in step.arguments.items() if x not in read}


def _prediction(step: TracedStep, has_loss: bool) -> ir.Graph:
    """The forward pass, up to the results that are no loss."""
    graph = assemble(step).graph
    tainted: set[Value | None] = {*step.losses}
    for s in step.steps:
        tainted.update(() if tainted.isdisjoint(s.inputs) else s.outputs)
    by_name = {y.name: y for y in graph.outputs}
    results = zip(tensor_names(step.result_tree, "output"), step.result_names, strict=True)
    kept = {own: by_name[name] for own, name in results if step.outputs[name] not in tainted}
    if has_loss and not step.losses:  # a loss of the user's own making
        kept = {k: y for k, y in kept.items() if (x := value_of(y)).ndim or x.dtype not in FLOATS}
    if not kept:
        raise Error(
            "In eval mode the model returns nothing but its loss. Return the predictions too, or "
            "export the module that makes them with inferenceModel(module).exportOnnx."
        )
    if step.changed:
        raise Error(
            f"The model writes to {', '.join(step.changed)} even in eval mode, but an export has "
            "no state. Write only while `self.training`, or take and return the tensor."
        )
    graph.outputs.clear()
    for name, y in kept.items():
        if y.is_graph_output():  # it is returned once more
            GraphBuilder(graph).output(name, value_of(y))
        else:
            graph.outputs.append(y)
    remove_dead_code(graph)
    return graph


def _is_optimizers(name: str) -> bool:
    return bool(re.match(r"optimizer\d*\.", name))


def _state_for(program: Program, state: State) -> dict[str, NDArray]:
    """The values of its inputs, apart from the arguments."""
    named = members(state.model)
    for name, slot in program.state.items() if state.link else ():
        is_loose = isinstance(slot, HostTensor) and not (name in named or _is_optimizers(name))
        if is_loose and _is_written(program.graph, name):
            raise Error(
                "The model changes a tensor that is neither a parameter nor a buffer, and so has "
                "no name in the state file. Register it as one."
            )
    assert program.step
    arrays = Binding(
        program.state, {k: x.host for k, x in program.step.state.items()}, state
    ).arrays
    settings = state.link.settings() if state.link else {}
    arrays = {name: np.asarray(x) for name, x in arrays.items()}
    return arrays | {k: np.array(settings[k]) for k in arrays.keys() & settings}
