"""Operators that move elements by a fixed pattern."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.core.shapes import (
    Dim,
    Shape,
    Symbol,
    agree,
    broadcast,
    may_be_ordered,
    numel,
    replaced,
)
from tilegrad_compiler.core.values import Operand, Thunks, Value, no_gradient, op
from tilegrad_compiler.operators.positions import progression
from tilegrad_compiler.operators.table import require, require_one_dtype, standard

Ints = Sequence[int]
Dims = Sequence[Dim]


def narrow(x: Value, axis: int, start: Dim, end: Dim, step: Dim = 1) -> Value:
    """Slices one axis, with bounds that are already inside it."""
    start, end, step = (n if isinstance(n, Symbol) else int(n) for n in (start, end, step))
    if (start, end, step) == (0, x.shape[axis], 1):
        return x
    return op.Slice(x, starts=(start,), ends=(end,), axes=(axis,), steps=(step,))


def pad(x: Value, before: Dims, after: Dims, value: Operand = 0) -> Value:
    """Pads the last `len(before)` axes."""
    if all(n == 0 for n in (*before, *after)):
        return x
    rest = (0,) * (x.ndim - len(before))
    return op.Pad(x, value, pads=(*rest, *before, *rest, *after))


def _reshape_type(x: Value, *, shape: Shape) -> Value:
    require(
        agree(numel(shape), x.size), f"shape {list(shape)} is invalid for input of size {x.size}."
    )
    return Value(shape, x.dtype)


@standard(
    "Reshape",
    _reshape_type,
    lambda x, shape: x.reshape(shape),
    static_inputs={1: "shape"},
    fixed_attributes={"allowzero": 1},
)
def _reshape(g: Value, y: Value, x: Value, *, shape: Shape) -> Thunks:
    return [lambda: g.reshape(*x.shape)]


def _expand_type(x: Value, *, shape: Shape) -> Value:
    require(agree(broadcast(x.shape, shape), shape), "only sizes of 1 can be expanded.")
    return Value(shape, x.dtype)


@standard("Expand", _expand_type, np.broadcast_to, static_inputs={1: "shape"})
def _expand(g: Value, y: Value, x: Value, *, shape: Shape) -> Thunks:
    return [lambda: g]


def _transpose_type(x: Value, *, perm: Ints) -> Value:
    require(sorted(perm) == list(range(x.ndim)), "each dimension must appear once.")
    return Value([x.shape[axis] for axis in perm], x.dtype)


@standard("Transpose", _transpose_type, lambda x, perm: x.transpose(perm))
def _transpose(g: Value, y: Value, x: Value, *, perm: Ints) -> Thunks:
    return [lambda: g.permute(*map(perm.index, range(x.ndim)))]


def count_of(start: Dim, end: Dim, step: Dim) -> Dim:
    """The length of a range that does not end before it starts."""
    return (end - start + step - 1) // step


def _slice_type(x: Value, *, starts: Dims, ends: Dims, axes: Ints, steps: Dims) -> Value:
    shape = list(x.shape)
    for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
        is_inside = may_be_ordered(0, start, end, shape[axis])
        require(is_inside and may_be_ordered(1, step), "the bounds are invalid.")
        shape[axis] = count_of(start, end, step)
    return Value(shape, x.dtype)


def _slice_kernel(x: NDArray, *, starts: Ints, ends: Ints, axes: Ints, steps: Ints) -> NDArray:
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(axes, starts, ends, steps, strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


@standard(
    "Slice",
    _slice_type,
    _slice_kernel,
    static_inputs={1: "starts", 2: "ends", 3: "axes", 4: "steps"},
)
def _slice(
    g: Value, y: Value, x: Value, *, starts: Dims, ends: Dims, axes: Ints, steps: Dims
) -> Thunks:
    def spread() -> Value:
        result = g
        for start, end, axis, step in zip(starts, ends, axes, steps, strict=True):
            size, rest = x.shape[axis], (0,) * (x.ndim - axis - 1)
            if step == 1:
                result = pad(result, (start, *rest), (size - end, *rest))
            else:
                places = progression(start, g.shape[axis], step)
                result = op.GatherGrad(result, places, axis=axis, size=size)
        return result

    return [spread]


def _pad_type(x: Value, value: Value, *, pads: Dims) -> Value:
    require(all(may_be_ordered(0, n) for n in pads), "padding cannot be negative.")
    sides = zip(x.shape, pads[: x.ndim], pads[x.ndim :], strict=True)
    return Value([size + a + b for size, a, b in sides], x.dtype)


def _pad_kernel(x: NDArray, value: NDArray, *, pads: Ints) -> NDArray:
    widths = list(zip(pads[: x.ndim], pads[x.ndim :], strict=True))
    return np.pad(x, widths, constant_values=value)


@standard("Pad", _pad_type, _pad_kernel, static_inputs={1: "pads"})
def _pad(g: Value, y: Value, x: Value, value: Value, *, pads: Dims) -> Thunks:
    def inside() -> Value:
        result = g
        for axis, size in enumerate(x.shape):
            if size != g.shape[axis]:
                result = narrow(result, axis, pads[axis], pads[axis] + size)
        return result

    return inside, lambda: op.Pad(inside() * 0, 1, pads=pads) * g


def _concat_type(*parts: Value, axis: int) -> Value:
    require_one_dtype(*parts)
    first, *others = (replaced(part.shape, axis, 1) for part in parts)
    require(all(agree(first, x) for x in others), f"sizes must match except in dimension {axis}.")
    total = sum(part.shape[axis] for part in parts)
    return Value(replaced(parts[0].shape, axis, total), parts[0].dtype)


@standard("Concat", _concat_type, lambda *parts, axis: np.concatenate(parts, axis))
def _concat(g: Value, y: Value, *parts: Value, axis: int) -> Thunks:
    edges: list[Dim] = [0, *accumulate(part.shape[axis] for part in parts)]
    return [partial(narrow, g, axis, edges[i], edges[i + 1]) for i in range(len(parts))]


standard(
    "Shape",
    lambda x, start, end: Value((end - start,), INT64),
    lambda x, start, end: np.array(x.shape[start:end]),
    gradient=no_gradient,
)
