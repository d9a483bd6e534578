"""Lets attention read query, key and value in the one layer's result that they are cut from.

Its gradient then writes them side by side too.
"""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from tilegrad.backends.cpu.native import kernel_giving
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
    (y,), axis = step.outputs, step.attributes["axis"]
    whole = _whole_of(backward, backward.inputs[2:5])
    if not whole or numel(y.shape[:axis]) != numel(whole.shape[:2]):
        return None
    inputs = [*backward.inputs[:2], *[whole] * 3, *backward.inputs[5:]]
    return _applied(backward, inputs, [whole])[0].reshape(*y.shape)


def _whole_of(attention: Step, parts: Sequence[Value | None]) -> Value | None:
    """As [batch, position, all their heads, feature], if they are its thirds in this order."""
    given = list(filter(None, parts))
    cuts = [cut for x in given if (cut := producer(unshaped(x), "Section"))]
    whole = cuts[0].inputs[0] if len(cuts) == 3 and attention.attributes["interleaved"] else None
    if not whole or any(x.shape != given[0].shape for x in given):
        return None
    batch, positions, heads, width = given[0].shape
    for i, cut in enumerate(cuts):
        axis, start, size = (cut.attributes[name] for name in ("axis", "start", "size"))
        is_third = cut.inputs[0] is whole and (start, whole.shape[axis]) == (i * size, 3 * size)
        if not is_third or numel(whole.shape[:axis]) != batch * positions:
            return None
    return whole.reshape(batch, positions, 3 * heads, width)


def _applied(step: Step, inputs: Sequence[Value | None], likes: Sequence[Value]) -> Sequence[Value]:
    operator = kernel_giving(step.operator.name, likes)
    return current_interpreter().apply(operator, inputs, {**step.attributes, "packed": True})


_RULES = {"ScaledAttention": _attention, "Concatenation": _joined_gradients}
