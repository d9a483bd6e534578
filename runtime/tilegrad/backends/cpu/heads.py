"""Lets attention read and write heads side by side, as linear layers give and take them."""

from __future__ import annotations

import onnx_ir as ir

from tilegrad.backends.cpu.native import once
from tilegrad_compiler.core.values import Step, Value, current_interpreter, op
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.passes.cleanup import remove_dead_code
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

_SWAP = (0, 2, 1, 3)
_UNPACK, _PACK = (2, 0, 3, 1, 4), (1, 3, 0, 2, 4)
"""To and from one layer that gives [batch, position, query or key or value, head, feature]."""
_OPERANDS = {"ScaledAttention": 3, "ScaledAttentionGrad": 5}
"""How many of each kernel's operands have heads."""


def interleave_heads(graph: ir.Graph) -> None:
    if any(node.op_type in _OPERANDS for node in graph):
        rewrite(graph, _interleaved, lambda node: node.op_type in _OPERANDS)
        rewrite(graph, _cancelled, lambda node: node.op_type == "Transpose")
        remove_dead_code(graph)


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
    (x,), order = filter(None, step.inputs), tuple(step.attributes["perm"])
    if order == _PACK and (stack := producer(x, "Concat")) and stack.attributes["axis"] == 0:
        parts = list(map(_before_squeezing, stack.inputs))
        if all(part and part.shape == x.shape[1:] and _is_swapped(part) for part in parts):
            rows = map(_swapped, filter(None, parts))
            return op.Concat(*(y.reshape(*y.shape[:2], 1, *y.shape[2:]) for y in rows), axis=2)
    return [_swapped(x)] if order == _SWAP and _is_swapped(x) else None


def _before_squeezing(y: Value | None) -> Value | None:
    """What it was before it gained or lost a first axis of size 1."""
    x = (step := producer(y, "Reshape")) and step.inputs[0]
    return x if x and y and (x.shape == (1, *y.shape) or y.shape == (1, *x.shape)) else None


def _unpacked(x: Value | None) -> tuple[Value, Step] | None:
    """The packed value that `x` is a part of, and the slice that picks it."""
    part = producer(_before_squeezing(x), "Slice")
    turn = producer(part.inputs[0], "Transpose") if part else None
    if not (part and turn and (packed := turn.inputs[0])):
        return None
    is_it = tuple(part.attributes["axes"]) == (0,) and tuple(turn.attributes["perm"]) == _UNPACK
    return (packed, part) if is_it else None


def _is_swapped(x: Value | None) -> bool:
    """It may have been scaled since, as the rows are that see no key."""
    if step := producer(x, "Mul"):
        whole, factor = filter(None, step.inputs)
        return factor.ndim == 4 and factor.shape[-1] == 1 and _is_swapped(whole)
    step = producer(x, "Transpose")
    return tuple(step.attributes["perm"]) == _SWAP if step else bool(_unpacked(x))


def _swapped(x: Value) -> Value:
    if found := _unpacked(x):
        packed, part = found
        (rows,) = once(part.operator, [packed], {**part.attributes, "axes": (2,)})
        return rows.reshape(*(x.shape[axis] for axis in _SWAP))
    if not (_is_swapped(x) and (step := producer(x))):
        return op.Transpose(x, perm=_SWAP)
    first, *factor = filter(None, step.inputs)
    return _swapped(first) * _swapped(factor[0]) if factor else first
