"""Puts a lowered step in a loop, so that one run makes all of a call's iterations."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cpu.in_place import HANDLE_SIGNALS
from tilegrad.backends.cpu.thinning import Thinned
from tilegrad_compiler.core.dtypes import BOOL
from tilegrad_compiler.core.values import Origin, Value
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import GraphValue, value_of
from tilegrad_compiler.passes.loops import prefix_names

TURNS = "<iterations>"
"""The input of [count] booleans that gives the loop its length."""


def iterated(
    step: ir.Graph,
    count: int,
    arguments: Sequence[str],
    carried: Mapping[str, str],
    thinned: Sequence[Thinned],
) -> ir.Graph:
    """Arguments and outputs get an axis for the iterations, except outputs that are carried.

    State stays outside the loop, so every iteration writes to the same storage.
    """
    builder, inner = GraphBuilder(), {str(x.name): x for x in step.inputs}
    inner[TURNS] = GraphBuilder(step).input(TURNS, Value((), BOOL)).source
    _handle_signals(step, inner[TURNS])
    outputs = {str(y.name): y for y in step.outputs}
    rows = [TURNS, *(name for name in arguments if inner[name].uses())]
    rows += [str(y.place.name) for y in thinned]
    outer = {name: x for y in thinned for name, x in y.supplied(builder, count).items()}
    for name in [name for name in inner if name not in outer]:
        like = value_of(inner[name])
        outer[name] = builder.input(
            name, Value((count, *like.shape), like.dtype) if name in (TURNS, *arguments) else like
        ).source
    parameters = [*carried.values(), *rows]
    for name in inner.keys() - parameters:
        inner[name].replace_all_uses_with(outer[name])
    results = [*carried, *(name for name in outputs if name not in carried)]
    step.inputs.clear()
    step.inputs.extend(inner[name] for name in parameters)
    step.outputs.clear()
    step.outputs.extend(outputs[name] for name in results)
    prefix_names(step, "node_Iteration_0/")

    attributes: dict[str, Any] = {"body": step, "num_scan_inputs": len(rows)}
    loop = ir.node(
        "Scan", [outer[name] for name in parameters], attributes, num_outputs=len(results)
    )
    builder.graph.append(loop)
    for name, y in zip(results, loop.outputs, strict=True):
        like, y.name = value_of(outputs[name]), name
        GraphValue(y, like if name in carried else Value((count, *like.shape), like.dtype))
        builder.graph.outputs.append(y)
    return builder.graph


def _handle_signals(step: ir.Graph, turn: ir.Value) -> None:
    """Lets Ctrl-C in between two updates: the writes wait for this node."""
    builder = GraphBuilder(step)
    builder.origin = Origin(phase="update")
    handled = builder.lift(*builder.apply(HANDLE_SIGNALS, [value_of(turn)], {}))
    step.insert_before(step[0], step[-1])
    if barrier := next((node for node in step if node.op_type == "Barrier"), None):
        barrier.resize_inputs(len(barrier.inputs) + 1)
        barrier.replace_input_with(len(barrier.inputs) - 1, handled)
