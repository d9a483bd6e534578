"""Lets the backward pass compute cheap values again from those that it needs anyway.

That halves what a convolutional network keeps: each norm's input stays, and its result goes.
"""

from __future__ import annotations

import onnx_ir as ir

from tilegrad.backends.cpu.native import SMALL
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.graph.nodes import GraphValue, origin_of, value_of

_CHEAP = frozenset({"Normalization", "Relu", "Add"})
_WORTHWHILE = 2**21  # elements in all; below that, time matters more


def forget_cheap_values(graph: ir.Graph) -> None:
    """The repeated nodes equal the first ones, so no pass that merges nodes may follow."""
    order = {node: i for i, node in enumerate(graph)}
    backward = [node for node in graph if origin_of(node).phase == "backward"]
    needed = {x for node in backward for x in node.inputs if x}
    makers = _makers(graph, needed)
    if sum(map(_size, makers.keys() & needed)) < _WORTHWHILE:
        return
    again: dict[ir.Value | None, ir.Value] = {}
    for reader in backward:
        missing, waiting = set[ir.Node](), list(reader.inputs)
        while waiting:
            if (x := waiting.pop()) in makers and x not in again and makers[x] not in missing:
                missing.add(makers[x])
                waiting += makers[x].inputs
        for node in sorted(missing, key=order.__getitem__):
            graph.insert_before(reader, twin := _repeated(node, again))
            again[node.outputs[0]] = twin.outputs[0]
        for position, x in enumerate(reader.inputs):
            reader.replace_input_with(position, again.get(x, x))


def _size(x: ir.Value) -> int:
    return fixed(value_of(x).size)


def _makers(graph: ir.Graph, needed: set[ir.Value]) -> dict[ir.Value, ir.Node]:
    """The large values whose making again would keep nothing more alive."""
    makers: dict[ir.Value, ir.Node] = {}

    def is_at_hand(x: ir.Value | None) -> bool:
        return not (x and x.producer()) or x in needed or x in makers or _size(x) <= SMALL

    for node in graph:
        y, is_cheap = node.outputs[0], node.op_type in _CHEAP and origin_of(node).phase == "forward"
        is_dropped = is_cheap and _size(y) > SMALL and not y.is_graph_output()
        if is_dropped and all(map(is_at_hand, node.inputs)):
            makers[y] = node
    return makers


def _repeated(node: ir.Node, again: dict[ir.Value | None, ir.Value]) -> ir.Node:
    inputs, attributes = [again.get(x, x) for x in node.inputs], node.attributes.values()
    twin = ir.Node(node.domain, node.op_type, inputs, attributes, num_outputs=len(node.outputs))
    twin.meta.update(node.meta, origin=origin_of(node)._replace(phase="recomputation"))
    for new, old in zip(twin.outputs, node.outputs, strict=True):
        GraphValue(new, value_of(old))
    return twin
