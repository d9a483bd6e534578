"""Lets the backward pass compute cheap values again from those that it needs anyway.

That halves what a convolutional network keeps: each norm's input stays, and its result goes. A
transformer keeps a third less.
"""

from __future__ import annotations

import math
from itertools import pairwise

import onnx_ir as ir

from tilegrad.backends.cpu.native import SMALL
from tilegrad_compiler.core.dataflow import makers_in_order
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import origin_of, step_of, value_of

_CHEAP = frozenset({"Normalization", "Relu", "Add"})
_SHORT = 128  # elements for each mean
_WORTHWHILE = 2**21  # elements in all; below that, time matters more
_CHOICES = ((_CHEAP | {"Gelu"}, 4), (_CHEAP, 1))
"""What to repeat, and how many times that much it must save."""


def forget_cheap_values(graph: ir.Graph) -> None:
    backward = [node for node in graph if origin_of(node).phase == "backward"]
    needed = {x for node in backward for x in node.inputs if x}
    for operators, factor in _CHOICES:
        makers = _makers(graph, needed, operators)
        if sum(map(_size, makers.keys() & needed)) >= factor * _WORTHWHILE:
            _repeat(graph, backward, makers)
            break


def _repeat(graph: ir.Graph, backward: list[ir.Node], makers: dict[ir.Value, ir.Node]) -> None:
    builder, again = GraphBuilder(graph), dict[ir.Value | None, ir.Value]()
    before = {node: previous for previous, node in pairwise(graph)}
    for reader in backward:
        builder.cursor = before.get(reader)
        for node in makers_in_order(reader.inputs, lambda x: None if x in again else makers.get(x)):
            step = step_of(node)
            builder.origin = step.origin._replace(phase="recomputation", is_deliberate=True)
            inputs = [value_of(again.get(x, x)) for x in node.inputs[: len(step.inputs)] if x]
            repeated = builder.apply(step.operator, inputs, step.attributes)
            again[node.outputs[0]] = builder.lift(repeated[0])
        for position, x in enumerate(reader.inputs):
            if x in again:
                reader.replace_input_with(position, again[x])


def _size(x: ir.Value) -> int:
    return math.prod(map(typical, value_of(x).shape))


def _is_short_norm(node: ir.Node) -> bool:
    """Its time goes to the statistics, so it is not cheap for its size."""
    if node.op_type != "Normalization":
        return False
    return _size(node.outputs[0]) < _SHORT * _size(node.outputs[1])


def _makers(
    graph: ir.Graph, needed: set[ir.Value], cheap: frozenset[str]
) -> dict[ir.Value, ir.Node]:
    """The large values whose making again would keep nothing more alive."""
    makers: dict[ir.Value, ir.Node] = {}

    def is_at_hand(x: ir.Value | None) -> bool:
        return not (x and x.producer()) or x in needed or x in makers or _size(x) <= SMALL

    for node in graph:
        y, is_view = node.outputs[0], node.op_type == "Reshape" and node.inputs[0] in makers
        is_cheap = (is_view or node.op_type in cheap) and origin_of(node).phase == "forward"
        is_dropped = is_cheap and _size(y) > SMALL and not y.is_graph_output()
        if is_dropped and not _is_short_norm(node) and all(map(is_at_hand, node.inputs)):
            makers[y] = node
    return makers
