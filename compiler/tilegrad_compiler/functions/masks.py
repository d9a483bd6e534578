"""Where a mask is set. How often that is becomes a size, which is known when the step runs."""

from __future__ import annotations

import numpy as np

from tilegrad_compiler.core.dtypes import BOOL, INT64
from tilegrad_compiler.core.shapes import Dim, Shape, broadcast, numel
from tilegrad_compiler.core.values import Value, constant, current_interpreter, full, op
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import stack
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.operators.table import require


def count_set(mask: Value) -> Dim:
    total = mask.cast(BOOL).cast(INT64).sum(range(mask.ndim), keepdims=False)
    return current_interpreter().symbol_for(total)


def first_set(mask: Value, count: Dim) -> Value:
    """The flat positions of the first `count` elements that are set, and -1 for any more."""
    is_set = mask.reshape(mask.size).cast(BOOL)
    ranks = op.CumSum(is_set.cast(INT64), axis=0, reverse=False) - 1
    slots = op.Where(is_set & (ranks < count), ranks, count)  # or a spare one
    table, places = full((count + 1,), -1, INT64), positions(mask.size)
    return narrow(op.ScatterElements(table, slots, places, axis=0, reduction="none"), 0, 0, count)


def set_places(mask: Value) -> Value:
    """The flat positions of the elements that are set."""
    if (known := current_interpreter().known(mask)) is not None:
        return constant(np.flatnonzero(known), INT64)
    return first_set(mask, count_set(mask))


def coordinates(places: Value, shape: Shape) -> list[Value]:
    """Flat positions as one index for each axis."""
    indices: list[Value] = []
    for size in reversed(shape[1:]):
        outer = places / op.Max(constant(size, INT64), 1)
        places, indices = outer, [places - outer * size, *indices]
    return [places, *indices][: len(shape)]


def _as_rows(places: Value, shape: Shape) -> Value:
    return stack(coordinates(places, shape), 1) if shape else full((places.size, 0), 0, INT64)


@function()
def nonzero(x: Value) -> Value:
    return _as_rows(set_places(x), x.shape)


@function()
def nonzero_static(x: Value, size: Dim, fill_value: int = -1) -> Value:
    places = first_set(x, size)
    return op.Where(places.reshape(size, 1) < 0, fill_value, _as_rows(places, x.shape))


@function()
def masked_select(x: Value, mask: Value) -> Value:
    require(mask.dtype == BOOL, f"masked_select needs a boolean mask, not {mask.dtype}.")
    shape = broadcast(x.shape, mask.shape)
    flat = x.expand(*shape).reshape(numel(shape))
    return op.Gather(flat, set_places(mask.expand(*shape)), axis=0)
