"""Local rewrites that leave every number as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import onnx_ir as ir

from tilegrad_compiler.core.shapes import Shape, broadcast
from tilegrad_compiler.core.values import Array, Step, Value, op
from tilegrad_compiler.graph.nodes import is_read_once, producer
from tilegrad_compiler.operators.gradient_flow import PASSING, passed_on
from tilegrad_compiler.passes.rewriting import Replacement, rewrite


def simplify(graph: ir.Graph) -> None:
    def apply_rule(step: Step) -> Replacement:
        if step.origin.is_deliberate:
            return None
        return _RULES[step.operator.name](step, *step.inputs, **step.attributes)

    rewrite(graph, apply_rule, lambda node: node.op_type in _RULES)


def _operand(step: Step) -> Value:
    assert step.inputs[0] is not None
    return step.inputs[0]


def _only_for_this(x: Value, name: str) -> Step | None:
    """The named step that makes `x`, if nothing else reads that."""
    return producer(x, name) if is_read_once(x) else None


def _is_all(x: Value, number: int) -> bool:
    return isinstance(x, Array) and x.size == 1 and bool(x.data.item() == number)


def _unchanged(step: Step, x: Value, **_: Any) -> Value | None:
    y = step.outputs[0]
    return x if (x.shape, x.dtype) == (y.shape, y.dtype) else None


def _reshape(step: Step, x: Value, *, shape: Shape) -> Value | None:
    if inner := producer(x, "Reshape"):
        return _operand(inner).reshape(*shape)
    if total := _only_for_this(x, "ReduceSum"):
        terms, axes = _operand(total), total.attributes["axes"]
        if shape == tuple(size for axis, size in enumerate(terms.shape) if axis not in axes):
            return terms.sum(axes, keepdims=False)
    return _unchanged(step, x)


def _transpose(step: Step, x: Value, *, perm: tuple[int, ...]) -> Value | None:
    if inner := producer(x, "Transpose"):
        return _operand(inner).permute(*(inner.attributes["perm"][axis] for axis in perm))
    moved = [axis for axis in perm if x.shape[axis] != 1]
    if moved == sorted(moved):
        return x.reshape(*step.outputs[0].shape)
    if (gemm := _only_for_this(x, "Gemm")) and len(gemm.inputs) == 2:
        flags = {"transA": not gemm.attributes["transB"], "transB": not gemm.attributes["transA"]}
        return op.Gemm(*reversed(gemm.inputs), **flags)
    return None


def _gemm(step: Step, a: Value, b: Value, *bias: Value, transA: bool, transB: bool) -> Value | None:
    if inner := producer(a, "Transpose"):
        return op.Gemm(_operand(inner), b, *bias, transA=not transA, transB=transB)
    if inner := producer(b, "Transpose"):
        return op.Gemm(a, _operand(inner), *bias, transA=transA, transB=not transB)
    return None


def _matmul(step: Step, a: Value, b: Value) -> Value | None:
    if a.ndim == b.ndim == 2 and (producer(a, "Transpose") or producer(b, "Transpose")):
        return op.Gemm(a, b, transA=False, transB=False)
    return None


def _sum(step: Step, x: Value, **_: Any) -> Value | None:
    y = step.outputs[0]
    return x.reshape(*y.shape) if x.size == y.size != 0 else None


def _joined_pads(a: Value, b: Value) -> Value | None:
    """The gradients of neighbouring slices, which are added up, are better put side by side."""
    pads = [producer(x, "Pad") for x in (a, b)]
    if a.shape != b.shape or not all(pad and _is_all(pad.inputs[1] or a, 0) for pad in pads):
        return None
    first, second = filter(None, pads)
    widths = enumerate((*first.attributes["pads"], *second.attributes["pads"]))
    if len(axes := {i % a.ndim for i, n in widths if n != 0}) != 1:
        return None
    axis = axes.pop()
    return _side_by_side(first, second, axis) or _side_by_side(second, first, axis)


def _side_by_side(first: Step, second: Step, axis: int) -> Value | None:
    widths, x = list(first.attributes["pads"]), _operand(first)
    if widths[axis] + x.shape[axis] != second.attributes["pads"][axis]:
        return None
    widths[x.ndim + axis] = second.attributes["pads"][x.ndim + axis]
    both = op.Concat(x, _operand(second), axis=axis)
    return both if all(n == 0 for n in widths) else op.Pad(both, 0, pads=tuple(widths))


def _add(step: Step, a: Value, b: Value) -> Value | None:
    return _joined_pads(a, b) or _arithmetic(0, commutes=True)(step, a, b)


def _concat(step: Step, *parts: Value, axis: int) -> Value | None:
    def pieces(x: Value) -> Sequence[Value | None]:
        inner = _only_for_this(x, "Concat")
        return inner.inputs if inner and inner.attributes["axis"] == axis else [x]

    flat = [piece for part in parts for piece in pieces(part)]
    if len(flat) > len(parts):
        return op.Concat(*flat, axis=axis)
    return parts[0] if len(parts) == 1 else None


def _arithmetic(neutral: int, commutes: bool) -> Callable[..., Value | None]:
    def rule(step: Step, a: Value, b: Value) -> Value | None:
        shape, again = step.outputs[0].shape, getattr(op, step.operator.name)
        if _is_all(b, neutral) and a.shape == shape:
            return a
        if commutes and _is_all(a, neutral) and b.shape == shape:
            return b
        # The operator broadcasts anyway, so an Expand before it only copies.
        if (inner := producer(a, "Expand")) and broadcast(_operand(inner).shape, b.shape) == shape:
            return again(_operand(inner), b)  # type: ignore[no-any-return]
        if (inner := producer(b, "Expand")) and broadcast(a.shape, _operand(inner).shape) == shape:
            return again(a, _operand(inner))  # type: ignore[no-any-return]
        return None

    return rule


_RULES: dict[str, Callable[..., Replacement]] = {
    **dict.fromkeys(PASSING, lambda step, *_, **__: passed_on(step)),
    "Cast": _unchanged,
    "Expand": _unchanged,
    "Slice": _unchanged,
    "Reshape": _reshape,
    "Transpose": _transpose,
    "Gemm": _gemm,
    "MatMul": _matmul,
    "ReduceSum": _sum,
    "Concat": _concat,
    "Add": _add,
    "Sub": _arithmetic(0, commutes=False),
    "Mul": _arithmetic(1, commutes=True),
    "Div": _arithmetic(1, commutes=False),
}
