"""Histograms, repetition and distinct elements. The sizes of their results come from the data."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64
from tilegrad_compiler.core.shapes import Dim, axis_of, equal, has_symbols, numel, replaced
from tilegrad_compiler.core.symbols import bounds
from tilegrad_compiler.core.values import Value, constant, current_interpreter, full, op
from tilegrad_compiler.functions.masks import set_places
from tilegrad_compiler.functions.promotion import Number, float_type
from tilegrad_compiler.functions.reductions import sort
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.scattering import segments
from tilegrad_compiler.functions.shaping import move_axis
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import pad
from tilegrad_compiler.operators.positions import positions
from tilegrad_compiler.operators.reductions import largest
from tilegrad_compiler.operators.table import require


def _extreme(x: Value, name: str, neutral: float) -> Value:
    """Of a vector, which may be empty."""
    return largest(pad(x, (0,), (1,), neutral), (0,), name).reshape()


@function()
def histc(x: Value, bins: Dim = 100, min: Number = 0, max: Number = 0) -> Value:
    flat = op.StopGradient(x).reshape(x.size).cast(float_type(x.dtype))
    low, high = constant(min, flat.dtype), constant(max, flat.dtype)
    if equal(min, max) if has_symbols((min, max)) else min == max:  # type: ignore[arg-type]
        low, high = _extreme(flat, "ReduceMin", math.inf), _extreme(flat, "ReduceMax", -math.inf)
        low = checked(low, op.Equal(flat * 0, 0), "The range of a histogram must be finite.")
        margin = op.Equal(low, high).cast(flat.dtype)
        low, high = low - margin, high + margin
    places = op.Min(((flat - low) * bins / (high - low)).cast(INT64), bins - 1)
    inside = (flat >= low) & (flat <= high)
    return op.GatherGrad(inside.cast(x.dtype), op.Where(inside, places, 0), axis=0, size=bins)


@function()
def bincount(x: Value, weights: Value | None = None, minlength: Dim = 0) -> Value:
    require(x.ndim == 1 and x.dtype not in FLOATS, f"bincount needs a vector of integers, not {x}.")
    require(minlength >= 0, "minlength should be >= 0")
    x = checked(x.cast(INT64), x >= 0, "bincount only supports non-negative inputs.")
    length = op.Max(_extreme(x, "ReduceMax", -1) + 1, minlength)
    size = current_interpreter().symbol_for(length, bounds(minlength)[0])
    if weights is not None:
        weights = op.StopGradient(weights).cast(FLOAT32 if weights.dtype == FLOAT32 else FLOAT64)
    return op.GatherGrad(weights or full(x.shape, 1, INT64), x, axis=0, size=size)


@function("repeat_interleave.Tensor")
def repeated_positions(repeats: Value, output_size: Dim | None = None) -> Value:
    counts = checked(repeats.cast(INT64), repeats >= 0, "repeats can not be negative")
    total = counts.sum((0,), keepdims=False)
    if output_size is None:
        output_size = current_interpreter().symbol_for(total)
    else:
        is_right = op.Equal(total, output_size)
        counts = checked(counts, is_right, "output_size is not the sum of repeats.")
    return segments(op.CumSum(counts, axis=0, reverse=False), output_size).cast(repeats.dtype)


def _lexical_order(rows: Value) -> Value:
    """Stable sorts, from the last column to the first."""
    count, width = rows.shape
    if width == 1:
        return sort(rows.reshape(count))[1]

    def refine(order: list[Value], column: list[Value]) -> tuple[list[Value], list[Value]]:
        keys = op.Gather(column[0], order[0], axis=0)
        return [op.Gather(order[0], sort(keys)[1], axis=0)], []

    return scan(refine, [positions(count)], [rows.swap(0, 1)], reverse=True)[0][0]


def _distinct(x: Value, dim: int | None, sorts: bool) -> tuple[Value, Value, Value]:
    """The first of each run of equal slices, the run of each slice, and the runs' lengths."""
    whole = op.StopGradient(x.reshape(x.size) if dim is None else x)
    axis = axis_of(dim or 0, whole.ndim)
    count = whole.shape[axis]
    rows = move_axis(whole, axis, 0).reshape(count, numel(replaced(whole.shape, axis)))
    numbers = positions(count)
    order = _lexical_order(rows) if sorts else numbers
    previous = op.Gather(order, op.Max(numbers - 1, 0), axis=0)
    is_same = op.Equal(op.Gather(rows, order, axis=0), op.Gather(rows, previous, axis=0))
    is_first = ((~is_same).cast(INT64).sum((1,), keepdims=False) > 0) | op.Equal(numbers, 0)
    firsts = op.Gather(order, set_places(is_first), axis=0)
    runs = op.CumSum(is_first.cast(INT64), axis=0, reverse=False) - 1
    inverse = op.ScatterElements(numbers, order, runs, axis=0, reduction="none")
    counts = op.GatherGrad(full((count,), 1, INT64), runs, axis=0, size=firsts.size)
    values = op.Gather(whole, firsts, axis=axis)
    return values, inverse.reshape(*x.shape) if dim is None else inverse, counts


def _wanted(results: Sequence[Value], *flags: bool) -> list[Value]:
    pairs = zip(results, (True, *flags), strict=False)
    return [y if is_wanted else full((0,), 0, INT64) for y, is_wanted in pairs]


@function("_unique")
def unique(x: Value, sorted: bool = True, return_inverse: bool = False) -> list[Value]:
    return _wanted(_distinct(x, None, True), return_inverse)


@function("_unique2")
def unique_with_counts(
    x: Value, sorted: bool = True, return_inverse: bool = False, return_counts: bool = False
) -> list[Value]:
    return _wanted(_distinct(x, None, True), return_inverse or return_counts, return_counts)


@function()
def unique_dim(
    x: Value,
    dim: int,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
) -> Sequence[Value]:
    return _distinct(x, dim, True)


@function()
def unique_consecutive(
    x: Value, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Sequence[Value]:
    results = _distinct(x, dim, False)
    return _wanted(results, return_inverse, return_counts) if dim is None else results
