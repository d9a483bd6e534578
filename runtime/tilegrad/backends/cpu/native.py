"""The table of our kernel library: which steps each kernel takes, and with what operands.

Each kernel is an operator with a shape rule, so builders, passes and checks treat it as any other.
A kernel is right at every size, so typical sizes may decide where it is the faster one.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from tilegrad.backends.cpu.casts import before_narrowing, before_widening, is_only_narrowed
from tilegrad_compiler.core.dtypes import BFLOAT16, BOOL, FLOAT32, INT64
from tilegrad_compiler.core.shapes import Dim, Shape, numel
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import (
    OPERATORS,
    TYPES_ONLY,
    Inputs,
    Operator,
    Step,
    Value,
    current_interpreter,
    full,
    interpreting,
)
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.operators.table import same_type
from tilegrad_compiler.passes.rewriting import Replacement, rewrite

SMALL = 4096
"""Up to this many elements, a node is mostly overhead, and is best done inside a bundle."""
_SMALL_PRODUCT = 2**18  # multiplications
_SAVED = 5  # vectors for each step of a recurrence, as in recurrent.cpp


Form = tuple[Inputs, dict[str, Any]]
"""A kernel's operands, of which those that are None are left out, and its attributes."""
Chooser = Callable[..., Form | None]


class Row(NamedTuple):
    kernel: Operator
    choose: Chooser
    """Called as `choose(step, *inputs, **attributes)`. None declines the step."""


NATIVE: dict[str, Row] = {
    name: Row(OPERATORS[name], lambda step, *inputs, **attributes: (inputs, attributes))
    for name in (
        *("ConvGradWeight", "CrossEntropy", "CrossEntropyGrad", "GatherGrad"),
        *("MaxPooling", "MaxPoolingGrad", "SeededDropout", "SeededUniform"),
    )
}
"""By the operator that a kernel takes over. These first ones take their steps as they are."""


def kernel(name: str, infer: Callable[..., Any] | None) -> Operator:
    """One of the library's, by its name there. It takes its operands' types as they are."""
    return Operator(name, infer, widens=False)


def _row(name: str, infer: Callable[..., Any] | None, *takes: str) -> Callable[[Chooser], Chooser]:
    """Decorates a kernel's chooser. By default it takes the operator of its own name."""

    def register(chooser: Chooser) -> Chooser:
        NATIVE.update(dict.fromkeys(takes or [name], Row(kernel(name, infer), chooser)))
        return chooser

    return register


def use_native_kernels(graph: ir.Graph) -> None:
    def take_over(step: Step) -> Replacement:
        operator = NATIVE[step.operator.name].kernel
        if operator is step.operator or (form := _form(step)) is None:
            return None
        inputs, attributes = form
        results = current_interpreter().apply(operator, list(filter(None, inputs)), attributes)
        return [y.cast(like.dtype) for y, like in zip(results, step.outputs, strict=False)]

    rewrite(graph, take_over, lambda node: node.op_type in NATIVE)


def has_native_form(step: Step) -> bool:
    with interpreting(TYPES_ONLY):
        return step.operator.name in NATIVE and _form(step) is not None


def _form(step: Step) -> Form | None:
    first, *others = step.outputs
    rest = list(filter(None, (*step.inputs, *others)))
    if first.dtype not in (FLOAT32, BOOL) or any(x.dtype not in (FLOAT32, INT64) for x in rest):
        return None
    if any(0 in x.shape for x in (first, *rest)):
        return None
    return NATIVE[step.operator.name].choose(step, *step.inputs, **step.attributes)


def _floats(*shapes: Shape) -> list[Value]:
    return [Value(shape, FLOAT32) for shape in shapes]


def _convolved(
    x: Value, w: Value, *_: Value, sizes: Shape, transposed: bool, group: int, **__: Any
) -> list[Value]:
    return _floats((x.shape[0], w.shape[1] * group if transposed else w.shape[0], *sizes))


