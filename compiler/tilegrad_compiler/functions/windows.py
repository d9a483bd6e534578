"""Views and copies whose elements come from positions that are known in advance."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import axis_of, fixed, fixed_shape, replaced
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions.convolution import Sizes, per_axis
from tilegrad_compiler.functions.promotion import Number
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import cat, constant_pad_nd, move_axis
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.table import require
from tilegrad_compiler.operators.windows import Windows


def _two_axes(dim1: int, dim2: int, rank: int) -> list[int]:
    """An order of the axes that puts these two last."""
    pair = [axis_of(dim1, rank), axis_of(dim2, rank)]
    require(pair[0] != pair[1], f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    return [*(axis for axis in range(rank) if axis not in pair), *pair]


def _diagonal_places(rows: int, columns: int, offset: int) -> NDArray:
    first = np.arange(max(-offset, 0), min(rows, columns - offset))
    return first * (columns + 1) + offset


@function()
def diagonal(x: Value, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = x.permute(*_two_axes(dim1, dim2, x.ndim))
    rows, columns = fixed_shape(x.shape[-2:])
    flat = x.reshape(*x.shape[:-2], rows * columns)
    return op.Gather(flat, _diagonal_places(rows, columns, offset), axis=flat.ndim - 1)


@function()
def diag_embed(x: Value, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Value:
    order, size = _two_axes(dim1, dim2, x.ndim + 1), fixed(x.shape[-1]) + abs(offset)
    flat = op.GatherGrad(x, _diagonal_places(size, size, offset), axis=x.ndim - 1, size=size**2)
    return flat.reshape(*x.shape[:-1], size, size).permute(*map(order.index, range(len(order))))


@function()
def unfold(x: Value, dimension: int, size: int, step: int) -> Value:
    rows, axis = x if x.ndim else x.reshape(1), axis_of(dimension, x.ndim)
    length = fixed(rows.shape[axis])
    require(size <= length and step > 0, f"Windows of {size} every {step} do not fit in {length}.")
    places = np.arange(0, length - size + 1, step)[:, None] + np.arange(size)
    windows = move_axis(op.Gather(rows, places, axis=axis), axis + 1, rows.ndim)
    return windows if x.ndim else windows.reshape(size)


def strided_places(size: Sequence[int], stride: Sequence[int], offset: int) -> NDArray:
    steps = (
        index * step for index, step in zip(np.indices(size, sparse=True), stride, strict=True)
    )
    return np.asarray(sum(steps, np.full(size, offset)))


@function()
def as_strided(
    x: Value, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Value:
    """`x` must be the whole storage, in order."""
    return op.Gather(x.reshape(x.size), strided_places(size, stride, storage_offset or 0), axis=0)


@function()
def roll(x: Value, shifts: Sizes, dims: Sizes = ()) -> Value:
    shifts, dims = ([n] if isinstance(n, int) else n for n in (shifts, dims))
    if not dims:
        return roll(x.reshape(x.size), shifts, 0).reshape(*x.shape)
    require(len(shifts) == len(dims), "roll needs as many shifts as dimensions.")
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of(dim, x.ndim)
        if size := fixed(x.shape[axis]):
            x = cat([narrow(x, axis, -shift % size, size), narrow(x, axis, 0, -shift % size)], axis)
    return x


def _padded_places(size: int, before: int, after: int, mode: str) -> NDArray:
    places = np.arange(-before, size + after)
    if mode == "replicate":
        return places.clip(0, size - 1)
    if mode == "reflect":
        require(max(before, after) < size, "Padding size should be less than the input dimension.")
        return np.asarray(size - 1 - abs(size - 1 - abs(places)))
    require(mode == "circular", f"Unrecognised padding mode {mode}.")
    require(max(before, after) <= size, "Padding value causes wrapping around more than once.")
    start, end = max(-before, 0), size + min(after, 0)
    return (places - start) % max(end - start, 1) + start


@function()
def pad(x: Value, pad: Sequence[int], mode: str = "constant", value: Number | None = None) -> Value:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, f"The padding {pad} does not fit {x}.")
    if mode == "constant":
        return constant_pad_nd(x, pad, value or 0)
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        if before or after:
            x = op.Gather(x, _padded_places(fixed(x.shape[axis]), before, after, mode), axis=axis)
    return x


function(*(f"reflection_pad{n}d" for n in "123"))(lambda x, sizes: pad(x, sizes, "reflect"))
function(*(f"replication_pad{n}d" for n in "123"))(lambda x, sizes: pad(x, sizes, "replicate"))


def _patches(kernel_size: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes) -> Windows:
    kernel_size, stride, padding, dilation = (
        per_axis(sizes, 2) for sizes in (kernel_size, stride, padding, dilation)
    )
    return Windows(kernel_size, stride, padding * 2, dilation)


@function()
def im2col(x: Value, *geometry: Sizes) -> Value:
    images = x.reshape(*(1,) * (4 - x.ndim), *x.shape)
    columns = _patches(*geometry).columns(images, fixed_shape(x.shape[-2:]))
    return columns.reshape(*x.shape[:-3], columns.shape[1] * columns.shape[2], columns.shape[3])


@function()
def col2im(x: Value, output_size: Sizes, *geometry: Sizes) -> Value:
    windows, sizes = _patches(*geometry), per_axis(output_size, 2)
    taps, padded = windows.taps(sizes), windows.padded(sizes)
    columns = x.reshape(*replaced(x.shape, x.ndim - 2, x.shape[-2] // len(taps), len(taps)))
    flat = op.GatherGrad(columns, taps, axis=x.ndim - 1, size=padded[0] * padded[1])
    margins = [-margin for margin in reversed(windows.before) for _ in range(2)]
    return constant_pad_nd(flat.reshape(*flat.shape[:-1], *padded), margins)
