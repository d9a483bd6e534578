"""Passes that remove work which is known, repeated or unused."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from tilegrad_compiler.core.routines import calls_host
from tilegrad_compiler.core.values import NUMPY, Array, Step, Value
from tilegrad_compiler.graph.nodes import ancestors
from tilegrad_compiler.operators.gradient_flow import MARKERS
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_FOLDED_GROWTH = 4096  # elements; more than that is cheaper to fill at run time than to store


def remove_gradient_markers(graph: ir.Graph) -> None:
    def unmark(step: Step) -> Replacement:
        return step.operator.expand(step.inputs, step.attributes)

    rewrite(graph, unmark, lambda node: node.op_type in MARKERS)


def fold_constants(graph: ir.Graph) -> None:
    def is_known(node: ir.Node) -> bool:
        return all(x is None or x.const_value is not None for x in node.inputs)

    def fold(step: Step) -> Replacement:
        limit = _FOLDED_GROWTH + sum(x.data.size for x in step.inputs if isinstance(x, Array))
        is_small = all(isinstance(y.size, int) and y.size <= limit for y in step.outputs)
        if not is_small or calls_host(step):
            return None
        return NUMPY.apply(step.operator, step.inputs, step.attributes)

    rewrite(graph, fold, is_known)


def merge_common_subexpressions(graph: ir.Graph) -> None:
    """Safe for random operators too: two draws differ in their stream."""
    seen: dict[Hashable, Sequence[Value]] = {}

    def merge(step: Step) -> Replacement:
        key = (step.operator, *step.inputs, *sorted(step.attributes.items()))
        first = seen.setdefault(key, step.outputs)
        return None if first is step.outputs else first

    rewrite(graph, merge)


def remove_dead_code(graph: ir.Graph) -> None:
    live = ancestors(graph.outputs)
    graph.remove([node for node in graph if node not in live], safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses():
            del graph.initializers[name]


def name_outputs_directly(graph: ir.Graph) -> None:
    """Drops the Identity before an output, which would cost a copy. No rewrite may follow."""
    for position, output in enumerate(graph.outputs):
        holder = output.producer()
        assert holder is not None
        source = holder.inputs[0]
        if source is not None and source.producer() is not None and not source.is_graph_output():
            graph.outputs[position] = source
            graph.remove(holder, safe=True)
            source.name = output.name
