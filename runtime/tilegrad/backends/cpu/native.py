"""The table of our kernel library: which steps each kernel takes, and with what operands.

Each kernel is an operator with a shape rule, so builders, passes and checks treat it as any other.
A kernel is right at every size, so typical sizes may decide where it is the faster one.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from operator import mul
from typing import Any, NamedTuple

import onnx_ir as ir

from tilegrad.backends.cpu.casts import (
    before_narrowing,
    before_widening,
    is_only_narrowed,
    narrow_form,
)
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
from tilegrad_compiler.graph.nodes import GraphValue, producer, step_of
from tilegrad_compiler.operators.table import same_type
from tilegrad_compiler.passes.cleanup import remove_dead_code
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
    for name in ("GatherGrad", "SeededDropout", "SeededUniform")
}
"""By the operator that a kernel takes over. These first ones take their steps as they are."""


def kernel(name: str, infer: Callable[..., Any] | None) -> Operator:
    """One of the library's, by its name there. It takes its operands' types as they are."""
    return Operator(name, infer, widens=False)


def kernel_giving(name: str, likes: Sequence[Value]) -> Operator:
    """For one step, whose results' types are known already."""
    types = [Value(y.shape, y.dtype) for y in likes]
    return kernel(name, lambda *_, **__: list(map(same_type, types)))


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
    remove_dead_code(graph)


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


def _rounded(step: Step, a: Value, b: Value, bias: Value | None = None) -> Form:
    """For a kernel that multiplies, and can round its operands to bfloat16 as it reads them."""
    if (left := before_widening(a)) and (right := before_widening(b)):
        operands = [before_narrowing(left), before_narrowing(right), before_widening(bias) or bias]
        return operands, {"rounds": True, **_narrowing(step)}
    return [a, b, bias], {"rounds": False, "narrow": False}


def _stored(x: Value) -> Value:
    """For a kernel that reads bfloat16 too."""
    return before_widening(x) or x


def _narrowing(step: Step) -> dict[str, bool]:
    """For one that can write its first result so."""
    return {"narrow": is_only_narrowed(step.outputs[0])}


def _result(shape: Shape, narrow: bool) -> Value:
    return Value(shape, BFLOAT16 if narrow else FLOAT32)


def _convolved(
    x: Value, w: Value, *_: Value, sizes: Shape, transposed: bool, group: int, **rest: Any
) -> Value:
    filters = w.shape[1] * group if transposed else w.shape[0]
    return _result((x.shape[0], filters, *sizes), rest["narrow"])


@_row("Convolution", _convolved, "Conv", "ConvTranspose", "SizedConvTranspose")
def _convolution(
    step: Step, *inputs: Value, output_padding: Any = None, **attributes: Any
) -> Form | None:
    if attributes["kernel_shape"] is None:  # it is symbolic
        return None
    operands, types = _rounded(step, *inputs)
    sizes, transposed = step.outputs[0].shape[2:], output_padding is not None
    return operands, {**attributes, **types, "sizes": sizes, "transposed": transposed}


