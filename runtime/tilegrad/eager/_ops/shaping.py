"""Operators that give views, which share the storage of their operand."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad.eager._core import dispatch
from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.numbers import converted, shown, whole
from tilegrad.eager._core.strides import address
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.registry import Dims, function, integers, method, operator
from tilegrad_compiler.core.shapes import axis_of, broadcast
from tilegrad_compiler.core.symbols import example
from tilegrad_compiler.errors import Error, OutOfRangeError
from tilegrad_compiler.functions.registry import FUNCTIONS
from tilegrad_compiler.operators.table import require


def _checked(x: Tensor, shape: tuple[int, ...]) -> tuple[int, ...]:
    require(all(size >= -1 for size in shape), f"The shape {list(shape)} has a negative size.")
    if shape.count(-1) == 1 and (known := -math.prod(shape)) and x.numel() % known:
        raise Error(f"shape {list(shape)} is invalid for input of size {x.numel()}.")
    return shape


def _can_view(x: Tensor, shape: tuple[int, ...]) -> bool:
    array = mode().local(x)._array
    try:
        return array.flags.c_contiguous or np.may_share_memory(
            array.reshape(converted(shape, example)), array
        )
    except ValueError:  # the function says what is wrong with the shape
        return True


@method()
def view(self: Tensor, *size: Any) -> Tensor:
    """The same elements in another shape, on the same storage. One size may be -1."""
    shape = _checked(self, integers(size))
    if not _can_view(self, shape):
        raise Error("view size is not compatible with the tensor's strides. Use reshape instead.")
    return dispatch.view("view.default", self, shape)


@operator()
def reshape(input: Tensor, *size: Any, shape: Sequence[int] | None = None) -> Tensor:
    """`view` where the strides allow it, and a copy where not."""
    shape = _checked(input, integers(size if shape is None else shape))
    y = dispatch.view("view.default", input if _can_view(input, shape) else input.clone(), shape)
    return mode().viewed_or_copied(input, y)


@method()
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    return view(self, other.shape)


@method()
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape` with the shape of `other`."""
    return reshape(self, other.shape)


@operator()
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the dimensions from `start_dim` to `end_dim` inclusive."""
    start, end = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim) + 1
    require(start < end, "flatten's start_dim cannot come after end_dim.")
    shape = input.shape
    return reshape(input, *shape[:start], math.prod(shape[start:end]), *shape[end:])


@operator()
def ravel(input: Tensor) -> Tensor:
    """All elements as a contiguous vector."""
    return flatten(input.contiguous())


@operator()
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits one dimension into several."""
    axis = input._axis(dim)
    return view(input, *input.shape[:axis], *sizes, *input.shape[axis + 1 :])


@method()
def expand(self: Tensor, *size: Any) -> Tensor:
    """A view that repeats dimensions of size 1 without a copy. -1 keeps a size."""
    return dispatch.view("expand", self, integers(size))


@method()
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    return expand(self, other.shape)


@operator()
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    """`expand` to this size."""
    return expand(input, size)


@function()
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of them all with their common shape."""
    shape = tuple(map(shown, broadcast(*(x._type.shape for x in tensors))))
    return tuple(expand(x, shape) for x in tensors)


@function()
def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Spreads each vector over the grid of them all. "xy" swaps the first two dimensions."""
    require(indexing in (None, "ij", "xy"), f"indexing must be 'ij' or 'xy', not {indexing!r}.")
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    require(all(x.ndim < 2 for x in vectors), "meshgrid takes vectors and scalars.")
    lines = (reshape(x, x.numel(), *[1] * (len(vectors) - i)) for i, x in enumerate(vectors, 1))
    grids = broadcast_tensors(*lines)
    return tuple(transpose(x, 0, 1) for x in grids) if indexing == "xy" and grids[1:] else grids


@operator()
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """A view with the dimensions in the given order."""
    return dispatch.view("permute", input, integers(order if dims is None else dims))


@operator("swapaxes")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with two dimensions swapped."""
    return dispatch.view("transpose", input, dim0, dim1)


@operator()
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix. A vector or a scalar stays as it is."""
    return dispatch.view("t", input)


def _reversed(x: Tensor) -> Tensor:
    """A view with the dimensions in reverse order."""
    return permute(x, *reversed(range(x.ndim)))


def _transposed(x: Tensor) -> Tensor:
    """A view with the last two dimensions swapped."""
    return transpose(x, -2, -1)


Tensor.T, Tensor.mT = property(_reversed), property(_transposed)  # type: ignore[assignment]


@operator()
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    """A view with some dimensions moved, and the rest in their old order."""
    old, new = (
        [axis_of(d, input.ndim) for d in integers([dims])] for dims in (source, destination)
    )
    require(len(old) == len(new), "movedim needs one destination for each source.")
    order = [axis for axis in range(input.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)) if input.ndim else ():
        order.insert(place, axis)
    return permute(input, order)


@operator()
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    """A view without the dimensions of size 1, or without those of them among `dim`."""
    return dispatch.view("squeeze", input, dim)


@operator()
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size 1 at `dim`."""
    return dispatch.view("unsqueeze", input, dim)


@operator()
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """The view at one index of `dim`, without that dimension."""
    return dispatch.view("select", input, dim, whole(index))


@operator()
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """The view of `length` indices of `dim`, from `start` on."""
    size, start = input.size(dim), whole(start)
    if not -size <= start <= size:
        raise OutOfRangeError(f"start {start} is out of range for a dimension of size {size}")
    start += size if start < 0 else 0
    require(0 <= length <= size - start, f"start {start} + length {length} exceeds size {size}.")
    return dispatch.view("slice", input, dim, start, start + length)


@operator()
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view whose last dimension is a diagonal over `dim1` and `dim2`."""
    return dispatch.view("diagonal", input, offset, dim1, dim2)


@method()
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of windows that start `step` apart. Each runs along a new last dimension."""
    return dispatch.view("unfold", self, dimension, size, step)


@method()
def storage_offset(self: Tensor) -> int:
    """How many elements this view starts after its base."""
    base = self._base
    self._fix_layout()
    return (
        0 if base is None else (address(self._array) - address(base._array)) // self._array.itemsize
    )


@operator()
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    """A view with any layout on the storage of `input`."""
    x = mode().local(input)
    base = x if x._base is None else x._base
    require(base.is_contiguous(), "as_strided needs a contiguous base. Call contiguous() first.")
    mode().note_strides()
    offset = x.storage_offset() if storage_offset is None else storage_offset
    return dispatch.view("as_strided", base, tuple(size), tuple(stride), offset)


@operator()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """A view for each index of `dim`, without that dimension."""
    return tuple(dispatch.views("unbind", FUNCTIONS["unbind"].body, input, dim))


@operator()
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    """Views along `dim` of one size, or of the listed sizes, which may go by either name."""
    sizes = split_size_or_sections if split_size is None else split_size
    sizes = integers([sizes]) if isinstance(sizes, (tuple, list)) else whole(sizes)
    require(sizes != 0 or not tensor.size(dim), "split_size can only be 0 for an empty dimension.")
    return tuple(dispatch.views("split", FUNCTIONS["split"].body, tensor, sizes, dim))


@operator()
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` views along `dim`, all of one size but the last."""
    require(chunks > 0, f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    return split(input, -(-input.size(dim) // chunks) or [0] * chunks, dim)
