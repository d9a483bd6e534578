"""The loop that most passes share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from tilegrad_compiler.core.values import Step, Value, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import step_of

Replacement = Value | Sequence[Value] | None


def rewrite(graph: ir.Graph, rule: Callable[[Step], Replacement]) -> None:
    """Puts what `rule` builds with `op` in the place of each node. New nodes are visited too."""
    builder = GraphBuilder(graph)
    with interpreting(builder):
        for node in graph:
            if node.outputs[0].is_graph_output():  # an Identity that holds a name
                continue
            step = step_of(node)
            builder.cursor, builder.origin = node, step.origin
            replacement = rule(step)
            if replacement is not None:
                values = [replacement] if isinstance(replacement, Value) else replacement
                for old, new in zip(node.outputs, values, strict=True):
                    old.replace_all_uses_with(builder.lift(new))
                graph.remove(node, safe=True)
