"""Lets the backward pass compute cheap values again from those that it needs anyway.

That halves what a convolutional network keeps: each norm's input stays, and its result goes.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tilegrad.backends.cpu.native import SMALL
from tilegrad_compiler.core.dataflow import makers_in_order
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Step, Value, current_interpreter
from tilegrad_compiler.graph.nodes import origin_of, step_of, value_of
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_CHEAP = frozenset({"Normalization", "Relu", "Add"})
_WORTHWHILE = 2**21  # elements in all; below that, time matters more


def forget_cheap_values(graph: ir.Graph) -> None:
    needed = {x for node in filter(_is_backward, graph) for x in node.inputs if x}
    nodes = _makers(graph, needed)
    if sum(map(_size, nodes.keys() & needed)) < _WORTHWHILE:
        return
    makers = {value_of(y): step_of(node) for y, node in nodes.items()}
    again: dict[Value | None, Value] = {}

    def on_repeats(step: Step) -> Sequence[Value]:
        inputs = [again.get(x, x) for x in step.inputs]
        return current_interpreter().apply(step.operator, inputs, step.attributes)

    def read_repeats(reader: Step) -> Replacement:
        if makers.keys().isdisjoint(reader.inputs):
            return None
        for step in makers_in_order(reader.inputs, lambda x: None if x in again else makers.get(x)):
            origin = step.origin._replace(phase="recomputation", is_deliberate=True)
            with current_interpreter().attributing(origin):
                again[step.outputs[0]] = on_repeats(step)[0]
        return on_repeats(reader)

    rewrite(graph, read_repeats, _is_backward)


def _is_backward(node: ir.Node) -> bool:
    return origin_of(node).phase == "backward"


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
