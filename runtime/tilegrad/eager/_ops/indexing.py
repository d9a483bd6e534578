"""Reading and writing by index: square brackets, and the named operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.dispatch import aten, in_place, views
from tilegrad.eager._core.numbers import FreeInt, whole
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import tensor
from tilegrad.eager._ops.registry import Number, Operand, method, operator
from tilegrad_compiler.core.dtypes import BOOL, UINT8
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.errors import InvalidValueError, OutOfRangeError
from tilegrad_compiler.functions.registry import FUNCTIONS


def _is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item._array.dtype in (BOOL, UINT8)


def _item(item: Any) -> Any:
    """One entry of an index as None, Ellipsis, a slice, an integer or a tensor."""
    if item is None or item is Ellipsis or isinstance(item, slice):
        return item
    if isinstance(item, (bool, np.bool_, list, tuple, range, np.ndarray)):
        item = tensor(item)
        item = item.long() if item.is_floating_point() and not item.numel() else item
    if not isinstance(item, Tensor):
        if not hasattr(item, "__index__"):
            raise OutOfRangeError(f"A {type(item).__name__} is not a valid index.")
        return whole(item)
    if item.is_floating_point():
        raise OutOfRangeError("tensors used as indices must be long, int, byte or bool tensors")
    return item


def _items(index: Any, rank: int) -> list[Any]:
    """The entries, without an Ellipsis."""
    nested = (Tensor, list, tuple, np.ndarray, slice, type(None), type(...))
    if isinstance(index, list) and len(index) < 32 and any(isinstance(i, nested) for i in index):
        index = tuple(index)  # as PyTorch reads such a list
    items = [_item(item) for item in (index if isinstance(index, tuple) else (index,))]
    used = sum(i.ndim if _is_mask(i) else i is not None and i is not ... for i in items)
    if used > rank:
        raise OutOfRangeError(f"too many indices for tensor of dimension {rank}")
    gaps = [place for place, item in enumerate(items) if item is ...]
    if len(gaps) > 1:
        raise OutOfRangeError("an index can only have a single ellipsis ('...')")
    for place in gaps:
        items[place : place + 1] = [slice(None)] * (rank - used)
    return items


def _viewed(x: Tensor, steps: Sequence[tuple[Any, ...]]) -> Tensor:
    return views(steps[-1][0] if steps else "alias", _through, x, *steps)[0]


def _through(x: Value, *steps: tuple[Any, ...]) -> Value:
    for name, *arguments in steps:
        x = FUNCTIONS[name].body(x, *arguments)
    return x


def _split(x: Tensor, index: Any) -> tuple[Tensor, list[Tensor | None]]:
    """The view that the scalars, slices and None give, and the tensors that index it further."""
    steps: list[tuple[Any, ...]] = []
    indices: list[Tensor | None] = []
    dim = 0
    for item in _items(index, x.ndim):
        if isinstance(item, (int, FreeInt)):
            steps.append(("select", dim, item))
            continue
        if isinstance(item, Tensor) and not item.ndim and not _is_mask(item):
            x, steps = mode().select(_viewed(x, steps), dim, item), []
            continue
        if isinstance(item, slice):
            bounds = (item.start, item.stop, 1 if item.step is None else item.step)
            start, stop, step = (b if b is None else whole(b) for b in bounds)
            if step is not None and step <= 0:
                raise InvalidValueError("step must be greater than zero")
            steps.append(("slice", dim, start, stop, step))
        elif item is None or not item.ndim:
            steps.append(("unsqueeze", dim))
            item = item if item is None else item.reshape(1)
        indices.append(item if isinstance(item, Tensor) else None)
        dim += item.ndim if _is_mask(item) else 1
    while indices and indices[-1] is None:
        indices.pop()
    return _viewed(x, steps), indices


@method()
def __getitem__(self: Tensor, index: Any) -> Tensor:
    part, indices = _split(self, index)
    return aten("index", part, indices) if indices else part


@method()
def __setitem__(self: Tensor, index: Any, value: Any) -> None:
    part, indices = _split(self, index)
    value = value if isinstance(value, Tensor) else tensor(value, dtype=self.dtype)
    if indices:
        in_place(index_put, part, indices, value)
    else:
        part.copy_(value)


@operator(inplace=True)
def index_put(
    input: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulate: bool = False
) -> Tensor:
    """A copy with `values` written, or added, at `input[indices]`."""
    return aten("index_put", input, list(indices), values, accumulate)


@operator()
def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices along `dim` that a vector of indices names."""
    if index.ndim > 1:
        raise OutOfRangeError("index_select(): Index is supposed to be a vector")
    return aten("index_select", input, dim, index)


@operator(inplace=True)
def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """A copy with `alpha` times slice `i` of `source` added to slice `index[i]`."""
    return aten("index_add", input, dim, index, source, alpha)


@operator(inplace=True)
def index_copy(input: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    """A copy with slice `i` of `source` in the place of slice `index[i]`."""
    return aten("index_copy", input, dim, index, source)


@operator(inplace=True)
def index_fill(input: Tensor, dim: int, index: Tensor, value: Operand) -> Tensor:
    """A copy whose slices `index` along `dim` hold `value`."""
    return aten("index_fill", input, dim, index, value)


@operator()
def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """For each position of `index`, the element that it names along `dim`."""
    return aten("gather", input, dim, index)


@operator(inplace=True)
def scatter(
    input: Tensor,
    dim: int,
    index: Tensor,
    src: Operand | None = None,
    *,
    value: Number | None = None,
    reduce: str | None = None,
) -> Tensor:
    """A copy with `src` written where `gather` would read. `reduce` is "add" or "multiply"."""
    return aten("scatter", input, dim, index, value if src is None else src, reduce)


@operator(inplace=True)
def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """A copy with `src` added where `gather` would read."""
    return aten("scatter_add", input, dim, index, src)


@operator(inplace=True)
def scatter_reduce(
    input: Tensor, dim: int, index: Tensor, src: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    """A `scatter` that combines by "sum", "prod", "mean", "amax" or "amin"."""
    return aten("scatter_reduce", input, dim, index, src, reduce, include_self)


@operator()
def take(input: Tensor, index: Tensor) -> Tensor:
    """The elements at these positions of the flattened tensor."""
    return aten("take", input, index)


@operator(inplace=True)
def put(input: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    """A copy with `source` written, or added, at these positions of the flattened tensor."""
    return aten("put", input, index, source, accumulate)


@operator(inplace=True)
def masked_fill(input: Tensor, mask: Tensor, value: Operand) -> Tensor:
    """A copy with `value` wherever `mask` holds."""
    return aten("masked_fill", input, mask, value)


@operator(inplace=True)
def masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> Tensor:
    """A copy in which the places where `mask` holds take the elements of `source` in turn."""
    return aten("masked_scatter", input, mask, source)


@operator()
def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """A vector of the elements where `mask` holds."""
    return aten("masked_select", input, mask)


@operator()
def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The indices of the nonzero elements: a row for each, or a vector for each dimension."""
    if as_tuple:
        return aten("nonzero", input if input.ndim else input.reshape(1)).unbind(1)
    return aten("nonzero", input)
