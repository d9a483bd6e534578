"""The loop that most passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tilegrad_compiler.core.values import Step, Value, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import step_of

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
    with interpreting(builder):
        for node in graph:
            if not concerns(node) or node.outputs[0].is_graph_output():  # a name's holder
                continue
            step = step_of(node)
            builder.cursor, builder.origin = node, step.origin
            replacement = rule(step)
            if replacement is not None:
                values = [replacement] if isinstance(replacement, Value) else replacement
                for old, new in zip(node.outputs, values, strict=True):
                    old.replace_all_uses_with(builder.lift(new))
                graph.remove(node, safe=True)
