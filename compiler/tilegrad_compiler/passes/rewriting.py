"""The loop that most passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tilegrad_compiler.core.values import Step, Value, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import hand_over, removing, step_of

Replacement = Value | Sequence[Value] | None


def rewrite(
    graph: ir.Graph,
    rule: Callable[[Step], Replacement],
    concerns: Callable[[ir.Node], bool] = lambda _: True,
) -> None:
    """Puts what `rule` builds with `op` in the place of each node. New nodes are visited too.

    Reading a node as a step is most of a pass's time, so `concerns` picks those worth it.
    """
    builder = GraphBuilder(graph)
    with interpreting(builder), removing(graph) as remove:
        for node in graph:
            if not concerns(node) or is_holder(node):
                continue
            step = step_of(node)
            builder.cursor, builder.origin = node, step.origin
            replacement = rule(step)
            if replacement is not None:
                values = [replacement] if isinstance(replacement, Value) else replacement
                for old, new in zip(node.outputs, values, strict=True):
                    if old.is_graph_output() and not can_be_named(builder.lift(new)):
                        new = op.Identity(new)
                    hand_over([old], [builder.lift(new)])
                remove(node)


def is_holder(node: ir.Node) -> bool:
    """Whether it is there to hold an output's name."""
    return node.op_type == "Identity" and node.outputs[0].is_graph_output()


def can_be_named(value: ir.Value) -> bool:
    """Inputs, constants and outputs have names of their own."""
    return value.producer() is not None and not value.is_graph_output()
