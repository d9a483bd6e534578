"""Keeps bfloat16 values narrow in memory, for kernels that convert as they read and write.

Arithmetic on them arrives as float32, between a cast that widens and one that narrows.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import BFLOAT16, BOOL, FLOAT32, DType
from tilegrad_compiler.core.values import Step, Value, apply
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import GraphValue, is_read_once, producer, step_of, value_of
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import rewrite

_MOVES = ("Reshape", "Transpose")


def before_widening(x: Value | None) -> Value | None:
    """The bfloat16 value that `x` is a cast of."""
    return _before_cast(x, BFLOAT16, FLOAT32)


def before_narrowing(x: Value) -> Value:
    """A float32 weight, for a kernel that rounds. A computed value is better kept narrow."""
    wide = _before_cast(x, FLOAT32, BFLOAT16)
    return wide if wide and not producer(wide) else x


def is_only_narrowed(y: Value) -> bool:
    if not isinstance(y, GraphValue) or y.source.is_graph_output():
        return False
    readers = y.source.consumers()
    return all(
        is_only_narrowed(value_of(x.outputs[0]))
        if _masked(value_of(x.outputs[0])) is y
        else x.op_type == "Cast" and value_of(x.outputs[0]).dtype == BFLOAT16
        for x in readers
    )


def narrow_form(x: Value) -> Value:
    """`x` in bfloat16, if that holds it exactly."""
    return before_widening(x) or (x.cast(BFLOAT16) if before_widening(_masked(x)) else x)


def _masked(y: Value) -> Value | None:
    """What `y` is but for some zeros, which rounding before or after does not change."""
    step = producer(y, "Mul")
    return step.inputs[0] if step and _before_cast(step.inputs[1], BOOL, FLOAT32) else None


def move_casts(graph: ir.Graph) -> None:
    """Elements are moved while they are narrow, which brings each cast next to its arithmetic."""

    def rule(step: Step) -> Value | None:
        x, y = step.inputs[0], step.outputs[0]
        if step.operator.name == "Cast":
            is_narrowing = x and (x.dtype, y.dtype) == (FLOAT32, BFLOAT16)
            return _narrowed_earlier(x) if x and is_narrowing else None
        narrow = before_widening(x)
        return narrow and _moved(step, narrow).cast(FLOAT32)

    if _has_bfloat16(graph):
        rewrite(graph, rule, lambda node: node.op_type in ("Cast", *_MOVES))
        remove_dead_code(graph)


def widen_at_readers(graph: ir.Graph, is_fusable: Callable[[Step], bool]) -> None:
    """Each chain gets a cast of its own to take in. Other readers share one in each phase."""
    if not _has_bfloat16(graph):
        return
    builder, made = GraphBuilder(graph), dict[object, ir.Value]()
    for previous, reader in list(pairwise(graph)):
        for position, x in enumerate(reader.inputs):
            if not (x and x.producer() and (narrow := before_widening(value_of(x)))):
                continue
            step, cast = step_of(reader), producer(value_of(x))
            key = x, reader if is_fusable(step) else step.origin.phase
            if cast and key not in made:
                builder.cursor, builder.origin = previous, step.origin
                made[key] = builder.lift(*builder.apply(cast.operator, [narrow], cast.attributes))
            reader.replace_input_with(position, made[key])
    remove_dead_code(graph)


def _has_bfloat16(graph: ir.Graph) -> bool:
    casts = (node for node in graph if node.op_type == "Cast")
    return any(
        x and x.dtype == ir.DataType.BFLOAT16 for n in casts for x in (*n.inputs, *n.outputs)
    )


def _before_cast(y: Value | None, source: DType, target: DType) -> Value | None:
    x = (cast := producer(y, "Cast")) and cast.inputs[0]
    return x if x and y and (x.dtype, y.dtype) == (source, target) else None


def _moved(move: Step, x: Value) -> Value:
    return apply(move.operator.name, x, **move.attributes)[0]


def _narrowed_earlier(x: Value) -> Value | None:
    if narrow := before_widening(x):
        return narrow
    move = producer(x) if is_read_once(x) else None
    if not (move and move.operator.name in _MOVES and (source := move.inputs[0])):
        return None
    return _moved(move, _narrowed_earlier(source) or source.cast(BFLOAT16))
