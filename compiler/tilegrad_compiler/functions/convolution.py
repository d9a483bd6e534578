"""Convolution."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.table import require

Sizes = int | Sequence[int]


def per_axis(sizes: Sizes, rank: int) -> tuple[int, ...]:
    sizes = (sizes,) if isinstance(sizes, int) else tuple(sizes)
    require(len(sizes) in (1, rank), f"Expected one size or {rank}, but got {sizes}.")
    return sizes * (rank // len(sizes))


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
    groups: int,
) -> Value:
    rank = weight.ndim - 2
    operands = (x, weight) if bias is None else (x, weight, bias)
    attributes = {
        "group": groups,
        "kernel_shape": fixed_shape(weight.shape[2:]),
        "strides": per_axis(stride, rank),
        "pads": per_axis(padding, rank) * 2,
        "dilations": per_axis(dilation, rank),
    }
    if transposed:
        return op.ConvTranspose(
            *operands, output_padding=per_axis(output_padding, rank), **attributes
        )
    return op.Conv(*operands, **attributes)