@_row("DirectConv", _convolved, "Conv", "ConvTranspose", "SizedConvTranspose")
def _convolution(
    step: Step, *inputs: Value, output_padding: Any = None, **attributes: Any
) -> Form | None:
    """onnxruntime keeps what is a plain matrix product, and planes too small to fill a vector."""
    if attributes["kernel_shape"] is None:  # it is symbolic
        return None
    sizes, transposed = step.outputs[0].shape[2:], output_padding is not None
    is_pointwise = {*attributes["kernel_shape"], *attributes["strides"], attributes["group"]} == {1}
    vectorised = inputs[0].shape[2:] if transposed else sizes
    is_small = typical(numel(vectorised)) < 25 and attributes["group"] == 1
    if (is_pointwise and not transposed) or is_small:
        return None
    return inputs, {**attributes, "sizes": sizes, "transposed": transposed}


def _multiplied(a: Value, b: Value, *_: Value, narrow: bool, **flips: bool) -> list[Value]:
    batch = max(a.shape[:-2], b.shape[:-2], key=len)
    rows, columns = a.shape[flips["transA"] - 2], b.shape[-1 - flips["transB"]]
    return [Value((*batch, rows, columns), BFLOAT16 if narrow else FLOAT32)]


@_row("Product", _multiplied, "Gemm", "MatMul")
def _product(
    step: Step, a: Value, b: Value, bias: Value | None = None, **flips: bool
) -> Form | None:
    """onnxruntime keeps what is too thin to repay packing, and batches that are broadcast."""
    y, flips = step.outputs[0], {"transA": False, "transB": False, **flips}
    if any(x.shape[:-2] not in ((), y.shape[:-2]) for x in (a, b)):
        return None
    if bias and bias.shape not in (y.shape[1:], (1, y.shape[1])):
        return None
    if (left := before_widening(a)) and (right := before_widening(b)):
        operands = [before_narrowing(left), before_narrowing(right), before_widening(bias) or bias]
        return operands, {**flips, "rounds": True, "narrow": is_only_narrowed(y)}
    rows, columns = map(typical, y.shape[-2:])
    is_small = typical(y.size) * typical(a.shape[-1 - flips["transA"]]) <= _SMALL_PRODUCT
    if not is_small and (rows < 4 or columns < 24):
        return None
    return [a, b, bias], {**flips, "rounds": False, "narrow": False}


@_row("EqualsInteger", OPERATORS["Equal"].infer, "Equal")
def _equal(step: Step, x: Value, y: Value) -> Form | None:
    """Labels against the ignored one, so that a small classifier is one bundle."""
    is_small = typical(x.size) <= SMALL and y.dtype == INT64 and not y.ndim
    return ([x, y], {}) if is_small else None


@_row("GatherColumns", lambda x, indices: _floats(x.shape[:-1] + indices.shape), "Gather")
def _gather(step: Step, x: Value, indices: Value, *, axis: int) -> Form | None:
    return ([x, indices], {}) if axis == x.ndim - 1 else None


@_row("Sum", lambda x, shape, **_: _floats(shape[1:]), "ReduceSum")
def _sum(step: Step, x: Value, *, axes: Sequence[int], keepdims: bool) -> Form | None:
    shape = x.shape
    kept = [axis for axis, size in enumerate(shape) if axis not in axes and size != 1]
    first, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    if any(shape[axis] != 1 for axis in axes if first < axis < end):
        return None
    outer, inner = numel(shape[:first]), numel(shape[end:])
    if typical(x.size) > SMALL and 1 < typical(inner) < 16:
        return None
    return [before_widening(x) or x], {
        "outer": outer,
        "inner": inner,
        "shape": (0, *step.outputs[0].shape),
    }


def _norm_layout(x: Value, scale: Value, axes: Sequence[int]) -> tuple[Dim, ...] | None:
    """outer, sets, channels, inner and period, as normalization.cpp has them."""
    shape, weights = x.shape, (1,) * (x.ndim - scale.ndim) + scale.shape
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    first, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    varying = [axis for axis in range(x.ndim) if weights[axis] != 1] or [end]
    start, stop = min(varying[0], end), max(varying[-1] + (scale.size != 1), end)
    if kept != list(range(first, end)) or start < first or weights[start:stop] != shape[start:stop]:
        return None
    parts = shape[:first], shape[first:end], shape[end:stop], shape[stop:], shape[start:end]
    outer, _, _, inner, period = sizes = tuple(map(numel, parts))
    return sizes if inner != 1 or outer == period == 1 else None


