"""Writes along one dimension, and scatter's reductions."""

from __future__ import annotations

from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS, HALVES, INT64
from tilegrad_compiler.core.shapes import (
    Dim,
    agree,
    axis_of,
    broadcast,
    replaced,
)
from tilegrad_compiler.core.values import Value, full, op
from tilegrad_compiler.functions.arithmetic import floor_divide, mul
from tilegrad_compiler.functions.indexing import at_least_1d, scatter_with
from tilegrad_compiler.functions.promotion import Number, Scalable, as_value, is_number
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.operators.reductions import limit_of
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
        beyond = limit_of(x.dtype, lowest=how == "max")
        start = op.Where(counts > 0, op.Where(op.Equal(x, extreme), op.StopGradient(x), beyond), x)
    y = scatter_with(start, dim, index, src, how)
    if reduce != "mean":
        return y
    divisor = op.Max(counts + int(include_self), 1).cast(x.dtype)
    return y / divisor if x.dtype in FLOATS else floor_divide(y, divisor)


def _along(x: Value, dim: int, index: Value) -> Value:
    """A list of indices, repeated across the other dimensions."""
    require(index.ndim <= 1, f"The index is supposed to be a vector, but is {index}.")
    shape, axis = at_least_1d(x).shape, axis_of(dim, x.ndim)
    column = index.reshape(*replaced((1,) * len(shape), axis, index.size))
    return column.expand(*replaced(shape, axis, index.size))


@function()
def index_add(x: Value, dim: int, index: Value, source: Value, alpha: Number = 1) -> Value:
    rows, axis, index = at_least_1d(x), axis_of(dim, x.ndim), at_least_1d(index).cast(INT64)
    source = at_least_1d(source if is_number(alpha, 1) else mul(source, alpha).cast(source.dtype))
    require(agree(source.shape, _along(x, dim, index).shape), f"The source {source} misfits {x}.")
    size = rows.shape[axis]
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
    hits = op.GatherGrad(full(index.shape, 1, INT64), index, axis=0, size=shape[axis]) > 0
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
    spare = pad(source.reshape(source.size), (1,), (0,))  # for the elements before the first one
    return op.Where(mask, take(spare, counts).reshape(*shape), x)


def segments(boundaries: Value, size: Dim) -> Value:
    """For each position below `size`, how many boundaries lie at or before it."""
    marks = op.GatherGrad(full(boundaries.shape, 1, INT64), boundaries, axis=0, size=size + 1)
    return narrow(op.CumSum(marks, axis=0, reverse=False), 0, 0, size)
