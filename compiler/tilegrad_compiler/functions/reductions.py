"""Reductions, running sums and sorting."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import BOOL, FLOAT64, FLOATS, INT32, INT64, UINT8, DType, widened
from tilegrad_compiler.core.shapes import Dim, axis_of, numel
from tilegrad_compiler.core.values import Value, apply, constant, op
from tilegrad_compiler.functions.indexing import at_least_1d
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import axes_of
from tilegrad_compiler.operators.positions import precomputed
from tilegrad_compiler.operators.reductions import Axes, centered, largest, sort_keys
from tilegrad_compiler.operators.table import require

Dims = int | Sequence[int] | None


def reduced_axes(x: Value, dim: Dims) -> Axes:
    """No dimension, or an empty list of them, means all."""
    return tuple(range(x.ndim)) if dim is None or dim in ((), []) else axes_of(dim, x.ndim)


def dropped(y: Value, axes: Axes, keepdim: bool) -> Value:
    return y if keepdim else y.reshape(*(n for axis, n in enumerate(y.shape) if axis not in axes))


def summable(x: Value, dtype: DType | None) -> Value:
    return x.cast(dtype or (x.dtype if x.dtype in FLOATS else INT64))


@function()
def sum_(x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    return summable(x, dtype).sum(reduced_axes(x, dim), keepdim)


@function()
def mean(x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    dtype = dtype or x.dtype
    require(dtype in FLOATS, f"mean() needs a floating point type, not {dtype}.")
    return x.cast(widened(dtype)).mean(reduced_axes(x, dim), keepdim).cast(dtype)


@function()
def prod(x: Value, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Value:
    x, axes = summable(x, dtype), reduced_axes(x, dim)
    return op.ReduceProd(x, axes=axes, keepdims=keepdim) if axes else x


def _filled(x: Value, axes: Axes) -> Axes:
    require(all(x.shape[axis] for axis in axes), f"An empty dimension of {x} has no extreme.")
    return axes


@function("amax", "max.default")
def amax(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = _filled(x, reduced_axes(x, dim))
    return dropped(largest(x, axes), axes, keepdim) if axes else x


@function("amin", "min.default")
def amin(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    axes = _filled(x, reduced_axes(x, dim))
    return dropped(largest(x, axes, "ReduceMin"), axes, keepdim) if axes else x


def _position(name: str, x: Value, dim: int | None, keepdim: bool) -> Value:
    """The first NaN wins, as in PyTorch."""
    rows = x.reshape(x.size) if dim is None else at_least_1d(x)
    (axis,) = _filled(rows, (axis_of(dim or 0, rows.ndim),))
    found: Value = getattr(op, name)(rows, axis=axis)
    if x.dtype in FLOATS:
        missing = op.IsNaN(rows).cast(INT32)
        found = op.Where(missing.sum((axis,)) > 0, op.ArgMax(missing, axis=axis), found)
    if dim is None or not x.ndim:
        return found.reshape(*[1] * (x.ndim if keepdim else 0))
    return dropped(found, (axis,), keepdim)


@function()
def argmax(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _position("ArgMax", x, dim, keepdim)


@function()
def argmin(x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _position("ArgMin", x, dim, keepdim)


def picked(x: Value, positions: Value, dim: int, keepdim: bool) -> tuple[Value, Value]:
    """The values at positions that keep their axis, and those positions."""
    axes = axes_of(dim, x.ndim)
    values = op.GatherElements(x, positions, axis=axes[0]) if axes else x
    return dropped(values, axes, keepdim), dropped(positions, axes, keepdim)


@function("max.dim")
def max_along(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return picked(x, argmax(x, dim, keepdim=True), dim, keepdim)


@function("min.dim")
def min_along(x: Value, dim: int, keepdim: bool = False) -> tuple[Value, Value]:
    return picked(x, argmin(x, dim, keepdim=True), dim, keepdim)


def _truth(counted: Value, x: Value) -> Value:
    return counted.cast(UINT8 if x.dtype == UINT8 else BOOL)


@function()
def any_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _truth(sum_(x.cast(BOOL), dim, keepdim) > 0, x)


@function()
def all_(x: Value, dim: Dims = None, keepdim: bool = False) -> Value:
    return _truth(op.Equal(sum_(~x.cast(BOOL), dim, keepdim), 0), x)


@function("var.correction")
@promoting(1)
def var(x: Value, dim: Dims = None, correction: float | None = 1, keepdim: bool = False) -> Value:
    axes = reduced_axes(x, dim)
    offsets, _ = centered(x, axes)
    count = numel(x.shape[axis] for axis in axes)
    divisor = _degrees_of_freedom(count, 1 if correction is None else correction, x.dtype)
    return (offsets * offsets).sum(axes, keepdim) / divisor


@precomputed
def _degrees_of_freedom(count: Dim, correction: float, dtype: DType) -> Value:
    return op.Max(constant(count, FLOAT64) - correction, 0).cast(dtype)


def safe_root(x: Value, degree: float = 2) -> Value:
    """A root with a zero gradient at zero, as PyTorch's norms have."""
    zero = op.Equal(x, 0)
    safe = op.Where(zero, 1, x)
    return op.Where(zero, 0, op.Sqrt(safe) if degree == 2 else op.Pow(safe, 1 / degree))


