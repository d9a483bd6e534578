"""Lets attention read and write heads side by side, as linear layers give and take them."""

from __future__ import annotations

import onnx_ir as ir

from tilegrad_compiler.core.values import Step, Value, current_interpreter, op
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_SWAP = (0, 2, 1, 3)
_OPERANDS = {"ScaledAttention": 3, "ScaledAttentionGrad": 5}
"""How many of each kernel's operands have heads."""


def interleave_heads(graph: ir.Graph) -> None:
    if any(node.op_type in _OPERANDS for node in graph):
        rewrite(graph, _interleaved, lambda node: node.op_type in _OPERANDS)
        rewrite(graph, _cancelled, lambda node: node.op_type == "Transpose")


def _interleaved(step: Step) -> Replacement:
    count = _OPERANDS[step.operator.name]
    operands = list(filter(None, step.inputs[:count]))
    if step.attributes.get("interleaved", True) or not all(map(_is_swapped, operands[-2:])):
        return None
    inputs = [*map(_swapped, operands), *step.inputs[count:]]
    attributes = {**step.attributes, "interleaved": True}
    results = current_interpreter().apply(step.operator, inputs, attributes)
    return [op.Transpose(y, perm=_SWAP) if y.ndim == len(_SWAP) else y for y in results]


def _cancelled(step: Step) -> Replacement:
    (x,) = filter(None, step.inputs)
    return [_swapped(x)] if tuple(step.attributes["perm"]) == _SWAP and _is_swapped(x) else None


def _is_swapped(x: Value | None) -> bool:
    """It may have been scaled since, as the rows are that see no key."""
    if step := producer(x, "Mul"):
        whole, factor = filter(None, step.inputs)
        return factor.ndim == 4 and factor.shape[-1] == 1 and _is_swapped(whole)
    return bool((step := producer(x, "Transpose")) and tuple(step.attributes["perm"]) == _SWAP)


def _swapped(x: Value) -> Value:
    if not (_is_swapped(x) and (step := producer(x))):
        return op.Transpose(x, perm=_SWAP)
    first, *factor = filter(None, step.inputs)
    return _swapped(first) * _swapped(factor[0]) if factor else first
