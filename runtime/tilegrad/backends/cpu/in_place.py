"""Turns the outputs `X.next` into writes to the storage of `X`.

Every write waits for one Barrier, which waits for everything else. So no reader sees a new value,
and a step that fails has changed nothing.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cpu.casts import before_widening
from tilegrad.backends.cpu.native import kernel
from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.values import Array, Inputs, Origin, Step, Value, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import GraphValue, producer, step_of, value_of
from tilegrad_compiler.operators.updates import UPDATES
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.training.program import NEXT

DONE = "state.written"
_SHARES_STORAGE = frozenset({"Identity", "Reshape"})  # in onnxruntime, with its optimizers off


def _token(*_: Value, **__: Any) -> Value:
    """What these kernels give is only there to be waited for."""
    return Value((), FLOAT32)


HANDLE_SIGNALS = kernel("HandleSignals", _token)
_BARRIER, _ASSIGN = kernel("Barrier", _token), kernel("Assign", _token)
_IN_PLACE = {name: kernel(f"{name}InPlace", _token) for name in UPDATES}


def write_state_in_place(graph: ir.Graph) -> None:
    state = {f"{x.name}{NEXT}": value_of(x) for x in graph.inputs}
    results = [y for y in graph.outputs if y.name not in state]
    updates = [step_of(node) for node in graph if node.op_type in UPDATES]
    builder = GraphBuilder(graph)
    builder.origin = Origin(phase="update", is_deliberate=True)
    with interpreting(builder):
        assignments = {
            state[y.name]: _unshared(value_of(y))
            for y in graph.outputs
            if y.name in state and getattr(y.producer(), "op_type", None) not in UPDATES
        }
        gradients = [list(map(_unshared, _gradient_of(step))) for step in updates]
    if not (updates or assignments):
        return
    awaited = [*map(value_of, results), *chain(*gradients), *assignments.values()]
    (ready,), written = builder.apply(_BARRIER, awaited, {}), list[Value]()
    for step, (gradient, *indices) in zip(updates, gradients, strict=True):
        operands = [ready, step.inputs[0], gradient, *step.inputs[2:], *indices]
        with builder.attributing(step.origin):
            written += builder.apply(_IN_PLACE[step.operator.name], operands, step.attributes)
    for old, new in assignments.items():
        written += builder.apply(_ASSIGN, [ready, old, new], {"width": old.dtype.itemsize})
    done = builder.lift(*builder.apply(_BARRIER, written, {}))
    done.name = DONE
    graph.outputs.clear()
    graph.outputs.extend([*results, done])
    remove_dead_code(graph)


def _gradient_of(update: Step) -> Inputs:
    """That of a table which is only looked up stays rows and their indices."""
    weight, g = update.inputs[:2]
    if (rows := producer(g, "GatherGrad")) and rows.attributes["axis"] == 0:
        terms, indices = rows.inputs
        lookups = indices.source.consumers() if isinstance(indices, GraphValue) else ()
        is_checked = any(x.op_type == "Gather" and step_of(x).inputs[0] is weight for x in lookups)
        if is_checked and terms and indices and (terms.dtype, indices.dtype) == (FLOAT32, INT64):
            return rows.inputs
    return [before_widening(g) or g]


def _unshared(x: Value | None) -> Value:
    """Copies a value that may be stored state under another name, which a write could change."""
    assert x is not None
    root = x
    while (step := producer(root)) and step.operator.name in _SHARES_STORAGE:
        root = step.inputs[0] or root
    if step or isinstance(root, Array):
        return x
    return op.Concat(root.reshape(x.size), axis=0).reshape(*x.shape)