@function("std.correction")
@promoting(1)
def std(x: Value, dim: Dims = None, correction: float | None = 1, keepdim: bool = False) -> Value:
    return safe_root(var(x, dim, correction, keepdim))


@function("var_mean.correction")
def var_mean(
    x: Value, dim: Dims = None, correction: float | None = 1, keepdim: bool = False
) -> tuple[Value, Value]:
    return var(x, dim, correction, keepdim), mean(x, dim, keepdim)


@function("std_mean.correction")
def std_mean(
    x: Value, dim: Dims = None, correction: float | None = 1, keepdim: bool = False
) -> tuple[Value, Value]:
    return std(x, dim, correction, keepdim), mean(x, dim, keepdim)


@function()
def linalg_vector_norm(
    x: Value, ord: float = 2, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None
) -> Value:
    return _norm(x.cast(dtype or x.dtype), ord, dim, keepdim)


@promoting(1)
def _norm(x: Value, order: float, dim: Dims, keepdim: bool) -> Value:
    if math.isinf(order):
        return (amax if order > 0 else amin)(op.Abs(x), dim, keepdim)
    if order in (0, 1):
        return sum_(op.Abs(x if order else op.Sign(x)), dim, keepdim)
    if order == 2:
        return safe_root(sum_(x * x, dim, keepdim))
    zero = op.Equal(x, 0)
    powers = op.Pow(op.Abs(op.Where(zero, 1, x)), order)
    return safe_root(
        sum_(op.Where(zero, 0 if order > 0 else math.inf, powers), dim, keepdim), order
    )


@function()
@promoting(1, floating=True)
def logsumexp(x: Value, dim: Dims, keepdim: bool = False) -> Value:
    if x.size == 0:
        return op.Log(sum_(x, dim, keepdim))
    axes = reduced_axes(x, dim)
    peak = op.StopGradient(largest(x, axes) if axes else x)
    peak = op.Where(op.IsInf(peak), 0, peak)
    return dropped(op.Log(sum_(op.Exp(x - peak), dim, True)) + peak, axes, keepdim)


@function()
def cumsum(x: Value, dim: int, dtype: DType | None = None) -> Value:
    x, axis = summable(x, dtype), axis_of(dim, x.ndim)
    return op.CumSum(x, axis=axis, reverse=False) if x.ndim else x


@function()
def topk(
    x: Value, k: Dim, dim: int = -1, largest: bool = True, sorted: bool = True
) -> Sequence[Value]:
    rows, axis = at_least_1d(x), axis_of(dim, x.ndim)
    require(0 <= k <= rows.shape[axis], f"k is {k}, which is out of range for {x}.")
    positions = apply("TopK", sort_keys(rows, axis), k=(k,), axis=axis, largest=largest)[1]
    results = op.GatherElements(rows, positions, axis=axis), positions
    return results if x.ndim else [result.reshape() for result in results]


@function()
def sort(
    x: Value, dim: int = -1, descending: bool = False, stable: bool | None = None
) -> Sequence[Value]:
    return topk(x, at_least_1d(x).shape[axis_of(dim, x.ndim)], dim, descending)
