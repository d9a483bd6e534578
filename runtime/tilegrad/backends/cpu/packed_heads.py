"""Lets attention read query, key and value in the one layer's result that they are cut from.

Its gradient then writes them side by side too.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cpu.native import kernel
from tilegrad_compiler.core.shapes import numel
from tilegrad_compiler.core.values import Step, Value, current_interpreter
from tilegrad_compiler.graph.nodes import producer, unshaped
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import Replacement, rewrite


def pack_heads(graph: ir.Graph) -> None:
    if any(node.op_type == "ScaledAttention" for node in graph):
        rewrite(graph, _packed, lambda node: node.op_type in _RULES)
        remove_dead_code(graph)


def _packed(step: Step) -> Replacement:
    return None if step.attributes.get("packed") else _RULES[step.operator.name](step)


def _attention(step: Step) -> Replacement:
    whole = _whole_of(step, step.inputs[:3])
    return whole and _applied(step, [*[whole] * 3, *step.inputs[3:]], step.outputs)


def _joined_gradients(step: Step) -> Replacement:
    parts = [x and unshaped(x) for x in step.inputs]
    backward = producer(parts[0], "ScaledAttentionGrad")
    if not backward or list(map(id, parts)) != list(map(id, backward.outputs)):
        return None
    (y,), axis, whole = (
        step.outputs,
        step.attributes["axis"],
        _whole_of(backward, backward.inputs[2:5]),
    )
    if not whole or numel(y.shape[:axis]) != numel(whole.shape[:2]):
        return None
    inputs = [*backward.inputs[:2], *[whole] * 3, *backward.inputs[5:]]
    return _applied(backward, inputs, [whole])[0].reshape(*y.shape)


def _whole_of(attention: Step, parts: Sequence[Value | None]) -> Value | None:
    """As [batch, position, all their heads, feature], if they are its thirds in this order."""
    cuts = [cut for x in parts if x and (cut := producer(unshaped(x), "Section"))]
    if len(cuts) < 3 or not (
        attention.attributes["interleaved"] and parts[0] and cuts[0].inputs[0]
    ):
        return None
    whole, (batch, positions, heads, width) = cuts[0].inputs[0], parts[0].shape
    for i, (x, cut) in enumerate(zip(filter(None, parts), cuts, strict=True)):
        axis, start, size = (cut.attributes[name] for name in ("axis", "start", "size"))
        is_third = (start, whole.shape[axis]) == (i * size, 3 * size)
        is_by_position = numel(whole.shape[:axis]) == batch * positions
        if not (
            cut.inputs[0] is whole and x.shape == parts[0].shape and is_third and is_by_position
        ):
            return None
    return whole.reshape(batch, positions, 3 * heads, width)


def _applied(step: Step, inputs: Sequence[Value | None], likes: Sequence[Value]) -> Sequence[Value]:
    def infer(*_: Any, **__: Any) -> list[Value]:
        return [Value(y.shape, y.dtype) for y in likes]

    attributes = {**step.attributes, "packed": True}
    return current_interpreter().apply(kernel(step.operator.name, infer), inputs, attributes)


_RULES = {"ScaledAttention": _attention, "Concatenation": _joined_gradients}
