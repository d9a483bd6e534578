"""Convolution and its two gradients, channels first, in any number of spatial dimensions."""

from __future__ import annotations

from collections.abc import Callable
from operator import add, sub
from typing import Any

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import (
    Shape,
    Symbol,
    agree,
    has_symbols,
    may_be_ordered,
    numel,
)
from tilegrad_compiler.core.symbols import bounds, settled
from tilegrad_compiler.core.values import NUMPY, Array, Thunks, Value, interpreting, op
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.operators.table import (
    composite,
    expansion,
    gradient,
    require,
    require_one_dtype,
    standard,
)
from tilegrad_compiler.operators.windows import Ints, Windows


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


def _windows(w: Value, geometry: dict[str, Any]) -> Windows:
    """`kernel_shape` is None where it is symbolic, as ONNX allows."""
    return Windows(**{**geometry, "kernel_shape": w.shape[2:]})


def _conv_type(
    x: Value, w: Value, bias: Value | None = None, *, group: int, **geometry: Ints
) -> Value:
    require_one_dtype(x, w, bias)
    require(x.ndim == w.ndim > 2, "the input and the weight must have the same rank.")
    channels = w.shape[1] * group
    require(agree(x.shape[1], channels), f"the input must have {channels} channels.")
    require(agree(w.shape[0] % group, 0), "the filters must divide evenly into the groups.")
    require(bias is None or agree(bias.shape, w.shape[:1]), "the bias needs one value per filter.")
    return Value((x.shape[0], w.shape[0], *_windows(w, geometry).counts(x.shape[2:])), x.dtype)


def _conv_by_columns(
    x: Value, w: Value, bias: Value | None = None, *, group: int, **geometry: Ints
) -> Value:
    windows, (batch, filters) = _windows(w, geometry), (x.shape[0], w.shape[0])
    counts, depth = windows.counts(x.shape[2:]), numel(w.shape[1:])
    columns = windows.columns(x).reshape(batch, group, depth, numel(counts))
    product = w.reshape(group, filters // group, depth) @ columns
    return _biased(product.reshape(batch, filters, *counts), bias)


@standard("Conv", _conv_type, _computed(_conv_by_columns), expansion=_conv_by_columns)
def _conv(
    g: Value, y: Value, x: Value, w: Value, bias: Value | None = None, **attributes: Any
) -> Thunks:
    return (
        lambda: input_gradient(g, w, x, **attributes),
        lambda: op.ConvGradWeight(x, g, **attributes),
        lambda: _bias_gradient(g),
    )


def input_gradient(g: Value, w: Value, x: Value, *, group: int, **geometry: Ints) -> Value:
    leftovers = tuple(map(sub, x.shape[2:], Windows(**geometry).covered(g.shape[2:])))
    return conv_transpose(g, w, group=group, output_padding=leftovers, **geometry)


def conv_transpose(*operands: Value, output_padding: Shape, **attributes: Any) -> Value:
    """Output padding that is a symbol must be less than the stride."""
    output_padding = tuple(map(settled, output_padding))
    operator = op.SizedConvTranspose if has_symbols(output_padding) else op.ConvTranspose
    return operator(*operands, output_padding=output_padding, **attributes)


def _transposed_sizes(x: Value, output_padding: Shape, windows: Windows) -> Shape:
    return tuple(map(add, windows.covered(x.shape[2:]), output_padding))


def _conv_transpose_type(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    output_padding: Shape,
    **geometry: Ints,
) -> Value:
    require_one_dtype(x, w, bias)
    require(x.ndim == w.ndim > 2, "the input and the weight must have the same rank.")
    require(agree(x.shape[1], w.shape[0]), f"the input must have {w.shape[0]} channels.")
    sizes = _transposed_sizes(x, output_padding, Windows(**geometry))
    require(all(may_be_ordered(1, size) for size in sizes), "the output would be empty.")
    return Value((x.shape[0], w.shape[1] * group, *sizes), x.dtype)


def _conv_transpose_by_columns(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    output_padding: Shape,
    **geometry: Ints,
) -> Value:
    windows, (batch, channels), counts = Windows(**geometry), x.shape[:2], x.shape[2:]
    rows = w.reshape(group, channels // group, numel(w.shape[1:])).swap(1, 2)
    columns = rows @ x.reshape(batch, group, channels // group, numel(counts))
    columns = columns.reshape(batch, w.shape[1] * group, numel(w.shape[2:]), numel(counts))
    sizes = _transposed_sizes(x, output_padding, windows)
    return _biased(windows.folded(columns, sizes, counts), bias)


@standard("ConvTranspose", _conv_transpose_type, _computed(_conv_transpose_by_columns))
def _conv_transpose(
    g: Value,
    y: Value,
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    output_padding: Shape,
    **attributes: Any,
) -> Thunks:
    return (
        lambda: _cropped(op.Conv(g, w, **attributes), x.shape[2:]),
        lambda: op.ConvGradWeight(g, x, **attributes),
        lambda: _bias_gradient(g),
    )


expansion("ConvTranspose")(_conv_transpose_by_columns)


@composite("SizedConvTranspose", infer=_conv_transpose_type, gradient=_conv_transpose)
def _sized_conv_transpose(*operands: Value, output_padding: Shape, **attributes: Any) -> Value:
    """Its output padding may be a symbol, unlike ONNX's. So it pads by the most, and crops."""
    like = _conv_transpose_type(*operands, output_padding=output_padding, **attributes)
    pairs = zip(output_padding, attributes["strides"], strict=True)
    most = tuple(stride - 1 if isinstance(n, Symbol) else n for n, stride in pairs)
    return _cropped(op.ConvTranspose(*operands, output_padding=most, **attributes), like.shape[2:])


def _cropped(x: Value, sizes: Shape) -> Value:
    for axis, size in enumerate(sizes, 2):
        x = narrow(x, axis, 0, size)
    return x


def _weight_type(x: Value, g: Value, *, group: int, kernel_shape: Ints, **_: Ints) -> Value:
    require_one_dtype(x, g)
    return Value((g.shape[1], x.shape[1] // group, *kernel_shape), x.dtype)


@composite("ConvGradWeight", infer=_weight_type)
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
    if bounds(x.shape[0])[0] < 1:  # onnxruntime's convolution needs a channel
        x, g = (pad(y, (0,) * y.ndim, (1, *[0] * (y.ndim - 1))) for y in (x, g))
    batch, depth = x.shape[0], x.shape[1] // group
    images = x.reshape(batch, group, depth, *x.shape[2:]).swap(0, 2)
    images = images.reshape(depth, group * batch, *x.shape[2:])
    geometry = {"strides": dilations, "pads": pads, "dilations": strides}
    field = None if has_symbols(g.shape[2:]) else g.shape[2:]
    result = op.Conv(images, g.swap(0, 1), group=group, kernel_shape=field, **geometry)
    return _cropped(result, kernel_shape).swap(0, 1)


@gradient("ConvGradWeight")
def _conv_grad_weight_gradient(w: Value, y: Value, x: Value, g: Value, **attributes: Any) -> Thunks:
    return (
        lambda: input_gradient(g, w, x, **attributes),
        lambda: _cropped(op.Conv(x, w, **attributes), g.shape[2:]),
    )
