"""Turns our loops and branches into ONNX's. Other passes do not see into those, so this is last."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from tilegrad_compiler.core.values import Array, Step, Value, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import (
    GraphValue,
    ancestors,
    hand_over,
    origin_of,
    step_of,
    value_of,
)
from tilegrad_compiler.graph.sizes import BORROWED
from tilegrad_compiler.operators.control_flow import scan_results
from tilegrad_compiler.passes.cleanup import remove_dead_code

Lowering = Callable[[ir.Graph], None]
"""It may add outputs to a body, which the loop or branch then has after its own."""


def lower_loops(graph: ir.Graph, lower_body: Lowering) -> None:
    loops = [node for node in graph if node.op_type in ("Scan", "Branch") and node.domain]
    for node in reversed(loops):  # so that a later loop has let go of what it does not need
        (_lower_scan if node.op_type == "Scan" else _lower_branch)(graph, node, lower_body)
    for name in [name for name, value in graph.initializers.items() if not value.uses()]:
        del graph.initializers[name]


def _lower_scan(graph: ir.Graph, node: ir.Node, lower_body: Lowering) -> None:
    step = step_of(node)
    carries, rows = step.attributes["carries"], step.attributes["rows"]
    body, sources = _body_of(step)
    wanted = {i for i, y in enumerate(node.outputs) if y.uses() or y.is_graph_output()}
    outputs = _with_needed_carries(body, wanted, carries)
    kept = [body.outputs[i] for i in outputs]
    body.outputs.clear()
    body.outputs.extend(kept)
    remove_dead_code(body)
    lower_body(body)

    # The first rows stay even if unused: they give the count.
    used_rows = [i for i in range(carries, carries + rows) if i == carries or sources[i].uses()]
    carried = [i for i in outputs if i < carries]
    inputs = [*carried, *used_rows]
    for position, source in sources.items():
        if position not in inputs:
            source.replace_all_uses_with(node.inputs[position] or source)
            body.inputs.remove(source)
    _lend_sizes(graph, node, body)
    prefix_names(body, f"{node.name}/")
    direction, stacked = int(step.attributes["reverse"]), len(body.outputs) - len(carried)
    attributes: dict[str, Any] = {"body": body, "num_scan_inputs": len(used_rows)}
    attributes["scan_input_directions"] = [direction] * len(used_rows)
    attributes |= {"scan_output_directions": [direction] * stacked} if stacked else {}
    operands, count = [node.inputs[i] for i in inputs], len(body.outputs)
    _replace(graph, node, ir.node("Scan", operands, attributes, num_outputs=count), outputs)


def _lower_branch(graph: ir.Graph, node: ir.Node, lower_body: Lowering) -> None:
    step, ways = step_of(node), {}
    outputs = [i for i, y in enumerate(node.outputs) if y.uses() or y.is_graph_output()]
    for ours, theirs in (("then", "then_branch"), ("otherwise", "else_branch")):
        builder = _body_builder()
        inputs = [
            builder.input(f"input_{i}", x) for i, x in enumerate(step.attributes[ours].inputs)
        ]
        with interpreting(builder):
            results = step.attributes[ours](*inputs)
        for position in outputs:
            builder.output(f"output_{position}", results[position])
        lower_body(builder.graph)
        for x, outer in zip(inputs, node.inputs[1:], strict=True):
            x.source.replace_all_uses_with(outer or x.source)
        _lend_sizes(graph, node, builder.graph)
        builder.graph.inputs.clear()
        prefix_names(builder.graph, f"{node.name}/{ours}/")
        ways[theirs] = builder.graph
    count = len(builder.graph.outputs)
    _replace(graph, node, ir.node("If", node.inputs[:1], ways, num_outputs=count), outputs)


def _body_builder() -> GraphBuilder:
    builder = GraphBuilder()
    builder.graph.meta[BORROWED] = {}
    return builder


def _lend_sizes(graph: ir.Graph, node: ir.Node, body: ir.Graph) -> None:
    """Those that the body needs, and that none of its own inputs shows."""
    for unknown, inner in body.meta.pop(BORROWED).items():
        builder = GraphBuilder(graph)
        builder.cursor = node
        inner.source.replace_all_uses_with(builder.lift(builder.sizes.measured(unknown)))
        body.inputs.remove(inner.source)


def _replace(graph: ir.Graph, ours: ir.Node, theirs: ir.Node, outputs: Sequence[int]) -> None:
    theirs.meta["origin"] = origin_of(ours)
    graph.insert_after(ours, theirs)
    for old, new in zip((ours.outputs[i] for i in outputs), theirs.outputs, strict=False):
        GraphValue(new, value_of(old))
        new.name = old.name
        hand_over([old], [new])
    graph.remove(ours, safe=True)


def _body_of(step: Step) -> tuple[ir.Graph, dict[int, ir.Value]]:
    """One turn as a graph of its own, and its input for each operand that is not folded in."""
    body, carries = step.attributes["body"], step.attributes["carries"]
    builder, sources = _body_builder(), {}
    builder.origin = step.origin
    arguments: list[Value] = []
    for position, (formal, x) in enumerate(zip(body.inputs, step.inputs, strict=True)):
        if isinstance(x, Array) and position >= carries + step.attributes["rows"]:
            arguments.append(x)
        else:
            arguments.append(argument := builder.input(f"input_{position}", formal))
            sources[position] = argument.source
    with interpreting(builder):
        for position, y in enumerate(scan_results(body, carries, arguments)):
            builder.output(f"output_{position}", y)
    return builder.graph, sources


def _with_needed_carries(body: ir.Graph, wanted: set[int], carries: int) -> Sequence[int]:
    while True:
        read = {x for node in ancestors([body.outputs[i] for i in wanted]) for x in node.inputs}
        if not (more := {i for i in range(carries) if body.inputs[i] in read} - wanted):
            return sorted(wanted)
        wanted = wanted | more


def prefix_names(body: ir.Graph, prefix: str) -> None:
    """ONNX wants names that are unique across all scopes."""
    for graph in (body, *body.subgraphs()):
        produced = (y for node in graph for y in node.outputs)
        for value in (*graph.inputs, *graph.initializers.values(), *produced):
            value.name = f"{prefix}{value.name}"
        for node in graph:
            node.name = f"{prefix}{node.name}"
