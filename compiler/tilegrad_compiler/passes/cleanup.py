"""Passes that remove work which is known, repeated or unused."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

import onnx_ir as ir

from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.routines import calls_host
from tilegrad_compiler.core.symbols import Symbol
from tilegrad_compiler.core.values import NUMPY, Array, Step, Value
from tilegrad_compiler.graph.nodes import hand_over, inner_graphs, removing, value_of
from tilegrad_compiler.graph.sizes import namers_in
from tilegrad_compiler.passes.rewriting import Replacement, can_be_named, is_holder, rewrite

_FOLDED_GROWTH = 4096  # elements; more than that is cheaper to fill at run time than to store


def fold_constants(graph: ir.Graph) -> None:
    def is_known(node: ir.Node) -> bool:
        return all(x is None or x.const_value is not None for x in node.inputs)

    def fold(step: Step) -> Replacement:
        limit = _FOLDED_GROWTH + sum(x.data.size for x in step.inputs if isinstance(x, Array))
        is_small = all(isinstance(y.size, int) and y.size <= limit for y in step.outputs)
        is_computable = step.operator.kernel or step.operator.expansion  # a back end's is not
        if not (is_small and is_computable) or calls_host(step) or step.is_symbolic:
            return None
        return NUMPY.apply(step.operator, step.inputs, step.attributes)

    rewrite(graph, fold, is_known)


def merge_common_subexpressions(graph: ir.Graph) -> None:
    """Safe for random operators too: two draws differ in their stream."""
    seen: dict[Hashable, Sequence[Value]] = {}

    def merge(step: Step) -> Replacement:
        if step.origin.is_deliberate:
            return None
        key = (step.operator, *step.inputs, *sorted(step.attributes.items()))
        first = seen.setdefault(key, step.outputs)
        return None if first is step.outputs else first

    rewrite(graph, merge)


def remove_dead_code(graph: ir.Graph) -> None:
    inner = (node for outer in graph for body in inner_graphs(outer) for node in body.all_nodes())
    needed = [*graph.outputs, *(x for n in inner for x in n.inputs)]
    live = set(live_steps(list(graph), needed))
    while namers := _namers_for(live, graph) - live:
        needed += [node.outputs[0] for node in namers]
        live = set(live_steps(list(graph), needed))
    graph.remove([node for node in graph if node not in live], safe=True)
    for name, value in list(graph.initializers.items()):
        if not value.uses():
            del graph.initializers[name]


def _namers_for(nodes: set[ir.Node], graph: ir.Graph) -> set[ir.Node]:
    """A later pass may ask for the value of any size that is left in a shape."""
    if not (namers := namers_in(graph)):
        return set()
    dims = (dim for node in nodes for y in node.outputs for dim in value_of(y).shape)
    names = {x.text for dim in dims if isinstance(dim, Symbol) for x in dim.unknowns}
    return {node for name, node in namers.items() if name in names}


def name_outputs_directly(graph: ir.Graph) -> None:
    """Drops the Identity before an output, which would cost a copy."""
    with removing(graph) as remove:
        for output in list(graph.outputs):
            holder = output.producer()
            source = holder.inputs[0] if holder and is_holder(holder) else None
            if holder and source and can_be_named(source):
                hand_over([output], [source])
                remove(holder)
