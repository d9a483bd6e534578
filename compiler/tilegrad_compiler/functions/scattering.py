"""Writes along one dimension, scatter's reductions, and selection by a mask."""

from __future__ import annotations

import numpy as np

from tilegrad_compiler.core.dtypes import BOOL, FLOAT32, FLOATS, HALVES, INT64, NDArray
from tilegrad_compiler.core.shapes import axis_of, broadcast, fixed, fixed_shape, replaced
from tilegrad_compiler.core.values import Value, constant, current_interpreter, full, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.arithmetic import floor_divide, mul
from tilegrad_compiler.functions.indexing import at_least_1d, scatter_with
from tilegrad_compiler.functions.promotion import Number, Scalable, as_value, float_type
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.table import require

_REDUCTIONS = {"sum": "add", "mean": "add", "prod": "mul", "amax": "max", "amin": "min"}


@function()
def scatter_reduce(
    x: Value, dim: int, index: Value, src: Value, reduce: str, include_self: bool = True
) -> Value:
    require(reduce in _REDUCTIONS, f"reduce must be one of {', '.join(_REDUCTIONS)}.")
    if reduce == "mean" and x.dtype in HALVES:  # neither the total nor the count may fit
        wide = scatter_reduce(x.cast(FLOAT32), dim, index, src.cast(FLOAT32), reduce, include_self)
        return wide.cast(x.dtype)
    how = _REDUCTIONS[reduce]
    counts = scatter_with(full(x.shape, 0, INT64), dim, index, 1, "add")
    start = x
    if not include_self and how in ("add", "mul"):
        start = op.Where(counts > 0, int(how == "mul"), x)
    elif not include_self:
        # An excluded element that equals the result still takes a share of PyTorch's gradient.
        extreme = scatter_with(scatter_with(x, dim, index, src, "none"), dim, index, src, how)
        beyond = _limit(x, lowest=how == "max")
        start = op.Where(counts > 0, op.Where(op.Equal(x, extreme), op.StopGradient(x), beyond), x)
    y = scatter_with(start, dim, index, src, how)
    if reduce != "mean":
        return y
    divisor = op.Max(counts + int(include_self), 1).cast(x.dtype)
    return y / divisor if x.dtype in FLOATS else floor_divide(y, divisor)


def _limit(x: Value, lowest: bool) -> float:
    if x.dtype in FLOATS or x.dtype == BOOL:
        return not lowest if x.dtype == BOOL else -np.inf if lowest else np.inf
    return np.iinfo(x.dtype).min if lowest else np.iinfo(x.dtype).max


def _along(x: Value, dim: int, index: Value) -> Value:
    """A list of indices, repeated across the other dimensions."""
    require(index.ndim <= 1, f"The index is supposed to be a vector, but is {index}.")
    shape, axis = at_least_1d(x).shape, axis_of(dim, x.ndim)
    column = index.reshape(*replaced((1,) * len(shape), axis, index.size))
    return column.expand(*replaced(shape, axis, index.size))


@function()
def index_add(x: Value, dim: int, index: Value, source: Value, alpha: Number = 1) -> Value:
    rows, axis, index = at_least_1d(x), axis_of(dim, x.ndim), at_least_1d(index).cast(INT64)
    source = at_least_1d(source if alpha == 1 else mul(source, alpha).cast(source.dtype))
    require(source.shape == _along(x, dim, index).shape, f"The source {source} misfits {x}.")
    size = fixed(rows.shape[axis])
    added = op.GatherGrad(source, without_wraparound(index, size), axis=axis, size=size)
    return x + added.reshape(*x.shape)


@function()
def index_copy(x: Value, dim: int, index: Value, source: Value) -> Value:
    return scatter_with(x, dim, _along(x, dim, index), source, "none")


@function()
def index_reduce(
    x: Value, dim: int, index: Value, source: Value, reduce: str, include_self: bool = True
) -> Value:
    return scatter_reduce(x, dim, _along(x, dim, index), source, reduce, include_self)


