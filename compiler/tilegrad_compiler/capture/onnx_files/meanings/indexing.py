"""Reading and writing by index."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.capture.onnx_files.meanings.table import meaning
from tilegrad_compiler.capture.onnx_files.sizes import Integers, dims, positions
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import axis_of, fixed, numel, replaced
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions import masks, reductions, scattering, shaping
from tilegrad_compiler.operators.indexing import scattered

meaning("Gather")(lambda x, at, axis: op.Gather(x, at, axis=axis_of(axis, x.ndim)))
meaning("GatherElements")(lambda x, at, axis: op.GatherElements(x, at, axis=axis_of(axis, x.ndim)))
meaning("NonZero")(lambda x: masks.nonzero(x).swap(0, 1))


@meaning("ScatterElements", "Scatter")
def _scatter(x: Value, at: Value, updates: Value, axis: int, reduction: str = "none") -> Value:
    if reduction == "mean":
        at = op.Where(at < 0, at + x.shape[axis], at)
        return scattering.scatter_reduce(x, axis, at, updates, "mean")
    return scattered(x, at, updates, axis_of(axis, x.ndim), reduction)


def _as_rows(x: Value, at: Value, batch_dims: int) -> tuple[Value, Value]:
    """`x` with the indexed axes merged into one, and the row that each index means."""
    depth, numbers = batch_dims + fixed(at.shape[-1]), constant(0, INT64)
    for axis, size in enumerate(x.shape[:depth]):
        if axis < batch_dims:
            index = positions(size).reshape(*replaced((1,) * (at.ndim - 1), axis, size))
        else:  # the lookup wraps negatives and checks the range
            index = op.Gather(positions(size), shaping.select(at, -1, axis - batch_dims), axis=0)
        numbers = numbers * size + index
    return x.reshape(numel(x.shape[:depth]), *x.shape[depth:]), numbers


@meaning("GatherND")
def _gather_nd(x: Value, at: Value, batch_dims: int = 0) -> Value:
    return op.Gather(*_as_rows(x, at, batch_dims), axis=0)


@meaning("ScatterND")
def _scatter_nd(x: Value, at: Value, updates: Value, reduction: str = "none") -> Value:
    table, numbers = _as_rows(x, at, 0)
    rows = updates.reshape(numbers.size, *table.shape[1:])
    places = numbers.reshape(numbers.size, *[1] * (table.ndim - 1)).expand(*rows.shape)
    return _scatter(table, places, rows, 0, reduction).reshape(*x.shape)


@meaning("Compress")
def _compress(x: Value, condition: Value, axis: int | None = None) -> Value:
    rows = x.reshape(x.size) if axis is None else x
    return op.Gather(rows, masks.set_places(condition), axis=axis_of(axis or 0, rows.ndim))


@meaning("OneHot")
def _one_hot(at: Value, depth: Value, values: Value, axis: int) -> Value:
    (count,), at, axis = dims(depth), at.cast(INT64), axis_of(axis, at.ndim + 1)
    classes = positions(count).reshape(count, *[1] * (at.ndim - axis))
    hot = op.Equal(shaping.unsqueeze(op.Where(at < 0, at + count, at), axis), classes)
    return op.Where(hot, *reversed(shaping.unbind(values)))


@meaning("TopK")
def _top(x: Value, k: Integers, axis: int, largest: int = 1, sorted: int = 1) -> Sequence[Value]:
    return reductions.topk(x, dims(k)[0], axis, bool(largest))


@meaning("ReverseSequence")
def _reverse_sequence(x: Value, lengths: Value, batch_axis: int, time_axis: int) -> Value:
    ones = (1,) * x.ndim
    times = positions(x.shape[time_axis]).reshape(*replaced(ones, time_axis, x.shape[time_axis]))
    ends = lengths.cast(INT64).reshape(*replaced(ones, batch_axis, lengths.size))
    places = op.Where(times < ends, ends - 1 - times, times)
    return op.GatherElements(x, places.expand(*x.shape), axis=time_axis)
