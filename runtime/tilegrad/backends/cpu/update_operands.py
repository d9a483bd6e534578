"""What an update's kernel does to a gradient as it reads it: widen it, gather it, and scale it."""

from __future__ import annotations

from typing import NamedTuple

import onnx_ir as ir

from tilegrad.backends.cpu.casts import before_widening
from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.values import Step, Value, constant
from tilegrad_compiler.graph.nodes import DOMAIN, GraphValue, producer, step_of, value_of
from tilegrad_compiler.operators.updates import UPDATES
from tilegrad_compiler.training.program import NEXT


class Gradient(NamedTuple):
    terms: Value
    factor: Value
    indices: Value | None = None
    """Of the rows that the terms are, for a table which is only looked up."""
    result: ir.Value | None = None
    """The graph's output that the terms become, by being scaled in place."""


def is_left_to_update(node: ir.Node) -> bool:
    """Whether it need not be computed, and so should join no chain."""
    y = node.outputs[0]
    if node.op_type == "Mul":
        unscaled = _unscaled(value_of(y))
        return bool(unscaled and not (y.is_graph_output() and before_widening(unscaled[0])))
    readers = y.consumers() if node.op_type == "Cast" and before_widening(value_of(y)) else ()
    return bool(readers) and all(
        x.op_type in UPDATES or (x.op_type == "Mul" and is_left_to_update(x)) for x in readers
    )


def gradient_of(update: Step) -> Gradient:
    weight, g = filter(None, update.inputs[:2])
    factor: Value = constant(1, FLOAT32)
    if isinstance(g, GraphValue) and (unscaled := _unscaled(g)):
        if not g.source.is_graph_output():
            g, factor = unscaled
        elif _may_overwrite(unscaled[0]) and not str(g.source.name).endswith(NEXT):
            return Gradient(*unscaled, result=g.source)
    if (rows := producer(g, "GatherGrad")) and rows.attributes["axis"] == 0:
        terms, indices = filter(None, rows.inputs)
        lookups = indices.source.consumers() if isinstance(indices, GraphValue) else ()
        is_checked = any(x.op_type == "Gather" and step_of(x).inputs[0] is weight for x in lookups)
        if is_checked and (terms.dtype, indices.dtype) == (FLOAT32, INT64):
            return Gradient(terms, factor, indices)
    return Gradient(before_widening(g) or g, factor)


def _unscaled(g: Value) -> tuple[Value, Value] | None:
    """Of a product with one number, as clipping makes, that one update alone reads."""
    if not (isinstance(g, GraphValue) and (step := producer(g, "Mul")) and g.dtype == FLOAT32):
        return None
    whole, factor = filter(None, step.inputs)
    is_read = [(use.node.op_type in UPDATES, use.idx) for use in g.source.uses()] == [(True, 1)]
    return (whole, factor) if is_read and not factor.ndim else None


def _may_overwrite(x: Value) -> bool:
    """Our kernels neither give nor keep views, so nothing but its scaling can see it later."""
    if not isinstance(x, GraphValue) or x.source.is_graph_output():
        return False
    nodes = x.source.producer(), *(use.node for use in x.source.uses())
    is_ours = (n and n.domain == DOMAIN and n.op_type not in (*UPDATES, "HostCall") for n in nodes)
    return sum(not ours for ours in is_ours) == 1
