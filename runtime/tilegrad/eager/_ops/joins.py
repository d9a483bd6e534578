"""Operators that join, repeat or reorder elements. Each gives a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import full
from tilegrad.eager._ops.registry import function, integers, method, operator
from tilegrad.eager._ops.shaping import flatten
from tilegrad_compiler.errors import InvalidTypeError
from tilegrad_compiler.operators.table import require


def _listed(tensors: Sequence[Tensor]) -> list[Tensor]:
    listed = list(tensors)
    if strays := {type(x).__name__ for x in listed if not hasattr(x, "shape")}:
        raise InvalidTypeError(f"Only tensors can be joined. Make one of each {min(strays)} first.")
    return listed


@function("concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along a dimension that they have."""
    return aten("cat", _listed(tensors), dim)


@function()
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one size along a new dimension."""
    sizes = [list(x.shape) for x in _listed(tensors)]
    is_even = sizes and all(size == sizes[0] for size in sizes)
    require(is_even, f"stack expects tensors of equal size, but got the sizes {sizes}.")
    return aten("stack", list(tensors), dim)


@function()
def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along the second dimension, or vectors and scalars end to end."""
    parts = [x if x.ndim else x.reshape(1) for x in _listed(tensors)]
    return cat(parts, int(any(x.ndim > 1 for x in parts[:1])))


@function()
def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Joins along the first dimension. A vector or a scalar is one row."""
    return cat([x if x.ndim > 1 else x.reshape(1, x.numel()) for x in _listed(tensors)])


@method()
def repeat(self: Tensor, *repeats: Any) -> Tensor:
    """Lays copies end to end, with a count for each dimension."""
    return aten("repeat", self, integers(repeats))


@operator()
def tile(input: Tensor, *dims: Any) -> Tensor:
    """`repeat`, where leading dimensions without a count are kept."""
    counts = integers(dims)
    return repeat(input, *[1] * (input.ndim - len(counts)), *counts)


@operator()
def repeat_interleave(input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    """Repeats each slice along `dim` before the next, or else each element."""
    x = flatten(input) if dim is None else input
    size, is_one = x.size(dim or 0), not isinstance(repeats, Tensor)
    counts = repeats if isinstance(repeats, Tensor) else full((), repeats)
    require(
        counts.numel() in (1, size) and not (is_one and repeats < 0),
        f"repeat_interleave needs one count or {size}, and none that is negative.",
    )
    total = size * repeats if is_one else None
    places = aten("repeat_interleave.Tensor", counts.flatten().expand(size), total)
    return aten("index_select", x, dim or 0, places)


@operator()
def flip(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    """Reverses the order along these dimensions."""
    return aten("flip", input, integers(order if dims is None else dims))


@operator()
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    """Rotates the elements along `dims`, or else those of the flattened tensor."""
    return aten("roll", input, integers([shifts]), integers([dims]))