@_row("Normalization", lambda x, *_, statistics, **__: _floats(x.shape, statistics, statistics))
def _normalization(
    step: Step, x: Value, scale: Value, bias: Value, *, axes: Sequence[int], epsilon: float
) -> Form | None:
    sizes = _norm_layout(x, scale, axes)
    if sizes is None or (bias.shape != scale.shape and bias.size != 1):
        return None
    attributes = {"sizes": sizes, "epsilon": epsilon, "statistics": step.outputs[1].shape}
    bias = bias if bias.shape == scale.shape else bias.reshape().expand(*scale.shape)
    return [x, scale, bias], attributes | {"rectifies": 0}


@_row("NormalizationBackward", lambda g, x, w, **_: list(map(same_type, (x, w, w))), "NormBackward")
def _norm_backward(
    step: Step, g: Value, x: Value, scale: Value, *, axes: Sequence[int], epsilon: float
) -> Form | None:
    sizes = _norm_layout(x, scale, axes)
    return ([g, x, scale], {"sizes": sizes, "epsilon": epsilon}) if sizes else None


@_row("ScaledAttention", lambda q, k, v, *_, **__: Value(q.shape[:-1] + v.shape[-1:], q.dtype))
def _attention(
    step: Step,
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    *rest: Value | None,
    **attributes: Any,
) -> Form | None:
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2] == step.outputs[0].shape[:-2]:
        return None
    if bias and (bias.shape[-1:] != key.shape[-2:-1] or bias.ndim > query.ndim):
        return None
    count = 3 if len(step.outputs) == 1 else 4  # a gradient's own operand comes first
    narrow = list(map(before_widening, step.inputs[:count]))
    is_narrow = all(narrow) and all(map(is_only_narrowed, step.outputs))
    operands = [*narrow, *step.inputs[count:]] if is_narrow else step.inputs
    return operands, {**attributes, "has_bias": bias is not None, "interleaved": False}


@_row("ScaledAttentionGrad", OPERATORS["ScaledAttentionGrad"].infer)
def _attention_grad(step: Step, g: Value, *operands: Any, **attributes: Any) -> Form | None:
    return _attention(step, *operands, **attributes)


_GATES = {"lstm": 4, "gru": 3}


def _recurred(driven: Value, weight: Value, bias: Value, *state: Value, **_: Any) -> list[Value]:
    """The last output is what the kernel keeps for its gradient."""
    (time, batch, _gates), width = driven.shape, weight.shape[1]
    return _floats((time, batch, width), *(x.shape for x in state), (time, batch, width * _SAVED))


@_row("Recurrence", _recurred)
def _recurrence(
    step: Step,
    driven: Value,
    weight: Value,
    bias: Value | None,
    projection: Value | None,
    *state: Value,
    cell: str,
    reverse: bool,
) -> Form | None:
    if projection or cell not in _GATES:
        return None
    bias = bias or full(weight.shape[:1], 0, FLOAT32)
    return [driven, weight, bias, *state], {"gates": _GATES[cell], "reverse": reverse}


def _recurred_back(
    saved: Value, weight: Value, g: Value, *of_state: Value, gates: int, reverse: bool
) -> list[Value]:
    of_gates = [(*g.shape[:2], weight.shape[0])] * (2 if gates == _GATES["gru"] else 1)
    return _floats(*of_gates, *(x.shape for x in of_state))


@_row("RecurrenceGrad", _recurred_back)
def _recurrence_grad(
    step: Step,
    outputs: Value,
    driven: Value,
    weight: Value,
    bias: Value | None,
    *rest: Value,
    cell: str,
    reverse: bool,
) -> Form | None:
    forward = producer(outputs, "Recurrence")
    if cell not in _GATES or forward is None or forward.outputs[0] is not outputs:
        return None
    saved, gradients = forward.outputs[-1], rest[len(rest) // 2 :]
    return [saved, weight, *gradients], {"gates": _GATES[cell], "reverse": reverse}
