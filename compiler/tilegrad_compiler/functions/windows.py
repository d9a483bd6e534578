"""Views and copies whose elements come from positions that are known in advance."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.core.shapes import Dim, axis_of, fixed, fixed_shape, numel
from tilegrad_compiler.core.values import Array, Value, constant, op
from tilegrad_compiler.functions.convolution import Sizes, dims_per_axis, per_axis
from tilegrad_compiler.functions.promotion import Number
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import cat, constant_pad_nd, move_axis
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.positions import positions, precomputed, progression
from tilegrad_compiler.operators.table import require
from tilegrad_compiler.operators.windows import Windows


def _two_axes(dim1: int, dim2: int, rank: int) -> list[int]:
    """An order of the axes that puts these two last."""
    pair = [axis_of(dim1, rank), axis_of(dim2, rank)]
    require(pair[0] != pair[1], f"diagonal dimensions cannot be identical {dim1}, {dim2}")
    return [*(axis for axis in range(rank) if axis not in pair), *pair]


def _diagonal_places(count: Dim, columns: Dim, offset: Dim) -> Value:
    return progression(offset if offset >= 0 else -offset * columns, count, columns + 1)


@function()
def diagonal(x: Value, offset: Dim = 0, dim1: int = 0, dim2: int = 1) -> Value:
    x = x.permute(*_two_axes(dim1, dim2, x.ndim))
    rows, columns = x.shape[-2:]
    height, width = (rows, columns - offset) if offset >= 0 else (rows + offset, columns)
    count = height if height <= width else width
    flat = x.reshape(*x.shape[:-2], rows * columns)
    places = _diagonal_places(count if count >= 0 else 0, columns, offset)
    return op.Gather(flat, places, axis=flat.ndim - 1)


@function()
def diag_embed(x: Value, offset: Dim = 0, dim1: int = -2, dim2: int = -1) -> Value:
    order, size = _two_axes(dim1, dim2, x.ndim + 1), x.shape[-1] + abs(offset)
    places = _diagonal_places(x.shape[-1], size, offset)
    flat = op.GatherGrad(x, places, axis=x.ndim - 1, size=size * size)
    return flat.reshape(*x.shape[:-1], size, size).permute(*map(order.index, range(len(order))))


@function()
def unfold(x: Value, dimension: int, size: Dim, step: Dim) -> Value:
    rows, axis = x if x.ndim else x.reshape(1), axis_of(dimension, x.ndim)
    length = rows.shape[axis]
    require(size <= length and step > 0, f"Windows of {size} every {step} do not fit in {length}.")
    places = strided_positions(((length - size) // step + 1, size), (step, 1), 0)
    windows = move_axis(op.Gather(rows, places, axis=axis), axis + 1, rows.ndim)
    return windows if x.ndim else windows.reshape(size)


@precomputed
def strided_positions(size: Sequence[Dim], stride: Sequence[Dim], offset: Dim) -> Value:
    places = constant(offset, INT64)
    for axis, (count, step) in enumerate(zip(size, stride, strict=True), 1):
        places = places + positions(count, len(size) - axis) * step
    return places


def strided_places(size: Sequence[int], stride: Sequence[int], offset: int) -> NDArray:
    places = strided_positions(fixed_shape(size), fixed_shape(stride), fixed(offset))
    assert isinstance(places, Array)
    return places.data


@function()
def as_strided(
    x: Value, size: Sequence[Dim], stride: Sequence[Dim], storage_offset: Dim | None = None
) -> Value:
    """`x` must be the whole storage, in order."""
    places = strided_positions(size, stride, 0 if storage_offset is None else storage_offset)
    return op.Gather(x.reshape(x.size), places, axis=0)


@function()
def roll(x: Value, shifts: Sizes, dims: Sizes = ()) -> Value:
    shifts, dims = (n if isinstance(n, Sequence) else [n] for n in (shifts, dims))
    if not dims:
        return roll(x.reshape(x.size), shifts, 0).reshape(*x.shape)
    require(len(shifts) == len(dims), "roll needs as many shifts as dimensions.")
    for shift, dim in zip(shifts, dims, strict=True):
        axis = axis_of(fixed(dim), x.ndim)
        if size := x.shape[axis]:
            x = cat([narrow(x, axis, -shift % size, size), narrow(x, axis, 0, -shift % size)], axis)
    return x


@precomputed
def _padded_places(size: Dim, before: Dim, after: Dim, mode: str) -> Value:
    places = progression(-before, before + size + after)
    if mode == "replicate":
        return op.Min(op.Max(places, 0), size - 1)
    if mode == "reflect":
        fits = before < size and after < size
        require(fits, "Padding size should be less than the input dimension.")
        return size - 1 - op.Abs(size - 1 - op.Abs(places))
    require(mode == "circular", f"Unrecognised padding mode {mode}.")
    fits = before <= size and after <= size
    require(fits, "Padding value causes wrapping around more than once.")
    start, end = 0 if before >= 0 else -before, size if after >= 0 else size + after
    period = op.Max(constant(end - start, INT64), 1)
    return op.Mod(places - start + period * size, period) + start


@function()
def pad(x: Value, pad: Sequence[Dim], mode: str = "constant", value: Number | None = None) -> Value:
    require(len(pad) % 2 == 0 and len(pad) <= 2 * x.ndim, f"The padding {pad} does not fit {x}.")
    if mode == "constant":
        return constant_pad_nd(x, pad, 0 if value is None else value)
    for axis, before, after in zip(reversed(range(x.ndim)), pad[::2], pad[1::2], strict=False):
        if (before, after) != (0, 0):
            require(
                before + x.shape[axis] + after >= 0, f"The padding {pad} leaves nothing of {x}."
            )
            x = op.Gather(x, _padded_places(x.shape[axis], before, after, mode), axis=axis)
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
    columns = _patches(*geometry).fitting(x.shape[-2:]).columns(images)
    return columns.reshape(*x.shape[:-3], columns.shape[1] * columns.shape[2], columns.shape[3])


@function()
def col2im(x: Value, output_size: Sizes, *geometry: Sizes) -> Value:
    sizes = dims_per_axis(output_size, 2)
    windows = _patches(*geometry).fitting(sizes)
    counts, taps = windows.counts(sizes), numel(windows.kernel_shape)
    columns = x.reshape(numel(x.shape[:-2]), x.shape[-2] // taps, taps, numel(counts))
    return windows.folded(columns, sizes, counts).reshape(*x.shape[:-2], columns.shape[1], *sizes)
