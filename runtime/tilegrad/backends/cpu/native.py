"""Which steps our kernel library takes, and with what operands and attributes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import BOOL, FLOAT32, INT64
from tilegrad_compiler.core.shapes import fixed, fixed_shape
from tilegrad_compiler.core.values import Origin, Step, Value, full, interpreting
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.graph.nodes import DOMAIN, GraphValue, attribute_of, producer, step_of

SMALL = 4096
"""Up to this many elements, a node is mostly overhead, and is best done inside a bundle."""
_SMALL_PRODUCT = 2**18  # multiplications
_SAVED = 5  # vectors for each step of a recurrence, as in recurrent.cpp


class Saved(NamedTuple):
    """Stands for what the kernel that made these outputs kept for its gradient."""

    outputs: Value


class Form(NamedTuple):
    name: str
    inputs: Sequence[Value | Saved | None]
    """Those that are None are left out."""
    attributes: dict[str, Any]
    saves: Value | None = None
    """The type of one more output."""


Chooser = Callable[..., Form | None]
NATIVE: dict[str, Chooser] = {}


def _native(*names: str) -> Callable[[Chooser], Chooser]:
    def register(chooser: Chooser) -> Chooser:
        NATIVE.update(dict.fromkeys(names, chooser))
        return chooser

    return register


def native_form(step: Step) -> Form | None:
    chooser, (first, *others) = NATIVE.get(step.operator.name), step.outputs
    if chooser is None or first.dtype not in (FLOAT32, BOOL):
        return None
    rest = list(filter(None, (*step.inputs, *others)))
    if any(x.dtype not in (FLOAT32, INT64) for x in rest):
        return None
    if not all(isinstance(x.size, int) and x.size for x in (first, *rest)):
        return None
    return chooser(step, *step.inputs, **step.attributes)


@_native("ConvGradWeight", "CrossEntropy", "CrossEntropyGrad", "GatherGrad", "MaxPooling")
@_native("MaxPoolingGrad", "SeededDropout", "SeededUniform")
def _as_it_is(step: Step, *inputs: Value, **attributes: Any) -> Form:
    return Form(step.operator.name, inputs, attributes)


@_native("Conv", "ConvTranspose")
def _convolution(
    step: Step, *inputs: Value, output_padding: Any = None, **attributes: Any
) -> Form | None:
    """onnxruntime keeps what is a plain matrix product, and planes too small to fill a vector."""
    sizes, transposed = fixed_shape(step.outputs[0].shape[2:]), output_padding is not None
    is_pointwise = {*attributes["kernel_shape"], *attributes["strides"]} == {1} and attributes[
        "group"
    ] == 1
    vectorised = inputs[0].shape[2:] if transposed else sizes
    is_small = math.prod(fixed_shape(vectorised)) < 25 and attributes["group"] == 1
    if (is_pointwise and not transposed) or is_small:
        return None
    return Form("DirectConv", inputs, {**attributes, "sizes": sizes, "transposed": transposed})


@_native("Gemm")
def _gemm(step: Step, a: Value, b: Value, bias: Value | None = None, **flips: bool) -> Form | None:
    rows, columns = fixed_shape(step.outputs[0].shape)
    depth = fixed(a.size) // rows
    is_small = (rows + -rows % 16) * (columns + -columns % 16) * depth <= _SMALL_PRODUCT
    is_thin = flips.get("transB") and 12 <= rows <= 256 <= columns and depth <= 4096
    if not (is_small or is_thin) or (bias and bias.shape not in ((columns,), (1, columns))):
        return None
    return Form("SmallGemm", [a, b, bias], flips)


@_native("Equal")
def _equal(step: Step, x: Value, y: Value) -> Form | None:
    """Labels against the ignored one, so that a small classifier is one bundle."""
    is_small = fixed(x.size) <= SMALL and y.dtype == INT64 and not y.ndim
    return Form("EqualsInteger", [x, y], {}) if is_small else None


@_native("Gather")
def _gather(step: Step, x: Value, indices: Value, *, axis: int) -> Form | None:
    return Form("GatherColumns", [x, indices], {}) if axis == x.ndim - 1 else None


@_native("ReduceSum")
def _sum(step: Step, x: Value, *, axes: Sequence[int], keepdims: bool) -> Form | None:
    shape = fixed_shape(x.shape)
    kept = [axis for axis, size in enumerate(shape) if axis not in axes and size > 1]
    first, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    if any(shape[axis] > 1 for axis in axes if first < axis < end):
        return None
    outer, inner = math.prod(shape[:first]), math.prod(shape[end:])
    if fixed(x.size) > SMALL and 1 < inner < 16:
        return None
    return Form("Sum", [x], {"outer": outer, "inner": inner, "shape": (0, *step.outputs[0].shape)})


def _norm_layout(x: Value, scale: Value, axes: Sequence[int]) -> tuple[int, ...] | None:
    """outer, sets, channels, inner and period, as normalization.cpp has them."""
    shape, weights = fixed_shape(x.shape), (1,) * (x.ndim - scale.ndim) + fixed_shape(scale.shape)
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    first, end = (kept[0], kept[-1] + 1) if kept else (0, 0)
    varying = [axis for axis in range(x.ndim) if weights[axis] > 1] or [end]
    start, stop = min(varying[0], end), max(varying[-1] + (scale.size != 1), end)
    if kept != list(range(first, end)) or start < first or weights[start:stop] != shape[start:stop]:
        return None
    parts = shape[:first], shape[first:end], shape[end:stop], shape[stop:], shape[start:end]
    outer, _, _, inner, period = sizes = tuple(map(math.prod, parts))
    return sizes if inner > 1 or outer == period == 1 else None


@_native("Normalization")
def _normalization(
    step: Step, x: Value, scale: Value, bias: Value, *, axes: Sequence[int], epsilon: float
) -> Form | None:
    sizes = _norm_layout(x, scale, axes)
    if sizes is None or (bias.shape != scale.shape and bias.size != 1):
        return None
    attributes = {"sizes": sizes, "epsilon": epsilon, "statistics": step.outputs[1].shape}
    bias = bias if bias.shape == scale.shape else _Expanded(bias, scale)
    return Form("Normalization", [x, scale, bias], attributes | {"rectifies": 0})


@_native("NormBackward")
def _norm_backward(
    step: Step, g: Value, x: Value, scale: Value, *, axes: Sequence[int], epsilon: float
) -> Form | None:
    sizes = _norm_layout(x, scale, axes)
    return (
        sizes and Form("NormalizationBackward", [g, x, scale], {"sizes": sizes, "epsilon": epsilon})
    ) or None


@_native("ScaledAttention", "ScaledAttentionGrad")
def _attention(step: Step, *inputs: Value | None, **attributes: Any) -> Form | None:
    query, key, value, bias, *_ = (*inputs[step.operator.name != "ScaledAttention" :], None)
    assert query and key and value
    if not query.shape[:-2] == key.shape[:-2] == value.shape[:-2] == step.outputs[0].shape[:-2]:
        return None
    if bias and (bias.shape[-1:] != key.shape[-2:-1] or bias.ndim > query.ndim):
        return None
    return Form(step.operator.name, inputs, {**attributes, "has_bias": bias is not None})


_GATES = {"lstm": 4, "gru": 3}


@_native("Recurrence")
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
    time, batch, width = step.outputs[0].shape
    inputs = [
        driven,
        weight,
        bias or _Expanded(full((), 0, FLOAT32), Value(weight.shape[:1], FLOAT32)),
        *state,
    ]
    saves = Value((time, batch, width * _SAVED), FLOAT32)
    return Form("Recurrence", inputs, {"gates": _GATES[cell], "reverse": reverse}, saves)


@_native("RecurrenceGrad")
def _recurrence_grad(
    step: Step, outputs: Value, *rest: Value | None, cell: str, reverse: bool
) -> Form | None:
    forward = producer(outputs, "Recurrence")
    if cell not in _GATES or forward is None or forward.outputs[0] is not outputs:
        return None
    gradients = rest[3 + len(forward.outputs) - 1 :]
    return Form(
        "RecurrenceGrad",
        [Saved(outputs), rest[1], *gradients],
        {"gates": _GATES[cell], "reverse": reverse},
    )


class _Expanded(Value):
    """A single element that is broadcast only once the kernel is really used."""

    def __init__(self, source: Value, like: Value) -> None:
        super().__init__(like.shape, source.dtype)
        self.source = source


def use_native_kernels(graph: ir.Graph) -> None:
    """The new nodes are not in the operator table, so no pass that reads steps may follow."""
    builder, saved = GraphBuilder(graph), dict[Value, ir.Value]()
    forms = [
        (node, step, native_form(step))
        for node in graph
        if node.op_type in NATIVE
        for step in [step_of(node)]
    ]
    moved: dict[Value, ir.Value] = {}
    for node, step, form in forms:
        if form is None:
            continue
        builder.cursor, builder.origin, inputs = node, step.origin, []
        for x in filter(None, form.inputs):
            if isinstance(x, _Expanded):
                with interpreting(builder):
                    x = x.source.reshape().expand(*x.shape)
            inputs.append(
                saved[x.outputs] if isinstance(x, Saved) else moved.get(x) or builder.lift(x)
            )
        new = native_node(
            form.name,
            inputs,
            form.attributes,
            [*step.outputs, *filter(None, [form.saves])],
            step.origin,
        )
        graph.insert_after(builder.cursor, new)
        saved[step.outputs[0]] = new.outputs[-1]
        moved.update(zip(step.outputs, new.outputs, strict=False))
        hand_over(node.outputs, new.outputs)
        graph.remove(node, safe=True)


def native_node(
    name: str,
    inputs: Sequence[ir.Value],
    attributes: dict[str, Any],
    types: Sequence[Value],
    origin: Origin,
) -> ir.Node:
    plain = [attribute_of(k, int(x) if isinstance(x, bool) else x) for k, x in attributes.items()]
    node = ir.Node(DOMAIN, name, inputs, plain, num_outputs=len(types))
    node.meta["origin"] = origin
    for y, like in zip(node.outputs, types, strict=True):
        GraphValue(y, like)
    return node


def hand_over(old: Sequence[ir.Value], new: Sequence[ir.Value]) -> None:
    for source, target in zip(old, new, strict=False):
        if source.is_graph_output():
            target.name = source.name
        source.replace_all_uses_with(target, replace_graph_outputs=True)
