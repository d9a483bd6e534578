"""Operators that move elements by indices. As in ONNX, negative indices count from the end."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import FLOATS, INT32, INT64, NDArray
from tilegrad_compiler.core.shapes import Dim, agree, may_be_ordered, numel, replaced
from tilegrad_compiler.core.values import Thunks, Value, full, op, zeros_like
from tilegrad_compiler.errors import OutOfRangeError
from tilegrad_compiler.operators.reductions import spoiled
from tilegrad_compiler.operators.table import (
    composite,
    gradient,
    require,
    require_one_dtype,
    standard,
)


def without_wraparound(indices: Value, size: Dim) -> Value:
    """Sends negative indices out of range, for the operators where PyTorch refuses them."""
    return op.Where(indices < 0, size, indices)


def scattered(x: Value, indices: Value, updates: Value, axis: int, reduction: str) -> Value:
    """`ScatterElements`, but its maximum and minimum keep NaN, which onnxruntime's can lose."""
    y = op.ScatterElements(x, indices, updates, axis=axis, reduction=reduction)
    if reduction not in ("max", "min") or x.dtype not in FLOATS:
        return y
    old, new = (op.IsNaN(part).cast(INT32) for part in (x, updates))
    return spoiled(y, op.ScatterElements(old, indices, new, axis=axis, reduction="add") > 0)


def _require_indices(indices: Value) -> None:
    require(indices.dtype in (INT32, INT64), "indices must be int32 or int64.")


def _checked(indices: NDArray, size: int) -> NDArray:
    if indices.size and not -size <= indices.min() <= indices.max() < size:
        raise OutOfRangeError(f"An index is out of range for a dimension of size {size}.")
    return indices


def _gather_type(x: Value, indices: Value, *, axis: int) -> Value:
    _require_indices(indices)
    return Value(replaced(x.shape, axis, *indices.shape), x.dtype)


def _gather_kernel(x: NDArray, indices: NDArray, *, axis: int) -> Any:
    return np.take(x, _checked(indices, x.shape[axis]), axis)


@standard("Gather", _gather_type, _gather_kernel)
def _gather(g: Value, y: Value, x: Value, indices: Value, *, axis: int) -> Thunks:
    return [lambda: op.GatherGrad(g, indices, axis=axis, size=x.shape[axis])]


@composite("GatherGrad")
def _gather_grad(g: Value, indices: Value, *, axis: int, size: Dim) -> Value:
    # ScatterND would be shorter, but onnxruntime's races on repeated indices.
    before, after = g.shape[:axis], g.shape[axis + indices.ndim :]
    rows = g.reshape(numel(before), indices.size, numel(after))
    places = indices.reshape(1, indices.size, 1).expand(*rows.shape)
    zeros = full(replaced(rows.shape, 1, size), 0, g.dtype)
    total = op.ScatterElements(zeros, places, rows, axis=1, reduction="add")
    return total.reshape(*before, size, *after)


@gradient("GatherGrad")
def _gather_grad_gradient(
    g: Value, y: Value, rows: Value, indices: Value, *, axis: int, size: Dim
) -> Thunks:
    return [lambda: op.Gather(g, indices, axis=axis)]


def _elements_type(x: Value, indices: Value, *, axis: int) -> Value:
    _require_indices(indices)
    require(x.ndim == indices.ndim, "the indices must have as many dimensions as the input.")
    pairs = zip(replaced(indices.shape, axis), replaced(x.shape, axis), strict=True)
    require(all(may_be_ordered(a, b) for a, b in pairs), "the indices are too large.")
    return Value(indices.shape, x.dtype)


def _places(x: NDArray, indices: NDArray, axis: int) -> tuple[NDArray, ...]:
    grid: list[NDArray] = list(np.indices(indices.shape, sparse=True))
    grid[axis] = _checked(indices, x.shape[axis])
    return tuple(grid)


@standard("GatherElements", _elements_type, lambda x, i, axis: x[_places(x, i, axis)])
def _gather_elements(g: Value, y: Value, x: Value, indices: Value, *, axis: int) -> Thunks:
    return [lambda: op.ScatterElements(zeros_like(x), indices, g, axis=axis, reduction="add")]


def _scatter_type(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str) -> Value:
    require_one_dtype(x, updates)
    require(
        agree(_elements_type(x, indices, axis=axis).shape, updates.shape), "the updates misfit."
    )
    return Value(x.shape, x.dtype)


_REDUCTIONS: dict[str, np.ufunc] = {
    "add": np.add,
    "mul": np.multiply,
    "max": np.maximum,
    "min": np.minimum,
}


def _scatter_kernel(
    x: NDArray, indices: NDArray, updates: NDArray, *, axis: int, reduction: str
) -> NDArray:
    result = x.copy()
    if reduction == "none":
        result[_places(x, indices, axis)] = updates
    else:
        _REDUCTIONS[reduction].at(result, _places(x, indices, axis), updates)
    return result


@standard("ScatterElements", _scatter_type, _scatter_kernel)
def _scatter_elements(
    g: Value, y: Value, x: Value, indices: Value, updates: Value, *, axis: int, reduction: str
) -> Thunks:
    def gather(source: Value) -> Value:
        return op.GatherElements(source, indices, axis=axis)

    def scatter(into: Value, source: Value, how: str) -> Value:
        return op.ScatterElements(into, indices, source, axis=axis, reduction=how)

    if reduction == "none":
        return lambda: scatter(g, zeros_like(updates), "none"), None, lambda: gather(g)
    if reduction == "add":
        return lambda: g, None, lambda: gather(g)
    if reduction == "mul":
        # The product of the other factors, without dividing by a zero.
        zero = op.Equal(updates, 0)
        safe = op.Where(zero, 1, updates)

        def of_updates() -> Value:
            zeros = gather(scatter(zeros_like(x), zero.cast(x.dtype), "add"))
            others = gather(g * scatter(x, safe, "mul")) / safe
            return op.Where(zeros > zero.cast(x.dtype), 0, others)

        return lambda: scatter(g, updates, "mul"), None, of_updates
    kept, won = op.Equal(x, y).cast(x.dtype), op.Equal(updates, gather(y)).cast(x.dtype)
    share = g / scatter(kept, won, "add")
    return lambda: kept * share, None, lambda: won * gather(share)
