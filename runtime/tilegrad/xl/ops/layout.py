"""Operations that move elements. Each gives a copy, never a view."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check
from tilegrad.xl.nodes import compute, compute_all
from tilegrad.xl.tensor import (
    Tensor,
    TensorSpec,
    of_one_dtype,
    require_current,
    type_of,
    whole_numbers,
)
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import axis_of, fixed
from tilegrad_compiler.core.values import Value, op, zeros_like
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError, OutOfRangeError
from tilegrad_compiler.functions import shaping
from tilegrad_compiler.operators.indexing import without_wraparound

Bounds = int | Sequence[int | None] | None
_WHOLE = builtins.slice(None)


def reshape(t: Tensor, shape: Iterable[int]) -> Tensor:
    """The same elements in another shape. One size may be -1."""
    sizes = whole_numbers(shape)
    check(min(sizes, default=0) >= -1, f"The shape {sizes} has a negative size other than -1.")
    return compute("reshape", lambda x: shaping.reshape(x, sizes), t)


def flatten(t: Tensor) -> Tensor:
    """All elements as a vector."""
    return compute("reshape", lambda x: x.reshape(x.size), t)


def transpose(t: Tensor, permutation: Iterable[int] | None = None) -> Tensor:
    """Puts the axes in this order, or else reverses them."""
    require_current(t)
    order = whole_numbers(reversed(range(t.rank)) if permutation is None else permutation)
    return compute("transpose", lambda x: shaping.permute(x, order), t)


def concat(ts: Iterable[Tensor], axis: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    return compute("concat", lambda *xs: shaping.cat(xs, axis), *of_one_dtype(*ts))


def split(t: Tensor, splits: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Cuts `t` along `axis`. `splits` is the number of equal parts, or the size of each."""
    require_current(t)
    if not isinstance(splits, Iterable):
        size = t.shape[axis_of(axis, t.rank)]
        check(
            splits > 0 and size % splits == 0, f"{size} does not split into {splits} equal parts."
        )
        splits = [size // splits] * splits
    sizes = tuple(splits)
    return compute_all("split", lambda x: shaping.split(x, sizes, axis), t)


def gather(t: Tensor, indices: Tensor, axis: int = 0) -> Tensor:
    """As `numpy.take`, but a negative index is out of range."""
    require_current(t, indices)
    along = axis_of(axis, t.rank)
    if indices.dtype.is_floating_point or indices.dtype.name == "bool":
        raise InvalidTypeError(f"Indices must be integers, not {indices.dtype}.")

    def take(x: Value, places: Value) -> Value:
        return op.Gather(x, without_wraparound(places.cast(INT64), x.shape[along]), axis=along)

    return compute("gather", take, t, indices)


def slice(
    t: Tensor, start: Bounds = None, stop: Bounds = None, step: Bounds = None, axis: Bounds = None
) -> Tensor:
    """Python's slicing. Each argument is a number, or a list with one for each axis."""
    require_current(t)
    columns = [
        x if x is None or isinstance(x, Iterable) else [x] for x in (start, stop, step, axis)
    ]
    counts = {len(column) for column in columns if column is not None}
    check(len(counts) <= 1, "start, stop, step and axis must have the same length.")
    key = [_WHOLE] * t.rank
    for i in range(max(counts, default=0)):
        *bounds, along = (None if column is None else column[i] for column in columns)
        key[axis_of(i if along is None else along, t.rank)] = builtins.slice(*bounds)
    return subscript(t, tuple(key))


def subscript(t: Tensor, key: Any) -> Tensor:
    """`t[key]`, for numpy's basic indices or one tensor of row numbers."""
    if isinstance(key, Tensor):
        return gather(t, key)
    items = list(key) if isinstance(key, tuple) else [key]
    for item in items:
        basic = item is None or item is ... or isinstance(item, int | np.integer | builtins.slice)
        if not basic or isinstance(item, bool):
            raise InvalidTypeError(f"Cannot index with {item!r} here. Use `ops.gather`.")
    spare = t.rank - sum(item is not None and item is not ... for item in items)
    if spare < 0 or items.count(...) > 1:
        raise OutOfRangeError(f"Too many indices for {t}.")
    if ... in items:
        items[items.index(...) : items.index(...) + 1] = [_WHOLE] * spare

    def index(x: Value) -> Value:
        axis = 0
        for item in items:
            if item is None:
                x, axis = shaping.unsqueeze(x, axis), axis + 1
            elif isinstance(item, builtins.slice):
                x, axis = _sliced(x, axis, item), axis + 1
            else:
                x = shaping.select(x, axis, int(item))
        return x

    return compute("slice", index, t)


def _sliced(x: Value, axis: int, bounds: builtins.slice) -> Value:
    try:
        start, stop, step = bounds.indices(fixed(x.shape[axis]))
    except (TypeError, ValueError):
        raise InvalidValueError(f"{bounds} needs integers, and a step other than 0.") from None
    if step < 0:
        return op.Gather(x, np.arange(start, stop, step), axis=axis)
    return shaping.slice_(x, axis, start, stop, step)


def init(
    shape: Iterable[int], dtype: dtypes.dtype, name: str | None = None, init_type: str = "zero"
) -> Tensor:
    """A tensor that is zeros at each execution, and may be changed in place."""
    like = type_of(TensorSpec(shape, dtype))
    return compute(name or "init", lambda: zeros_like(like))
