"""Turns the outputs `X.next` into writes to the storage of `X`.

Every write waits for one Barrier, which waits for everything else. So no reader sees a new value,
and a step that fails has changed nothing.
"""

from __future__ import annotations

from itertools import chain
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cpu.native import kernel
from tilegrad.backends.cpu.update_operands import gradient_of
from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Array, Origin, Value, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import hand_over, producer, step_of, value_of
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
    updates = [step_of(node) for node in graph if node.op_type in UPDATES]
    gradients = list(map(gradient_of, updates))
    builder = GraphBuilder(graph)
    builder.origin = Origin(phase="update", is_deliberate=True)
    with interpreting(builder):
        assignments = {
            state[y.name]: _unshared(value_of(y))
            for y in graph.outputs
            if y.name in state and getattr(y.producer(), "op_type", None) not in UPDATES
        }
        reads = [[*map(_unshared, filter(None, (g.terms, g.factor, g.indices)))] for g in gradients]
    if not (updates or assignments):
        return
    for g in gradients:
        if g.result:
            hand_over([g.result], [builder.lift(g.terms)])
    results = [y for y in graph.outputs if y.name not in state]
    settings = (x for step in updates for x in step.inputs[2:] if x and producer(x))
    awaited = [*map(value_of, results), *chain(*reads), *settings, *assignments.values()]
    (ready,), written = builder.apply(_BARRIER, awaited, {}), list[Value]()
    for step, g, (terms, factor, *indices) in zip(updates, gradients, reads, strict=True):
        operands = [ready, step.inputs[0], terms, factor, *step.inputs[2:], *indices]
        attributes = {**step.attributes, "scales_in_place": g.result is not None}
        with builder.attributing(step.origin):
            written += builder.apply(_IN_PLACE[step.operator.name], operands, attributes)
    for old, new in assignments.items():
        written += builder.apply(_ASSIGN, [ready, old, new], {"width": old.dtype.itemsize})
    done = builder.lift(*builder.apply(_BARRIER, written, {}))
    done.name = DONE
    graph.outputs.clear()
    graph.outputs.extend([*results, done])
    remove_dead_code(graph)


def _unshared(x: Value | None) -> Value:
    """Copies a value that may be stored state under another name, which a write could change."""
    assert x is not None
    root = x
    while (step := producer(root)) and step.operator.name in _SHARES_STORAGE:
        root = step.inputs[0] or root
    if step or isinstance(root, Array):
        return x
    return op.Concat(root.reshape(x.size), axis=0).reshape(*x.shape)
