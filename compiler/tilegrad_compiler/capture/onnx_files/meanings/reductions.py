"""Reductions, running totals and softmax."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial

import numpy as np

from tilegrad_compiler.capture.onnx_files.meanings.table import meaning
from tilegrad_compiler.capture.onnx_files.sizes import Integers, integers, positions
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, widened
from tilegrad_compiler.core.shapes import axis_of, numel, replaced
from tilegrad_compiler.core.values import Value, full, op
from tilegrad_compiler.functions import activations, ordering, reductions, shaping
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.reductions import Axes, largest, limit_of


def _extremum(name: str, x: Value, axes: Axes) -> Value:
    if all(x.shape[axis] for axis in axes):
        return largest(x, axes, name) if axes else x
    shape = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    return full(shape, limit_of(x.dtype, lowest=name == "ReduceMax"), x.dtype)


def _real(x: Value) -> Value:
    return x.cast(widened(x.dtype) if x.dtype in FLOATS else FLOAT64)


_REDUCTIONS: dict[str, Callable[[Value, Axes], Value]] = {
    "ReduceSum": Value.sum,
    "ReduceMean": lambda x, axes: x.cast(widened(x.dtype)).mean(axes),
    "ReduceMax": partial(_extremum, "ReduceMax"),
    "ReduceMin": partial(_extremum, "ReduceMin"),
    "ReduceProd": lambda x, axes: op.ReduceProd(x, axes=axes, keepdims=True) if axes else x,
    "ReduceL1": lambda x, axes: op.Abs(x).sum(axes),
    "ReduceL2": lambda x, axes: reductions.safe_root((_real(x) * _real(x)).sum(axes)),
    "ReduceSumSquare": lambda x, axes: (x * x).sum(axes),
    "ReduceLogSum": lambda x, axes: op.Log(_real(x).sum(axes)),
    "ReduceLogSumExp": lambda x, axes: reductions.logsumexp(x, axes, True) if axes else x,
}


def _reduce(
    name: str,
    x: Value,
    axes: Integers | None = None,
    *,
    keepdims: int,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = shaping.axes_of(() if axes is None else integers(axes), x.ndim)
    chosen = chosen or (() if noop_with_empty_axes else tuple(range(x.ndim)))
    return reductions.dropped(_REDUCTIONS[name](x, chosen).cast(x.dtype), chosen, bool(keepdims))


def _position(
    find: Callable[..., Value], x: Value, axis: int, keepdims: int, select_last_index: int = 0
) -> Value:
    if not select_last_index:
        return find(x, axis, bool(keepdims))
    return x.shape[axis] - 1 - find(shaping.flip(x, [axis]), axis, bool(keepdims))


def _running(
    total: Callable[[Value, int], Value],
    neutral: float,
    x: Value,
    axis: Integers,
    exclusive: int = 0,
    reverse: int = 0,
) -> Value:
    along = axis_of(integers(axis)[0], x.ndim)
    y = total(shaping.flip(x, [along]) if reverse else x, along).cast(x.dtype)
    if exclusive:
        first = full(replaced(x.shape, along, 1), neutral, x.dtype)
        y = narrow(shaping.cat([first, y], along), along, 0, x.shape[along])
    return shaping.flip(y, [along]) if reverse else y


def _hardmax(x: Value, axis: int) -> Value:
    axis = axis_of(axis, x.ndim)
    places = positions(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))
    return op.Equal(reductions.argmax(x, axis, True), places).cast(x.dtype)


def _along(function: Callable[[Value, int], Value], x: Value, axis: int, opset: int) -> Value:
    """Before opset 13, all the axes from `axis` on counted as one."""
    if opset >= 13 or axis_of(axis, x.ndim) == x.ndim - 1:
        return function(x, axis)
    return function(x.reshape(numel(x.shape[:axis]), numel(x.shape[axis:])), 1).reshape(*x.shape)


for _name in _REDUCTIONS:
    meaning(_name)(partial(_reduce, _name))
meaning("ArgMax")(partial(_position, reductions.argmax))
meaning("ArgMin")(partial(_position, reductions.argmin))
meaning("CumProd")(partial(_running, ordering.cumprod, 1))
meaning("LogCumSumExp")(partial(_running, ordering.logcumsumexp, -np.inf))
meaning("LogSoftmax")(partial(_along, activations.log_softmax))
meaning("Hardmax")(partial(_along, _hardmax))


@meaning("Softmax")
def _softmax(x: Value, axis: int, opset: int, readers: Collection[str]) -> Value:
    """Exporters repair the NaN of a row that is masked out whole, but not that of its gradient."""

    def with_finite_gradient(x: Value, axis: int) -> Value:
        masked = activations.all_masked(x, axis_of(axis, x.ndim))
        return op.Where(masked, np.nan, activations.softmax(op.Where(masked, 0, x), axis))

    return _along(
        with_finite_gradient if "Where" in readers else activations.softmax, x, axis, opset
    )


@meaning("CumSum")
def _cumulative_sum(x: Value, axis: Value, exclusive: int, reverse: int) -> Value:
    if exclusive:
        return _running(reductions.cumsum, 0, x, axis, exclusive, reverse)
    return op.CumSum(x, axis=axis_of(integers(axis)[0], x.ndim), reverse=bool(reverse))
