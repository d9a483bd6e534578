"""Changes of shape, slices and joins."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from operator import eq

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.shapes import (
    Dim,
    Symbol,
    agree,
    axis_of,
    equal,
    fixed,
    numel,
    replaced,
)
from tilegrad_compiler.core.symbols import known
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.errors import OutOfRangeError
from tilegrad_compiler.functions.promotion import Number
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.layout import count_of, narrow, pad
from tilegrad_compiler.operators.positions import lower_triangle, progression
from tilegrad_compiler.operators.table import require

ENDLESS = 2**62
"""A bound from which on a slice takes the rest of any axis."""


def axes_of(dims: int | Sequence[int], rank: int) -> tuple[int, ...]:
    """Sorted axes. A scalar has none, whatever is named."""
    axes = [axis_of(dim, rank) for dim in ([dims] if isinstance(dims, int) else dims)]
    require(len(set(axes)) == len(axes), f"A dimension appears more than once in {dims}.")
    return tuple(sorted(axes)) if rank else ()


@function("view.default", "_unsafe_view")
def reshape(x: Value, size: Sequence[Dim]) -> Value:
    if -1 in size:
        rest = numel(dim for dim in size if dim != -1)
        require(list(size).count(-1) == 1 and rest != 0, f"The size -1 in {size} is ambiguous.")
        size = [x.size // rest if dim == -1 else dim for dim in size]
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
    return x.reshape(
        *(size for i, size in enumerate(x.shape) if i not in axes or not equal(size, 1))
    )


@function()
def unsqueeze(x: Value, dim: int) -> Value:
    axis = axis_of(dim, x.ndim + 1)
    return x.reshape(*x.shape[:axis], 1, *x.shape[axis:])


def _inside(bound: Dim, size: Dim) -> Dim:
    """A slice's bound, counted from the front and brought inside the axis."""
    if isinstance(bound, int) and abs(bound) >= ENDLESS:
        return size if bound > 0 else 0
    if bound < 0:
        return size + bound if size + bound >= 0 else 0
    return bound if bound <= size else size


@function()
def slice_(
    x: Value, dim: int = 0, start: Dim | None = None, end: Dim | None = None, step: Dim = 1
) -> Value:
    axis = axis_of(dim, x.ndim)
    require(step > 0, "step must be greater than zero")
    size = x.shape[axis] if x.ndim else 1
    first = 0 if start is None else _inside(start, size)
    last = size if end is None else _inside(end, size)
    return narrow(x, axis, first, last if first <= last else first, step) if x.ndim else x


@function()
def select(x: Value, dim: int, index: Dim) -> Value:
    axis = axis_of(dim, x.ndim)
    size = x.shape[axis] if x.ndim else 0
    if isinstance(index, Symbol) and x.ndim and not _is_surely_inside(index, size):
        return op.Gather(x, constant(index), axis=axis)
    if not -size <= index < size:
        raise OutOfRangeError(
            f"index {index} is out of bounds for dimension {dim} with size {size}"
        )
    start = index + size if index < 0 else index
    return narrow(x, axis, start, start + 1).reshape(*replaced(x.shape, axis))


def _is_surely_inside(index: Dim, size: Dim) -> bool:
    return bool(known(index, ">=") and known(size - 1 - index, ">="))


@function()
def unbind(x: Value, dim: int = 0) -> list[Value]:
    return [select(x, dim, i) for i in range(fixed(x.shape[axis_of(dim, x.ndim)]))]


@function("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes")
def split(x: Value, sizes: Dim | Sequence[Dim], dim: int = 0) -> list[Value]:
    axis = axis_of(dim, x.ndim)
    total = x.shape[axis]
    if isinstance(sizes, Sequence):
        require(all(size >= 0 for size in sizes), f"The split sizes {sizes} must not be negative.")
        edges: list[Dim] = [0, *accumulate(sizes)]
    else:
        require(sizes > 0 or not total, "The split size must be positive.")
        count = 1 if total <= sizes else fixed(count_of(0, total, sizes))
        edges = [*(i * sizes for i in range(count)), total]
    require(agree(edges[-1], total), f"The split sizes {sizes} do not add up to {total}.")
    return [narrow(x, axis, start, end) for start, end in pairwise(edges)]


@function()
def cat(tensors: Sequence[Value], dim: int = 0) -> Value:
    require(tensors, "cat needs at least one tensor.")
    dtype = reduce(dtypes.promote, (x.dtype for x in tensors))
    fits = agree if any(x.ndim > 1 for x in tensors) else eq  # an empty vector joins any rank
    parts = [x.cast(dtype) for x in tensors if not fits(x.shape, (0,))] or [tensors[0].cast(dtype)]
    require(parts[0].ndim, "A zero-dimensional tensor cannot be concatenated.")
    return op.Concat(*parts, axis=axis_of(dim, parts[0].ndim))


@function()
def stack(tensors: Sequence[Value], dim: int = 0) -> Value:
    return cat([unsqueeze(x, dim) for x in tensors], dim)


@function()
def repeat(x: Value, repeats: Sequence[Dim]) -> Value:
    require(len(repeats) >= x.ndim, "repeat needs a count for every dimension.")
    pairs = list(zip(repeats, (1,) * (len(repeats) - x.ndim) + x.shape, strict=True))
    spaced = x.reshape(*(dim for _, size in pairs for dim in (1, size)))
    copies = spaced.expand(*(dim for pair in pairs for dim in pair))
    return copies.reshape(*(count * size for count, size in pairs))


@function()
def flip(x: Value, dims: Sequence[int]) -> Value:
    for axis in axes_of(dims, x.ndim):
        x = op.Gather(x, progression(x.shape[axis] - 1, x.shape[axis], -1), axis=axis)
    return x


@function()
def constant_pad_nd(x: Value, padding: Sequence[Dim], value: Number = 0) -> Value:
    before, after = padding[-2::-2], padding[::-2]
    added = [[n if n >= 0 else 0 for n in side] for side in (before, after)]
    y = pad(x, added[0], added[1], value)
    for axis, (start, end) in enumerate(zip(before, after, strict=True), x.ndim - len(before)):
        first, size = 0 if start >= 0 else -start, x.shape[axis] + start + end
        require(size >= 0, f"The padding {padding} takes more from {x} than there is.")
        y = narrow(y, axis, first, first + size)
    return y


@function()
def tril(x: Value, diagonal: Dim = 0) -> Value:
    return op.Where(lower_triangle(x.shape[-2], x.shape[-1], diagonal), x, 0)


@function()
def triu(x: Value, diagonal: Dim = 0) -> Value:
    return op.Where(lower_triangle(x.shape[-2], x.shape[-1], diagonal - 1), 0, x)
