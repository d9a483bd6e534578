"""Writes the trained model, or one step of its training, in standard ONNX."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir

from tilegrad.interchange import serving, standard
from tilegrad.interchange.batch_sizes import Recording, for_any_batch
from tilegrad.interchange.faults import lower_for_training
from tilegrad.jit.binding import Binding
from tilegrad.jit.function import Jitted
from tilegrad.logs import logger
from tilegrad.storage.onnx_models import write_model
from tilegrad.training import checkpoints
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Array, Value
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath, replacing
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.training.names import members
from tilegrad_compiler.training.program import NEXT, HostTensor


def write_prediction(
    forward: Jitted, call: inspect.BoundArguments, path: StrPath, has_loss: bool
) -> None:
    state = forward.function.state
    with holding_ctrl_c(), _in_eval_mode(state.model):
        traced, obstacle = for_any_batch(
            partial(_prediction, forward, has_loss), call, state.frontend
        )
    serving.lower_for_serving(graph := traced.graph)
    for unused in [x for x in graph.inputs if not x.uses()]:
        graph.inputs.remove(unused)
    standard.draw_random_state(model := standard.as_model(graph), RANDOM_STATE)
    write_model(*standard.with_stored_inputs(model, traced.state), path)
    if obstacle:
        warnings.warn(f"{path} has a fixed batch size. {obstacle}", stacklevel=4)


def write_update(update: Jitted, call: inspect.BoundArguments, path: StrPath) -> None:
    if (beside := Path(path).with_suffix(".safetensors")) == Path(path):
        raise UsageError(f"The state goes to {beside}, so the graph needs another name.")
    owner = update.function.state
    traced, obstacle = for_any_batch(partial(_update, update), call, owner.frontend)
    if obstacle:
        logger.info("%s has a fixed batch size. %s", path, obstacle)
    graph, state = traced.graph, checkpoints.state_of(owner)
    state |= {name: x for name, x in traced.state.items() if _is_written(graph, name)}
    builder, inputs = GraphBuilder(graph), {x.name: value_of(x) for x in graph.inputs}
    for name, x in state.items():
        if not _is_written(graph, name):
            builder.output(name + NEXT, inputs.get(name) or builder.input(name, Array(x)))
    lower_for_training(graph)
    constants = {name: x for name, x in traced.state.items() if name not in state}
    with replacing(beside) as draft:
        checkpoints.write(owner, state, draft)
        write_model(*standard.with_stored_inputs(standard.as_model(graph), constants), path)


def _is_written(graph: ir.Graph, name: str) -> bool:
    return any(y.name == name + NEXT for y in graph.outputs)


@contextmanager
def _in_eval_mode(model: Any) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    try:
        model.eval()
        yield
    finally:
        model.train(modes[0][1])
        for module, mode in modes:
            module.training = mode


def _prediction(forward: Jitted, has_loss: bool, call: inspect.BoundArguments) -> Recording:
    """The forward pass, up to the results that are no loss."""
    program = forward.lower(call, repeats=True)
    graph, step = program.graph, program.step
    assert step
    tainted: set[Value | None] = {*step.losses}
    for s in step.steps:
        tainted.update(() if tainted.isdisjoint(s.inputs) else s.outputs)
    results = [y for y in graph.outputs if y.name in step.result_names]
    kept = [y for y in results if step.outputs[str(y.name)] not in tainted]
    if has_loss and not step.losses:  # a loss of the user's own making
        kept = [y for y in kept if (x := value_of(y)).ndim or x.dtype not in FLOATS]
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
    graph.outputs.extend(kept)
    remove_dead_code(graph)
    to_numpy = forward.function.state.frontend.to_numpy
    return Recording(graph, {name: to_numpy(x.host) for name, x in step.state.items()})


def _update(update: Jitted, call: inspect.BoundArguments) -> Recording:
    program, state = update.lower(call, repeats=True), update.function.state
    named = members(state.model)
    for name, slot in program.state.items():
        if isinstance(slot, HostTensor) and name not in named and _is_written(program.graph, name):
            raise Error(
                "The model changes a tensor that is neither a parameter nor a buffer, and so has "
                "no name in the state file. Register it as one."
            )
    assert program.step and state.link
    arrays = Binding(
        program.state, {k: x.host for k, x in program.step.state.items()}, state
    ).arrays
    settings = state.link.settings()
    return Recording(
        program.graph, arrays | {k: np.array(settings[k]) for k in arrays.keys() & settings}
    )