@function()
def index_fill(x: Value, dim: int, index: Value, value: Scalable) -> Value:
    shape, axis = at_least_1d(x).shape, axis_of(dim, x.ndim)
    hits = op.GatherGrad(full(index.shape, 1, INT64), index, axis=0, size=fixed(shape[axis])) > 0
    mask = hits.reshape(*replaced((1,) * len(shape), axis, shape[axis])[: x.ndim])
    return op.Where(mask, as_value(value, x.dtype), x)


@function()
def take(x: Value, index: Value) -> Value:
    return op.Gather(x.reshape(x.size), index, axis=0)


@function()
def put(x: Value, index: Value, source: Value, accumulate: bool = False) -> Value:
    flat = (y.reshape(y.size) for y in (x, index, source))
    return op.ScatterElements(*flat, axis=0, reduction="add" if accumulate else "none").reshape(
        *x.shape
    )


@function()
def masked_scatter(x: Value, mask: Value, source: Value) -> Value:
    shape = broadcast(x.shape, mask.shape)
    mask = mask.expand(*shape)
    counts = op.CumSum(mask.cast(INT64).reshape(mask.size), axis=0, reverse=False)
    counts = checked(
        counts, counts <= source.size, "The mask has more ones than the source has elements."
    )
    if source.size == 0:
        return x.expand(*shape)
    return op.Where(mask, take(source, op.Max(counts - 1, 0)).reshape(*shape), x)


@function()
def histc(x: Value, bins: int = 100, min: Number = 0, max: Number = 0) -> Value:
    if min == max:
        raise UnsupportedError("without a range (give min and max)")
    flat = x.reshape(x.size).cast(float_type(x.dtype))
    places = op.Min(((flat - min) * bins / (max - min)).cast(INT64), bins - 1)
    inside = (flat >= min) & (flat <= max)
    return op.GatherGrad(inside.cast(x.dtype), op.Where(inside, places, 0), axis=0, size=bins)


def known_elements(x: Value) -> NDArray:
    """For an operator whose result has a size that depends on them."""
    if (data := current_interpreter().known(x)) is None:
        raise UnsupportedError(
            "its result's size depends on the data (keep a fixed size, and mask with torch.where)"
        )
    return data


@function()
def nonzero(x: Value) -> Value:
    return constant(np.argwhere(known_elements(x) != 0), INT64)


@function()
def nonzero_static(x: Value, size: int, fill_value: int = -1) -> Value:
    is_set = x.reshape(x.size).cast(BOOL)
    ranks = op.CumSum(is_set.cast(INT64), axis=0, reverse=False) - 1
    rows = op.Where(is_set & (ranks < size), ranks, size).reshape(x.size, 1)  # or a spare row
    places = constant(np.indices(fixed_shape(x.shape)).reshape(x.ndim, fixed(x.size)).T, INT64)
    table = full((size + 1, x.ndim), fill_value, INT64)
    table = op.ScatterElements(table, rows.expand(*places.shape), places, axis=0, reduction="none")
    return narrow(table, 0, 0, size)


@function()
def masked_select(x: Value, mask: Value) -> Value:
    require(mask.dtype == BOOL, f"masked_select needs a boolean mask, not {mask.dtype}.")
    shape = broadcast(x.shape, mask.shape)
    return take(x.expand(*shape), constant(np.flatnonzero(known_elements(mask.expand(*shape)))))


@function("repeat_interleave.Tensor")
def repeated_positions(repeats: Value, output_size: int | None = None) -> Value:
    if output_size is None:
        return constant(
            np.arange(fixed(repeats.size)).repeat(known_elements(repeats)), repeats.dtype
        )
    ends = op.CumSum(repeats.cast(INT64), axis=0, reverse=False)
    total = repeats.cast(INT64).sum((0,))
    positions = segments(ends, output_size).cast(repeats.dtype)
    return checked(
        positions, op.Equal(total, output_size), "output_size is not the sum of repeats."
    )


def segments(boundaries: Value, size: int) -> Value:
    """For each position below `size`, how many boundaries lie at or before it."""
    marks = op.GatherGrad(full(boundaries.shape, 1, INT64), boundaries, axis=0, size=size + 1)
    return op.Gather(op.CumSum(marks, axis=0, reverse=False), np.arange(size), axis=0)
