"""Convolution and its two gradients, channels first, in any number of spatial dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed, fixed_shape
from tilegrad_compiler.core.values import NUMPY, Array, Thunks, Value, interpreting, op
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.table import (
    composite,
    expansion,
    require,
    require_one_dtype,
    standard,
)
from tilegrad_compiler.operators.windows import Ints, Windows


def _spatial(x: Value) -> Ints:
    return fixed_shape(x.shape[2:])


def _biased(y: Value, bias: Value | None) -> Value:
    return y if bias is None else y + bias.reshape(bias.size, *[1] * (y.ndim - 2))


def _bias_gradient(g: Value) -> Value:
    return g.sum((0, *range(2, g.ndim)), keepdims=False)


def _computed(expand: Callable[..., Value]) -> Callable[..., NDArray]:
    """A numpy kernel that runs an expansion."""

    def kernel(*arrays: NDArray | None, **attributes: Any) -> NDArray:
        with interpreting(NUMPY):
            result = expand(*(None if a is None else Array(a) for a in arrays), **attributes)
        assert isinstance(result, Array)
        return result.data

    return kernel


def _conv_type(
    x: Value, w: Value, bias: Value | None = None, *, group: int, **geometry: Ints
) -> Value:
    require_one_dtype(x, w, bias)
    require(x.ndim == w.ndim > 2, "the input and the weight must have the same rank.")
    require(x.shape[1] == w.shape[1] * group, f"the input must have {w.shape[1] * group} channels.")
    require(fixed(w.shape[0]) % group == 0, "the filters must divide evenly into the groups.")
    require(bias is None or bias.shape == w.shape[:1], "the bias needs one value per filter.")
    return Value((x.shape[0], w.shape[0], *Windows(**geometry).counts(_spatial(x))), x.dtype)


def _conv_by_columns(
    x: Value, w: Value, bias: Value | None = None, *, group: int, **geometry: Ints
) -> Value:
    windows, (batch, filters) = Windows(**geometry), (x.shape[0], w.shape[0])
    counts, depth = windows.counts(_spatial(x)), w.size // filters
    columns = windows.columns(x, _spatial(x)).reshape(batch, group, depth, math.prod(counts))
    product = w.reshape(group, filters // group, depth) @ columns
    return _biased(product.reshape(batch, filters, *counts), bias)


@standard("Conv", _conv_type, _computed(_conv_by_columns), expansion=_conv_by_columns)
def _conv(
    g: Value, y: Value, x: Value, w: Value, bias: Value | None = None, **attributes: Any
) -> Thunks:
    return (
        lambda: _input_gradient(g, w, x, **attributes),
        lambda: op.ConvGradWeight(x, g, **attributes),
        lambda: _bias_gradient(g),
    )


def _input_gradient(g: Value, w: Value, x: Value, *, group: int, **geometry: Ints) -> Value:
    leftovers = Windows(**geometry).leftovers(_spatial(x))
    return op.ConvTranspose(g, w, group=group, output_padding=leftovers, **geometry)


def _transposed_sizes(x: Value, output_padding: Ints, windows: Windows) -> Ints:
    sides = zip(_spatial(x), windows.strides, windows.spans, output_padding, strict=True)
    reach = [(size - 1) * stride + span + extra for size, stride, span, extra in sides]
    return tuple(n - a - b for n, a, b in zip(reach, windows.before, windows.after, strict=True))


def _conv_transpose_type(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    output_padding: Ints,
    **geometry: Ints,
) -> Value:
    require_one_dtype(x, w, bias)
    require(x.ndim == w.ndim > 2, "the input and the weight must have the same rank.")
    require(x.shape[1] == w.shape[0], f"the input must have {w.shape[0]} channels.")
    sizes = _transposed_sizes(x, output_padding, Windows(**geometry))
    require(min(sizes) > 0, "the output would be empty.")
    return Value((x.shape[0], w.shape[1] * group, *sizes), x.dtype)


def _conv_transpose_by_columns(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    output_padding: Ints,
    **geometry: Ints,
) -> Value:
    windows, (batch, channels) = Windows(**geometry), x.shape[:2]
    sizes = _transposed_sizes(x, output_padding, windows)
    padded, filters = windows.padded(sizes), w.shape[1] * group
    # Output padding can make room for more windows than the input has elements.
    taps = windows.taps(sizes).reshape(-1, *windows.counts(sizes))
    taps = taps[tuple(map(slice, (len(taps), *_spatial(x))))].reshape(len(taps), -1)
    rows = w.reshape(group, channels // group, w.size // channels).swap(1, 2)
    columns = rows @ x.reshape(batch, group, channels // group, taps.shape[1])
    columns = columns.reshape(batch, filters, *taps.shape)
    y = op.GatherGrad(columns, taps, axis=2, size=math.prod(padded))
    y = y.reshape(batch, filters, *padded)
    for axis, (start, size) in enumerate(zip(windows.before, sizes, strict=True), 2):
        y = narrow(y, axis, start, start + size)
    return _biased(y, bias)


@standard("ConvTranspose", _conv_transpose_type, _computed(_conv_transpose_by_columns))
def _conv_transpose(
    g: Value,
    y: Value,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    output_padding: Ints,
    **attributes: Any,
) -> Thunks:
    return (
        lambda: _cropped(op.Conv(g, w, **attributes), _spatial(x)),
        lambda: op.ConvGradWeight(g, x, **attributes),
        lambda: _bias_gradient(g),
    )


expansion("ConvTranspose")(_conv_transpose_by_columns)


def _cropped(x: Value, sizes: Ints) -> Value:
    for axis, size in enumerate(sizes, 2):
        x = narrow(x, axis, 0, size)
    return x


@composite("ConvGradWeight")
def _conv_grad_weight(
    x: Value,
    g: Value,
    *,
    group: int,
    kernel_shape: Ints,
    strides: Ints,
    pads: Ints,
    dilations: Ints,
) -> Value:
    """Convolves `x` with `g`, after the batch and the channels trade places."""
    batch, depth = x.shape[0], x.shape[1] // group
    images = x.reshape(batch, group, depth, *x.shape[2:]).swap(0, 2)
    images = images.reshape(depth, group * batch, *x.shape[2:])
    geometry = {"strides": dilations, "pads": pads, "dilations": strides}
    result = op.Conv(images, g.swap(0, 1), group=group, kernel_shape=_spatial(g), **geometry)
    return _cropped(result, kernel_shape).swap(0, 1)
