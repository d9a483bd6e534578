"""Order statistics, searches and running products and extremes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, INT64, DType, widened
from tilegrad_compiler.core.shapes import Dim, axis_of, replaced
from tilegrad_compiler.core.values import Value, constant, full, op
from tilegrad_compiler.functions.arithmetic import with_gradient_of
from tilegrad_compiler.functions.indexing import at_least_1d
from tilegrad_compiler.functions.logic import isnan
from tilegrad_compiler.functions.promotion import Scalable, promoted, promoting
from tilegrad_compiler.functions.reductions import argmax, cumsum, picked, sort, sum_, summable
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import unsqueeze
from tilegrad_compiler.functions.special import logaddexp
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.operators.reductions import per
from tilegrad_compiler.operators.table import require

Combine = Callable[[Sequence[Value], Sequence[Value]], Sequence[Value]]


def _running(combine: Combine, parts: Sequence[Value], dim: int) -> Sequence[Value]:
    """Hillis and Steele's prefix scan, whose depth is the logarithm of the length."""
    axis, reach = axis_of(dim, parts[0].ndim), 1
    size = parts[0].shape[axis] if parts[0].ndim else 1
    while reach < size:
        earlier = [narrow(x, axis, 0, size - reach) for x in parts]
        joined = combine(earlier, [narrow(x, axis, reach, size) for x in parts])
        done = (narrow(x, axis, 0, reach) for x in parts)
        parts = [op.Concat(*both, axis=axis) for both in zip(done, joined, strict=True)]
        reach *= 2
    return parts


def _positions(x: Value, dim: int) -> Value:
    if not x.ndim:
        return constant(0, INT64)
    axis = axis_of(dim, x.ndim)
    return positions(x.shape[axis], x.ndim - axis - 1).expand(*x.shape)


@function()
def cumprod(x: Value, dim: int, dtype: DType | None = None) -> Value:
    x = summable(x, dtype)
    wide = x.cast(FLOAT64 if x.dtype == FLOAT32 else widened(x.dtype))  # as PyTorch's total is
    y = _running(lambda a, b: [a[0] * b[0]], [wide], dim)[0].cast(x.dtype)
    if x.dtype not in FLOATS:
        return y
    # Factors after a zero are multiplied among themselves first, and may overflow.
    return op.Where(op.IsNaN(y) & op.Equal(cumsum(x * 0, dim), 0), 0, y)


@function("logcumsumexp", "_logcumsumexp")
@promoting(1)
def logcumsumexp(x: Value, dim: int) -> Value:
    return _running(lambda a, b: [logaddexp(a[0], b[0])], [x], dim)[0]


def _running_extreme(x: Value, dim: int, beats: Callable[[Value, Value], Value]) -> Sequence[Value]:
    def combine(earlier: Sequence[Value], later: Sequence[Value]) -> Sequence[Value]:
        wins = beats(later[0], earlier[0]) | isnan(later[0])
        return [op.Where(wins, b, a) for a, b in zip(earlier, later, strict=True)]

    return _running(combine, [x, _positions(x, dim)], dim)


@function()
def cummax(x: Value, dim: int) -> Sequence[Value]:
    return _running_extreme(x, dim, lambda a, b: a >= b)


@function()
def cummin(x: Value, dim: int) -> Sequence[Value]:
    return _running_extreme(x, dim, lambda a, b: a <= b)


def _ranked(x: Value, rank: Value, dim: int) -> Value:
    """The position of the element that sorting puts at `rank`, with its axis kept."""
    if not x.ndim:
        return constant(0, INT64)
    axis = axis_of(dim, x.ndim)
    require(x.shape[axis], "An empty dimension has no order statistic.")
    return op.GatherElements(sort(x, axis)[1], rank.expand(*replaced(x.shape, axis, 1)), axis=axis)


def _length(x: Value, dim: int) -> Dim:
    return at_least_1d(x).shape[axis_of(dim, x.ndim)]


@function()
def kthvalue(x: Value, k: Dim, dim: int = -1, keepdim: bool = False) -> Sequence[Value]:
    require(1 <= k <= _length(x, dim), f"selected number k out of range for dimension {dim}")
    return picked(x, _ranked(x, constant(k - 1, INT64), dim), dim, keepdim)


@function("median.dim")
def median_along(x: Value, dim: int, keepdim: bool = False) -> Sequence[Value]:
    middle = _ranked(x, constant((_length(x, dim) - 1) // 2, INT64), dim)
    has_nan = sum_(isnan(x), dim, keepdim=True) > 0
    return picked(x, op.Where(has_nan, argmax(x, dim, keepdim=True), middle), dim, keepdim)


@function("nanmedian.dim")
def nanmedian_along(x: Value, dim: int, keepdim: bool = False) -> Sequence[Value]:
    rank = op.Max(sum_(~isnan(x), dim, keepdim=True) - 1, 0) / 2
    return picked(x, _ranked(x, rank, dim), dim, keepdim)


def _shared_by_ties(y: Value, x: Value) -> Value:
    if x.dtype not in FLOATS:
        return y
    ties = op.Equal(x, y) | (op.IsNaN(x) & op.IsNaN(y))
    return with_gradient_of(y, per(sum_(op.Where(ties, x, 0)), sum_(ties)))


@function("median.default")
def median(x: Value) -> Value:
    return _shared_by_ties(median_along(x.reshape(x.size), 0)[0], x)


@function("nanmedian.default")
def nanmedian(x: Value) -> Value:
    return _shared_by_ties(nanmedian_along(x.reshape(x.size), 0)[0], x)


@function()
def mode(x: Value, dim: int = -1, keepdim: bool = False) -> Sequence[Value]:
    """The smallest of the most frequent values, at its last position."""
    if _length(x, dim) == 1:
        return picked(x, full(x.shape, 0, INT64), dim, keepdim)
    axis, ordered, places = axis_of(dim, x.ndim), sort(x, dim)[0], _positions(x, dim)
    before = op.GatherElements(ordered, op.Max(places - 1, 0), axis=axis)
    starts = cummax(op.Where(op.Equal(ordered, before), 0, places), axis)[0]
    return picked(x, _ranked(x, argmax(places - starts, axis, keepdim=True), dim), dim, keepdim)


@function()
def searchsorted(
    sorted_sequence: Value,
    values: Scalable,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Value | None = None,
) -> Value:
    """Counts the boundaries below each value, so it needs no `sorter`."""
    boundaries, x = promoted(sorted_sequence, values)
    boundaries = boundaries if boundaries.ndim == 1 else unsqueeze(boundaries, -2)
    x = unsqueeze(x, -1)
    above = boundaries > x if right or side == "right" else boundaries >= x
    return sum_(~(above | (isnan(boundaries) & ~isnan(x))), -1).cast(INT32 if out_int32 else INT64)


@function()
def bucketize(
    x: Scalable, boundaries: Value, out_int32: bool = False, right: bool = False
) -> Value:
    return searchsorted(boundaries, x, out_int32, right)
