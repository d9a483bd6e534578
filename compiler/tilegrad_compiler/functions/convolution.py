"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.shapes import Dim, Shape, fixed, fixed_shape
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.convolution import conv_transpose
from tilegrad_compiler.operators.table import require
from tilegrad_compiler.operators.windows import Windows

Sizes = Dim | Sequence[Dim]


def dims_per_axis(sizes: Sizes, rank: int) -> Shape:
    sizes = tuple(sizes) if isinstance(sizes, Sequence) else (sizes,)
    require(len(sizes) in (1, rank), f"Expected one size or {rank}, but got {sizes}.")
    return sizes * (rank // len(sizes))


def per_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    """A window's geometry, which ONNX needs fixed."""
    return fixed_shape(dims_per_axis(sizes, rank))


@function()
@promoting(3)
def convolution(
    x: Value,
    weight: Value,
    bias: Value | None,
    stride: Sizes,
    padding: Sizes,
    dilation: Sizes,
    transposed: bool,
    output_padding: Sizes,
    groups: Dim,
) -> Value:
    rank, groups = weight.ndim - 2, fixed(groups)
    operands = (x, weight) if bias is None else (x, weight, bias)
    settings = weight.shape[2:], stride, padding, dilation
    kernel, strides, pads, dilations = (per_axis(sizes, rank) for sizes in settings)
    windows = Windows(kernel, strides, pads * 2, dilations)
    require(x.ndim == weight.ndim, f"The input {x} and the weight {weight} differ in rank.")
    if not transposed:
        return op.Conv(*operands, group=groups, **vars(windows.fitting(x.shape[2:])))
    pairs = zip(dims_per_axis(output_padding, rank), strides, strict=True)
    extra = tuple(n if 0 <= n < stride else fixed(n) for n, stride in pairs)
    y = conv_transpose(*operands, group=groups, output_padding=extra, **vars(windows))
    require(all(size > 0 for size in y.shape[2:]), "The output would be empty.")
    return y
