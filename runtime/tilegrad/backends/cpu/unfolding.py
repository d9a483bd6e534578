"""Turns bfloat16 convolutions into matrix products, where the processor has instructions for it."""

from __future__ import annotations

from operator import ge
from typing import Any

import onnx_ir as ir

from tilegrad.backends.cpu.casts import before_widening, move_casts
from tilegrad.backends.cpu.native import kernel
from tilegrad.native import _native
from tilegrad_compiler.core.dtypes import BFLOAT16, FLOAT32
from tilegrad_compiler.core.shapes import Shape, has_symbols, numel
from tilegrad_compiler.core.values import Step, Value, current_interpreter, op
from tilegrad_compiler.operators.windows import Windows
from tilegrad_compiler.passes.rewriting import rewrite

_GEOMETRY = ("kernel_shape", "strides", "pads", "dilations")


def _unfolded_type(x: Value, *, images: Shape, **geometry: Any) -> Value:
    windows = Windows(**geometry)
    places = numel(windows.counts(images[2:]))
    return Value((images[1] * numel(windows.kernel_shape), images[0] * places), BFLOAT16)


_UNFOLD = kernel("UnfoldWindows", _unfolded_type)
_FOLD = kernel("FoldWindows", lambda _, images, **__: Value(images, FLOAT32))


def multiplies_bfloat16() -> bool:
    return _native.instruction_sets()[0] in ("amx", "avx512_bf16")


def unfold_convolutions(graph: ir.Graph) -> None:
    def concerns(node: ir.Node) -> bool:
        return node.op_type in ("Conv", "ConvTranspose", "ConvGradWeight")

    if any(map(concerns, graph)) and multiplies_bfloat16():
        rewrite(graph, _as_product, concerns)
        move_casts(graph)


def _as_product(step: Step) -> Value | None:
    (first, second, *biases), y, attributes = step.inputs, step.outputs[0], step.attributes
    x, other = before_widening(first), before_widening(second)
    if not (x and other) or attributes["group"] != 1:
        return None
    if any(has_symbols(z.shape[1:]) or 0 in z.shape for z in (x, other, y)):
        return None
    if any(map(ge, attributes.get("output_padding", ()), attributes["strides"])):
        return None  # the result would hold more windows than the input has places
    geometry, apply = {name: attributes[name] for name in _GEOMETRY}, current_interpreter().apply
    if step.operator.name == "ConvTranspose":
        windows = _product(_by_filter(other), _by_channel(x), transA=True)
        (result,) = apply(_FOLD, [windows], {"images": y.shape, **geometry})
    else:
        (windows,) = apply(_UNFOLD, [x], {"images": x.shape, **geometry})
        if step.operator.name == "ConvGradWeight":
            return _product(_by_channel(other), windows, transB=True).reshape(*y.shape)
        batch, filters, *places = y.shape
        result = _product(_by_filter(other), windows).reshape(filters, batch, numel(places))
        result = result.swap(0, 1).reshape(*y.shape)
    for bias in filter(None, biases):
        result = result + bias.reshape(y.shape[1], *[1] * (y.ndim - 2))
    return result


def _product(a: Value, b: Value, **flips: bool) -> Value:
    return op.Gemm(a.cast(FLOAT32), b.cast(FLOAT32), **{"transA": False, "transB": False} | flips)


def _by_filter(weight: Value) -> Value:
    return weight.reshape(weight.shape[0], numel(weight.shape[1:]))


def _by_channel(x: Value) -> Value:
    batch, channels, area = x.shape[0], x.shape[1], numel(x.shape[2:])
    return x.reshape(batch, channels, area).swap(0, 1).reshape(channels, batch * area)
