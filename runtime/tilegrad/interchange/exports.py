"""Writes the trained model, or one step of its training, in standard ONNX."""

from __future__ import annotations

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from tilegrad.backends.standard import lower_to_standard
from tilegrad.interchange import serving, standard
from tilegrad.interchange.batch_sizes import Recording, for_any_batch
from tilegrad.jit.arguments import bind_call
from tilegrad.logs import logger
from tilegrad.session.state import StateBinding
from tilegrad.session.tracing import batching_of, cut_to_micro_batch, output_modes, trace
from tilegrad.storage.onnx_models import write_model
from tilegrad.training import checkpoints
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.errors import Error, UsageError
from tilegrad_compiler.files import StrPath, replacing
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import ancestors, value_of
from tilegrad_compiler.interrupts import holding_ctrl_c
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.training.assembly import assemble
from tilegrad_compiler.training.program import NEXT, HostTensor

if TYPE_CHECKING:
    from tilegrad.session.session import Session

Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def export_model(session: Session, path: StrPath, args: Arguments, kwargs: Keywords) -> None:
    batching = batching_of(session._options, None)
    call = _example(session, args, kwargs, batching.iterations * batching.pieces)
    with holding_ctrl_c(), _in_eval_mode(session._model):
        traced, obstacle = for_any_batch(lambda c: _prediction(session, c), call, session._frontend)
    serving.lower_for_serving(graph := traced.graph)
    for unused in [x for x in graph.inputs if not x.uses()]:
        graph.inputs.remove(unused)
    standard.draw_random_state(model := standard.as_model(graph), RANDOM_STATE)
    write_model(*standard.with_stored_inputs(model, traced.state), path)
    if obstacle:
        warnings.warn(f"{path} has a fixed batch size. {obstacle}", stacklevel=3)


def export_step(session: Session, path: StrPath, args: Arguments, kwargs: Keywords) -> None:
    if session._link is None:
        raise Error("An inferenceModel has no training graph. Use exportOnnx, or trainingModel.")
    if (beside := Path(path).with_suffix(".safetensors")) == Path(path):
        raise UsageError(f"The state goes to {beside}, so the graph needs another name.")
    call = _example(session, args, kwargs, session._options.device_iterations)
    traced, obstacle = for_any_batch(lambda c: _update(session, c), call, session._frontend)
    if obstacle:
        logger.info("%s has a fixed batch size. %s", path, obstacle)
    graph, state = traced.graph, checkpoints.state_of(session)
    state |= {name: x for name, x in traced.state.items() if _is_written(graph, name)}
    builder, inputs = GraphBuilder(graph), {x.name: value_of(x) for x in graph.inputs}
    for name, x in state.items():
        if not _is_written(graph, name):
            builder.output(name + NEXT, inputs.get(name) or builder.input(name, Array(x)))
    lower_to_standard(graph)
    constants = {name: x for name, x in traced.state.items() if name not in state}
    with replacing(beside) as draft:
        checkpoints.write(session, state, draft)
        write_model(*standard.with_stored_inputs(standard.as_model(graph), constants), path)


def _is_written(graph: ir.Graph, name: str) -> bool:
    return any(y.name == name + NEXT for y in graph.outputs)


def _example(
    session: Session, args: Arguments, kwargs: Keywords, pieces: int
) -> inspect.BoundArguments:
    if args or kwargs:
        return bind_call(session._signature, args, kwargs)
    if session.last_call is None:
        raise UsageError("An export needs example inputs. Give them, or call the model first.")
    call = bind_call(session._signature, *session.last_call)
    cut_to_micro_batch(call, session._frontend.library.Tensor, pieces)
    return call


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


def _prediction(session: Session, call: inspect.BoundArguments) -> Recording:
    """The forward pass, up to the results that are no loss."""
    options = session._options.clone()._set("anchored_tensors", {})
    step, context = trace(session._model, session._frontend, options, None, call, lambda *_: None)
    builder, marks = context.recorder.builder, context.recorder.losses
    losses = {builder.lift(mark.value).producer() for mark in marks}
    results = [y for y in builder.graph.outputs if y.name in step.results]
    kept = [y for y in results if losses.isdisjoint(ancestors([y]))]
    if session._link and not marks:  # a loss of the user's own making
        kept = [y for y in kept if (x := value_of(y)).ndim or x.dtype not in FLOATS]
    if not kept:
        raise Error(
            "In eval mode the model returns nothing but its loss. Return the predictions too, or "
            "export the module that makes them with inferenceModel(module).exportOnnx."
        )
    if step.changed:
        warnings.warn(
            f"The model writes to {', '.join(step.changed)} even in eval mode. The export has no "
            "state, so each of its runs starts from the present values.",
            stacklevel=6,
        )
    builder.graph.outputs.clear()
    builder.graph.outputs.extend(kept)
    remove_dead_code(builder.graph)
    to_numpy = session._frontend.to_numpy
    return Recording(builder.graph, {name: to_numpy(x.host) for name, x in step.state.items()})


def _update(session: Session, call: inspect.BoundArguments) -> Recording:
    frontend, options, link = session._frontend, session._options, session._link
    training = link.training(session._model, options) if link else None
    batching = batching_of(options, training)._replace(iterations=1)
    cut_to_micro_batch(call, frontend.library.Tensor, batching.pieces)
    step, _ = trace(session._model, frontend, options, training, call, lambda *_: None)
    keeping = {name: keeping for name, (keeping, _) in output_modes(step, options).items()}
    program, members = (
        assemble(step, training, batching, keeping),
        checkpoints.members(session._model),
    )
    for name, slot in program.state.items():
        if (
            isinstance(slot, HostTensor)
            and name not in members
            and _is_written(program.graph, name)
        ):
            raise Error(
                "The model changes a tensor that is neither a parameter nor a buffer, and so has "
                "no name in the state file. Register it as one."
            )
    return Recording(
        program.graph, StateBinding(program.state, set(), frontend, session.stores).arrays
    )
