"""Changes of shape, slices and joins."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise

import numpy as np

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.shapes import Dim, axis_of, fixed, fixed_shape, numel, replaced
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.errors import OutOfRangeError
from tilegrad_compiler.functions.promotion import Number
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.operators.table import require


def axes_of(dims: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Sorted axes. A scalar has none, whatever is named."""
    axes = [axis_of(dim, rank) for dim in ([dims] if isinstance(dims, int) else dims)]
    require(len(set(axes)) == len(axes), f"A dimension appears more than once in {dims}.")
    return tuple(sorted(axes)) if rank else ()


@function("view.default", "_unsafe_view")
def reshape(x: Value, size: Sequence[Dim]) -> Value:
    if -1 in size:
        known = numel(dim for dim in size if dim != -1)
        require(list(size).count(-1) == 1 and known != 0, f"The size -1 in {size} is ambiguous.")
        size = [x.size // known if dim == -1 else dim for dim in size]
    return x.reshape(*size)


@function()
def expand(x: Value, size: Sequence[Dim], implicit: bool = False) -> Value:
    return x.expand(*(x.shape[i - len(size)] if dim == -1 else dim for i, dim in enumerate(size)))


@function()
def permute(x: Value, dims: Sequence[int]) -> Value:
    return x.permute(*(axis_of(dim, x.ndim) for dim in dims))


@function()
def transpose(x: Value, dim0: int, dim1: int) -> Value:
    first, second = axis_of(dim0, x.ndim), axis_of(dim1, x.ndim)
    return x.swap(first, second) if x.ndim else x


@function()
def t(x: Value) -> Value:
    require(x.ndim <= 2, f"t() expects at most 2 dimensions, but got {x.ndim}.")
    return transpose(x, 0, -1)


def move_axis(x: Value, source: int, target: int) -> Value:
    order = [axis for axis in range(x.ndim) if axis != source]
    order.insert(target, source)
    return x.permute(*order)


@function()
def squeeze(x: Value, dim: int | Sequence[int] | None = None) -> Value:
    axes = range(x.ndim) if dim is None else axes_of(dim, x.ndim)
    return x.reshape(*(size for i, size in enumerate(x.shape) if size != 1 or i not in axes))


@function()
def unsqueeze(x: Value, dim: int) -> Value:
    axis = axis_of(dim, x.ndim + 1)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


@function()
def slice_(
    x: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    axis = axis_of(dim, x.ndim)
    require(step > 0, "step must be greater than zero")
    if not start and step == 1 and (end is None or end >= 2**62):
        return x
    start, end, _ = slice(start, end).indices(fixed(x.shape[axis]))
    return narrow(x, axis, start, max(start, end), step)


@function()
def select(x: Value, dim: int, index: int) -> Value:
    axis = axis_of(dim, x.ndim)
    size = fixed(x.shape[axis]) if x.ndim else 0
    if not -size <= index < size:
        raise OutOfRangeError(
            f"index {index} is out of bounds for dimension {dim} with size {size}"
        )
    return narrow(x, axis, index % size, index % size + 1).reshape(*replaced(x.shape, axis))


@function()
def unbind(x: Value, dim: int = 0) -> list[Value]:
    return [select(x, dim, i) for i in range(fixed(x.shape[axis_of(dim, x.ndim)]))]


@function("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(x: Value, sizes: int | Sequence[int], dim: int = 0) -> list[Value]:
    axis = axis_of(dim, x.ndim)
    total = fixed(x.shape[axis])
    if isinstance(sizes, int):
        edges = [*range(0, total, sizes), total] if total else [0, 0]
    else:
        edges = [0, *accumulate(sizes)]
    require(edges[-1] == total, f"The split sizes {sizes} do not add up to {total}.")
    return [narrow(x, axis, start, end) for start, end in pairwise(edges)]


@function()
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    require(tensors, "cat needs at least one tensor.")
    dtype = reduce(dtypes.promote, (x.dtype for x in tensors))
    parts = [x.cast(dtype) for x in tensors if x.shape != (0,)] or [tensors[0].cast(dtype)]
    require(parts[0].ndim, "A zero-dimensional tensor cannot be concatenated.")
    return op.Concat(*parts, axis=axis_of(dim, parts[0].ndim))


@function()
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat([unsqueeze(x, dim) for x in tensors], dim)


@function()
def repeat(x: Value, repeats: Sequence[int]) -> Value:
    require(len(repeats) >= x.ndim, "repeat needs a count for every dimension.")
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spaced = x.reshape(*(dim for _, size in pairs for dim in (1, size)))
    copies = spaced.expand(*(dim for pair in pairs for dim in pair))
    return copies.reshape(*(count * size for count, size in pairs))


@function()
def flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_of(dims, x.ndim):
        x = op.Gather(x, np.arange(fixed(x.shape[axis]))[::-1], axis=axis)
    return x


@function()
def constant_pad_nd(x: Value, padding: Sequence[int], value: Number = 0) -> Value:
    before, after = padding[-2::-2], padding[::-2]
    x = pad(x, [max(n, 0) for n in before], [max(n, 0) for n in after], value)
    for axis, (start, end) in enumerate(zip(before, after, strict=True), x.ndim - len(before)):
        if min(start, end) < 0:
            x = narrow(x, axis, max(-start, 0), fixed(x.shape[axis]) + min(end, 0))
    return x


def _lower_triangle(x: Value, diagonal: int) -> dtypes.NDArray:
    rows, columns = fixed_shape(x.shape[-2:])
    return np.tri(rows, columns, diagonal, bool)


@function()
def tril(x: Value, diagonal: int = 0) -> Value:
    return op.Where(_lower_triangle(x, diagonal), x, 0)


@function()
def triu(x: Value, diagonal: int = 0) -> Value:
    return op.Where(_lower_triangle(x, diagonal - 1), 0, x)
