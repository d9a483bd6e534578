"""Reading and writing by index."""

from __future__ import annotations

from collections.abc import Sequence
from operator import le

from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INT64, UINT8
from tilegrad_compiler.core.shapes import agree, axis_of, numel, replaced
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.errors import OutOfRangeError
from tilegrad_compiler.functions.masks import set_places
from tilegrad_compiler.functions.promotion import Scalable, as_value
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.indexing import scattered, without_wraparound
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.operators.table import require

Indices = Sequence[Value | None]


def at_least_1d(x: Value) -> Value:
    return x if x.ndim else x.reshape(1)


@function()
def index_select(x: Value, dim: int, index: Value) -> Value:
    rows, axis = at_least_1d(x), axis_of(dim, x.ndim)
    picked = op.Gather(rows, without_wraparound(at_least_1d(index), rows.shape[axis]), axis=axis)
    return picked if x.ndim else picked.reshape()


def _element_places(x: Value, index: Value, axis: int) -> Value:
    fits = all(map(le, replaced(index.shape, axis), replaced(x.shape, axis)))
    require(fits, f"The index {index} is larger than {x} in a dimension other than {axis}.")
    return without_wraparound(index, x.shape[axis])


def _nothing_of(x: Value) -> Value:
    """Through which `x` gets a zero gradient rather than none, so that its weights still decay."""
    return narrow(x.reshape(x.size), 0, 0, 0)


@function()
def gather(x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    if index.size == 0:
        return _nothing_of(x).reshape(*index.shape)
    rows, axis = at_least_1d(x), axis_of(dim, x.ndim)
    places = _element_places(rows, at_least_1d(index), axis)
    return op.GatherElements(rows, places, axis=axis).reshape(*index.shape)


def scatter_with(x: Value, dim: int, index: Value, src: Scalable, reduction: str) -> Value:
    if index.size == 0:
        return (
            x + _nothing_of(src).sum([0], False).cast(x.dtype)
            if isinstance(src, Value) and x.dtype in FLOATS
            else x
        )
    rows, axis, index = at_least_1d(x), axis_of(dim, x.ndim), at_least_1d(index)
    updates = as_value(src, x.dtype)
    for i, size in enumerate(index.shape if updates.ndim else ()):
        require(size <= updates.shape[i], f"The index {index} is larger than the source {src}.")
        updates = narrow(updates, i, 0, size)
    places = _element_places(rows, index, axis)
    updates = updates.expand(*index.shape)
    return scattered(rows, places, updates, axis, reduction).reshape(*x.shape)


@function()
def scatter(x: Value, dim: int, index: Value, src: Scalable, reduce: str | None = None) -> Value:
    return scatter_with(x, dim, index, src, {None: "none", "add": "add", "multiply": "mul"}[reduce])


@function()
def scatter_add(x: Value, dim: int, index: Value, src: Value) -> Value:
    return scatter_with(x, dim, index, src, "add")


def _is_mask(index: Value | None) -> bool:
    return index is not None and index.dtype in (BOOL, UINT8)


def _spans(x: Value, indices: Indices) -> dict[range, Value]:
    """Each index with the axes that it takes. A mask becomes positions in those, merged."""
    found, start = {}, 0
    for index in indices:
        axes = range(start, start := start + (index.ndim if index and _is_mask(index) else 1))
        if start > x.ndim:
            raise OutOfRangeError(f"too many indices for tensor of dimension {x.ndim}")
        if index and _is_mask(index) and not agree(index.shape, x.shape[axes.start : start]):
            raise OutOfRangeError(f"The mask {index} does not match the indexed tensor {x}.")
        if index:
            found[axes] = set_places(index) if _is_mask(index) else index
    return found


class _Rows:
    """An advanced index as row numbers, once the indexed axes are moved up front and merged."""

    def __init__(self, x: Value, indices: Indices) -> None:
        given = _spans(x, indices)
        axes = [axis for span in given for axis in span]
        self.order = [*axes, *(axis for axis in range(x.ndim) if axis not in axes)]
        self.moved = x.permute(*self.order)
        self.rest = self.moved.shape[len(axes) :]
        self.table = self.moved.reshape(numel(self.moved.shape[: len(axes)]), *self.rest)
        self.numbers = next(iter(given.values())).cast(INT64)
        if len(given) > 1:
            self.numbers = constant(0, INT64)
            for span, index in given.items():  # the lookup wraps negatives and checks the range
                size = numel(x.shape[axis] for axis in span)
                self.numbers = self.numbers * size + op.Gather(positions(size), index, axis=0)
        # Adjacent indices keep their place in the result; others come first.
        place = axes[0] if axes and axes[-1] - axes[0] == len(axes) - 1 else 0
        count, rank = self.numbers.ndim, self.numbers.ndim + len(self.rest)
        self.result_order = [
            *range(count, count + place),
            *range(count),
            *range(count + place, rank),
        ]


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@function("index", "_unsafe_index")
def index(x: Value, indices: Indices) -> Value:
    rows = _Rows(x, indices)
    return op.Gather(rows.table, rows.numbers, axis=0).permute(*rows.result_order)


@function("index_put", "_unsafe_index_put")
def index_put(x: Value, indices: Indices, values: Value, accumulate: bool = False) -> Value:
    values = values.cast(x.dtype)
    (axis, first), *others = ((axis, i) for axis, i in enumerate(indices) if i is not None)
    if not others and _is_mask(first) and (y := _put_where(x, axis, first, values, accumulate)):
        return y
    rows = _Rows(x, indices)
    picked = (*rows.numbers.shape, *rows.rest)
    values = values.reshape(*values.shape[max(values.ndim - len(picked), 0) :])
    values = values.expand(*(picked[axis] for axis in rows.result_order))
    updates = values.permute(*_inverse(rows.result_order)).reshape(rows.numbers.size, *rows.rest)
    places = rows.numbers.reshape(rows.numbers.size, *[1] * len(rows.rest)).expand(*updates.shape)
    reduction = "add" if accumulate else "none"
    table = op.ScatterElements(rows.table, places, updates, axis=0, reduction=reduction)
    return table.reshape(*rows.moved.shape).permute(*_inverse(rows.order))


def _put_where(x: Value, axis: int, mask: Value, values: Value, accumulate: bool) -> Value | None:
    """`x[mask] = values` needs no count of the mask if every picked element gets the same."""
    trailing = x.ndim - axis - mask.ndim
    picked = values.ndim - trailing - 1
    if not agree(mask.shape, x.shape[axis : axis + mask.ndim]):
        return None
    if picked >= 0:
        if values.shape[picked] != 1:
            return None
        values = values.reshape(*replaced(values.shape, picked, *[1] * mask.ndim))
    mask = mask.cast(BOOL).reshape(*mask.shape, *[1] * trailing)
    return op.Where(mask, x + values if accumulate else values, x).reshape(*x.shape)
