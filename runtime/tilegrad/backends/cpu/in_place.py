"""Turns the outputs `X.next` into writes to the storage of `X`.

Every write waits for one Barrier, which waits for everything else. So no reader sees a new value,
and a step that fails has changed nothing.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import FLOAT32
from tilegrad_compiler.core.values import Origin, Value, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import DOMAIN, GraphValue, origin_of, value_of
from tilegrad_compiler.operators.updates import UPDATES
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.training.program import NEXT

DONE = "state.written"
_SHARES_STORAGE = frozenset({"Identity", "Reshape"})  # in onnxruntime, with its optimizers off


def write_state_in_place(graph: ir.Graph) -> None:
    state = {f"{x.name}{NEXT}": x for x in graph.inputs}
    results = [y for y in graph.outputs if y.name not in state]
    updates = [node for node in graph if node.op_type in UPDATES]
    assignments = {
        state[y.name]: _unshared(graph, y)
        for y in graph.outputs
        if y.name in state and getattr(y.producer(), "op_type", None) not in UPDATES
    }
    gradients = [_unshared(graph, node.inputs[1]) for node in updates]
    if not (updates or assignments):
        return
    ready = _append(graph, "Barrier", [*results, *gradients, *assignments.values()])
    written = []
    for node, gradient in zip(updates, gradients, strict=True):
        operands = [ready, node.inputs[0], gradient, *node.inputs[2:]]
        name, attributes = f"{node.op_type}InPlace", list(node.attributes.values())
        written.append(_append(graph, name, operands, attributes, like=node))
    for old, new in assignments.items():
        width = ir.AttrInt64("width", value_of(old).dtype.itemsize)
        written.append(_append(graph, "Assign", [ready, old, new], [width]))
    done = _append(graph, "Barrier", written)
    done.name = DONE
    graph.outputs.clear()
    graph.outputs.extend([*results, done])
    remove_dead_code(graph)


def _unshared(graph: ir.Graph, value: ir.Value | None) -> ir.Value:
    """Copies a value that may be stored state under another name, which a write could change."""
    assert value is not None
    root = value
    while (node := root.producer()) is not None and node.op_type in _SHARES_STORAGE:
        root = node.inputs[0] or root
    if not root.is_graph_input():
        return value
    builder, x = GraphBuilder(graph), value_of(value)
    with interpreting(builder):
        return builder.lift(op.Concat(x.reshape(x.size), axis=0).reshape(*x.shape))


def _append(
    graph: ir.Graph,
    name: str,
    inputs: Sequence[ir.Value | None],
    attributes: Sequence[ir.Attr] = (),
    like: ir.Node | None = None,
) -> ir.Value:
    node = ir.Node(DOMAIN, name, inputs, attributes, num_outputs=1, graph=graph)
    node.meta["origin"] = origin_of(like) if like else Origin(phase="update")
    return GraphValue(node.outputs[0], Value((), FLOAT32)).source
