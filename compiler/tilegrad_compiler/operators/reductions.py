"""Operators that combine or order the elements along axes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import (
    BOOL,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    DType,
    NDArray,
    float_limits,
    widened,
)
from tilegrad_compiler.core.shapes import Dim, may_be_ordered, replaced
from tilegrad_compiler.core.values import Thunks, Value, constant, no_gradient, op, zeros_like
from tilegrad_compiler.operators.table import require, same_type, standard

Axes = tuple[int, ...]


def largest(x: Value, axes: Axes, reduction: str = "ReduceMax") -> Value:
    """A maximum or minimum that keeps its axes, and NaN, which onnxruntime's can lose."""
    result: Value = getattr(op, reduction)(x, axes=axes, keepdims=True)
    if x.dtype not in FLOATS:
        return result
    return spoiled(result, _has_nan(x, axes))


def norm_of(x: Value) -> Value:
    return op.Sqrt((x * x).sum(range(x.ndim), keepdims=False))


def per(x: Value, count: Value) -> Value:
    """Divides by a count, which 16 bits would round or make infinite."""
    return (x.cast(widened(x.dtype)) / count.cast(widened(x.dtype))).cast(x.dtype)


def centered(x: Value, axes: Axes) -> tuple[Value, Value]:
    """`x` less its mean, and that mean. A second pass finds what the first has rounded away."""
    rough = x - (mean := x.mean(axes))
    return rough - (rest := rough.mean(axes)), mean + rest


def _has_nan(x: Value, axes: Axes) -> Value:
    return op.IsNaN(x).cast(x.dtype).sum(axes) > 0


def spoiled(x: Value, condition: Value) -> Value:
    """NaN where the condition holds. It is a product, so that the gradient is NaN there too."""
    return x * op.Where(condition, np.nan, constant(1, x.dtype))


def sort_keys(x: Value, axis: int) -> Value:
    """Ranks NaN above infinity, as PyTorch does. onnxruntime's order for it is undefined."""
    if x.dtype not in FLOATS:
        return x
    ceiling = op.Where(
        _has_nan(x, (axis,)), float(float_limits(x.dtype).max), constant(np.inf, x.dtype)
    )
    return op.Where(op.IsNaN(x), np.inf, op.Min(x, ceiling))


def _reduced_type(x: Value, *, axes: Axes, keepdims: bool) -> Value:
    require(axes and all(0 <= axis < x.ndim for axis in axes), "the axes are invalid.")
    dims = [
        (1 if i in axes else size) for i, size in enumerate(x.shape) if keepdims or i not in axes
    ]
    return Value(dims, x.dtype)


def _kept(reduced: Value, x: Value, axes: Axes) -> Value:
    return reduced.reshape(*_reduced_type(x, axes=axes, keepdims=True).shape)


def limit_of(dtype: DType, lowest: bool) -> float:
    if dtype in FLOATS or dtype == BOOL:
        return not lowest if dtype == BOOL else -np.inf if lowest else np.inf
    return np.iinfo(dtype).min if lowest else np.iinfo(dtype).max


def _reducer(function: np.ufunc) -> Any:
    def kernel(x: NDArray, *, axes: Axes, keepdims: bool) -> Any:
        start = function.identity or limit_of(x.dtype, lowest=function is np.maximum)
        return function.reduce(x, axes, keepdims=bool(keepdims), initial=start)

    return kernel


def _accumulator(x: NDArray) -> DType:
    """numpy adds in pairs only along the axis that lies together in memory."""
    return FLOAT64 if x.dtype == FLOAT32 else x.dtype


def _sum_kernel(x: NDArray, *, axes: Axes, keepdims: bool) -> Any:
    return np.sum(x, axes, _accumulator(x), keepdims=bool(keepdims))


@standard("ReduceSum", _reduced_type, _sum_kernel, static_inputs={1: "axes"})
def _sum(g: Value, y: Value, x: Value, *, axes: Axes, keepdims: bool) -> Thunks:
    return [lambda: _kept(g, x, axes).expand(*x.shape)]


@standard("ReduceMax", _reduced_type, _reducer(np.maximum), static_inputs={1: "axes"})
@standard("ReduceMin", _reduced_type, _reducer(np.minimum), static_inputs={1: "axes"})
def _extremum(g: Value, y: Value, x: Value, *, axes: Axes, keepdims: bool) -> Thunks:
    winners = op.Equal(x, _kept(y, x, axes)).cast(x.dtype)
    return [lambda: winners * per(_kept(g, x, axes), winners.cast(widened(x.dtype)).sum(axes))]


@standard("ReduceProd", _reduced_type, _reducer(np.multiply), static_inputs={1: "axes"})
def _product(g: Value, y: Value, x: Value, *, axes: Axes, keepdims: bool) -> Thunks:
    # The product of the other factors. Zeros are summed rather than masked where there is one
    # other, so that the second derivative is right too.
    zero = op.Equal(x, 0)
    safe, zeros = op.Where(zero, 1, x), op.Where(zero, x, 0)
    other_zeros = zero.cast(x.dtype).sum(axes) - zero.cast(x.dtype)
    factor = op.Where(other_zeros > 1, 0, op.Where(other_zeros > 0, zeros.sum(axes) - zeros, 1))
    product = op.ReduceProd(safe, axes=axes, keepdims=True)
    return [lambda: _kept(g, x, axes) * product / safe * factor]


def _position_type(x: Value, *, axis: int) -> Value:
    require(x.shape[axis] != 0, "an empty dimension has no extreme.")
    return Value(_reduced_type(x, axes=(axis,), keepdims=True).shape, INT64)


standard(
    "ArgMax", _position_type, lambda x, axis: x.argmax(axis, keepdims=True), gradient=no_gradient
)
standard(
    "ArgMin", _position_type, lambda x, axis: x.argmin(axis, keepdims=True), gradient=no_gradient
)


def _running_sum(x: NDArray, *, axis: int, reverse: bool) -> NDArray:
    totals = (np.flip(x, axis) if reverse else x).cumsum(axis, _accumulator(x))
    return np.flip(totals, axis) if reverse else totals


@standard("CumSum", same_type, _running_sum, static_inputs={1: "axis"})
def _cumulative_sum(g: Value, y: Value, x: Value, *, axis: int, reverse: bool) -> Thunks:
    return [lambda: op.CumSum(g, axis=axis, reverse=not reverse)]


def _top_type(x: Value, *, k: tuple[Dim], axis: int, largest: bool) -> Sequence[Value]:
    require(may_be_ordered(0, k[0], x.shape[axis]), "k is out of range.")
    shape = replaced(x.shape, axis, k[0])
    return Value(shape, x.dtype), Value(shape, INT64)


def _top_kernel(x: NDArray, *, k: tuple[int], axis: int, largest: bool) -> tuple[NDArray, NDArray]:
    if largest:  # mirrored twice, so that ties keep their order
        order = x.shape[axis] - 1 - np.flip(np.flip(x, axis).argsort(axis, kind="stable"), axis)
    else:
        order = x.argsort(axis, kind="stable")
    order = order.take(np.arange(k[0]), axis)
    return np.take_along_axis(x, order, axis), order


@standard("TopK", _top_type, _top_kernel, static_inputs={1: "k"})
def _top(g: Sequence[Value], y: Sequence[Value], x: Value, *, axis: int, **_: Any) -> Thunks:
    return [lambda: op.ScatterElements(zeros_like(x), y[1], g[0], axis=axis, reduction="none")]