def _correlated(x: Value, g: Value, *, group: int, kernel_shape: Shape, **rest: Any) -> Value:
    return _result((g.shape[1], x.shape[1] // group, *kernel_shape), rest["narrow"])


@_row("ConvolutionGradWeight", _correlated, "ConvGradWeight")
def _conv_grad_weight(step: Step, x: Value, g: Value, **attributes: Any) -> Form | None:
    operands, types = _rounded(step, x, g)
    return operands, attributes | types


def _multiplied(a: Value, b: Value, *_: Value, narrow: bool, **flips: bool) -> Value:
    batch = max(a.shape[:-2], b.shape[:-2], key=len)
    rows, columns = a.shape[flips["transA"] - 2], b.shape[-1 - flips["transB"]]
    return _result((*batch, rows, columns), narrow)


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
    operands, types = _rounded(step, a, b, bias)
    rows, columns = map(typical, y.shape[-2:])
    is_small = typical(y.size) * typical(a.shape[-1 - flips["transA"]]) <= _SMALL_PRODUCT
    if not (is_small or types["rounds"]) and (rows < 4 or columns < 4):
        return None
    return operands, flips | types


@_row("CrossEntropy", lambda logits, labels, **_: _floats(labels.shape))
def _cross_entropy(step: Step, logits: Value, labels: Value, **attributes: Any) -> Form | None:
    return [_stored(logits), labels], attributes


@_row("CrossEntropyGrad", lambda g, x, _, narrow, **__: _result(x.shape, narrow))
def _cross_entropy_grad(step: Step, g: Value, x: Value, labels: Value, **rest: Any) -> Form | None:
    return [g, _stored(x), labels], rest | _narrowing(step)


@_row("MaxPooling", OPERATORS["MaxPooling"].infer)
def _max_pooling(step: Step, x: Value, **geometry: Any) -> Form | None:
    return [_stored(x)], geometry


@_row("MaxPoolingGrad", lambda g, _, sizes, narrow: _result((*g.shape[:2], *sizes), narrow))
def _max_pooling_grad(step: Step, g: Value, places: Value, **attributes: Any) -> Form | None:
    return [_stored(g), places], attributes | _narrowing(step)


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
    root = None if inner == 1 else _before_squaring(x)
    return [_stored(root or x)], {
        "squares": root is not None,
        "outer": outer,
        "inner": inner,
        "shape": (0, *step.outputs[0].shape),
    }


def _before_squaring(x: Value) -> Value | None:
    step = producer(x, "Mul")
    return step.inputs[0] if step and step.inputs[0] is step.inputs[1] else None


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


def _normalized(x: Value, *_: Value, statistics: Shape, narrow: bool, **__: Any) -> list[Value]:
    return [_result(x.shape, narrow), *_floats(statistics, statistics)]


@_row("Normalization", _normalized)
def _normalization(
    step: Step, x: Value, scale: Value, bias: Value, *, axes: Sequence[int], epsilon: float
) -> Form | None:
    sizes = _norm_layout(x, scale, axes)
    if sizes is None or (bias.shape != scale.shape and bias.size != 1):
        return None
    attributes = {"sizes": sizes, "epsilon": epsilon, "statistics": step.outputs[1].shape}
    bias = bias if bias.shape == scale.shape else bias.reshape().expand(*scale.shape)
    return [_stored(x), scale, bias], attributes | {"rectifies": 0} | _narrowing(step)


def _normalized_back(g: Value, x: Value, scale: Value, *, narrow: bool, **_: Any) -> list[Value]:
    return [_result(x.shape, narrow), *_floats(scale.shape, scale.shape)]


@_row("NormalizationBackward", _normalized_back, "NormBackward")
def _norm_backward(
    step: Step, g: Value, x: Value, scale: Value, *, axes: Sequence[int], epsilon: float
) -> Form | None:
    sizes = _norm_layout(x, scale, axes)
    attributes = {"sizes": sizes, "epsilon": epsilon, **_narrowing(step)}
    return ([_stored(g), _stored(x), scale], attributes) if sizes else None


def _attended(q: Value, k: Value, v: Value, *_: Value, **__: Any) -> list[Value]:
    """The second output is what the kernel keeps for its gradient."""
    return [Value(q.shape[:-1] + v.shape[-1:], q.dtype), *_floats((numel(q.shape[:-1]), 2))]


@_row("ScaledAttention", _attended)
def _attention(step: Step, *inputs: Any, **attributes: Any) -> Form | None:
    (query, key, value, bias, *_), heads = (*inputs, None), step.outputs[0].shape[:-2]
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2] == heads:
        return None
    if bias and (bias.shape[-1:] != key.shape[-2:-1] or bias.ndim > query.ndim):
        return None
    narrow = list(map(before_widening, inputs[:3]))
    is_narrow = all(narrow) and all(map(is_only_narrowed, step.outputs))
    operands = [*narrow, *inputs[3:]] if is_narrow else inputs
    return operands, {
        **attributes,
        "has_bias": bias is not None,
        "interleaved": False,
        "packed": False,
        "group": 1,
    }


def _attended_back(
    g: Value, y: Value, q: Value, k: Value, v: Value, *_: Value, group: int, **rest: Any
) -> list[Value]:
    """Each head of a group has its own gradient of the key and the value."""
    factors = [group if axis == 1 + rest["interleaved"] else 1 for axis in range(k.ndim)]
    return [same_type(q), *(Value(tuple(map(mul, x.shape, factors)), x.dtype) for x in (k, v))]


@_row("ScaledAttentionGrad", _attended_back)
def _attention_grad(step: Step, g: Value, *inputs: Any, **attributes: Any) -> Form | None:
    if (form := _attention(step, *inputs, **attributes)) is None:
        return None
    operands = list(filter(None, form[0]))
    y, moments = once(NATIVE["ScaledAttention"].kernel, operands, form[1])
    return [g if y.dtype == FLOAT32 else narrow_form(g), y, *operands, moments], form[1]


def once(operator: Operator, inputs: list[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
    """An operator's results, from a node that has them already if there is one."""
    readers = inputs[0].source.consumers() if isinstance(inputs[0], GraphValue) else ()
    for step in map(step_of, readers):
        is_alike = step.operator is operator and step.attributes == attributes
        if is_alike and list(map(id, step.inputs)) == list(map(id, inputs)):
            return step.outputs
    return current_interpreter().apply(operator, inputs, attributes)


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
