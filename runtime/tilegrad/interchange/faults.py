"""Lowers a training step so that no runtime trains on bad data, even if nobody reads `fault`."""

from __future__ import annotations

import math

import onnx_ir as ir

from tilegrad.backends.standard import lower_to_standard
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Origin, Value, constant, full, interpreting, op
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import producer, value_of
from tilegrad_compiler.training.program import NEXT


def lower_for_training(graph: ir.Graph) -> None:
    lower_to_standard(graph, faults=(faults := list[Origin]()))
    if not faults:
        return
    graph.doc_string = "\n".join(
        f"{number}: {fault.complaint}" + f" (in {fault.module})" * bool(fault.module)
        for number, fault in enumerate(faults, 1)
    )
    state = {f"{x.name}{NEXT}": value_of(x) for x in graph.inputs}
    *results, fault = (y for y in graph.outputs if not _is_copy(y, state.get(str(y.name))))
    with interpreting(builder := GraphBuilder(graph)):
        zero = op.Gather(constant([0]), value_of(fault), axis=0)  # fails where indices are checked
        graph[-1].name = "The step met a fault. The graph's description lists them by idx"
        is_faulty = builder.lift(value_of(fault) + zero > 0)
        instead = {
            y: state.get(str(y.name)) or full(x.shape, math.nan, x.dtype)
            for y in results
            if (x := value_of(y)).dtype in FLOATS or y.name in state
        }
    # Unlike Where, If takes every type.
    old, new = _giving([builder.lift(x) for x in instead.values()]), _giving(list(instead))
    ways = {"then_branch": old, "else_branch": new}
    graph.append(choice := ir.node("If", [is_faulty], ways, num_outputs=len(instead)))
    for y, chosen in zip(instead, choice.outputs, strict=True):
        chosen.type, chosen.shape, chosen.name, y.name = y.type, y.shape, y.name, f"{y.name}.new"
        graph.outputs[graph.outputs.index(y)] = chosen


def _is_copy(y: ir.Value, x: Value | None) -> bool:
    return bool((step := producer(value_of(y), "Identity")) and step.inputs[0] is x)


def _giving(values: list[ir.Value]) -> ir.Graph:
    copies = [ir.Value(type=x.type, shape=x.shape) for x in values]
    nodes = [ir.node("Identity", [x], outputs=[y]) for x, y in zip(values, copies, strict=True)]
    return ir.Graph([], copies, nodes=nodes, name="way")
