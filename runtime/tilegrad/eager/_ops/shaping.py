"""Views, changes of shape and joins."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegrad.eager._core import dispatch
from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.context import grad_enabled, tracing
from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.strides import address
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.registry import Dims, function, integers, method, operator
from tilegrad_compiler.core.shapes import axis_of, broadcast, fixed_shape
from tilegrad_compiler.errors import Error, OutOfRangeError
from tilegrad_compiler.functions.registry import FUNCTIONS
from tilegrad_compiler.operators.table import require


def _checked(shape: tuple[int, ...]) -> tuple[int, ...]:
    require(min(shape, default=0) >= -1, f"The shape {list(shape)} has a negative size.")
    return shape


def _can_view(x: Tensor, shape: tuple[int, ...]) -> bool:
    array = mode().local(x)._array
    try:
        return array.flags.c_contiguous or np.may_share_memory(array.reshape(shape), array)
    except ValueError:  # the function says what is wrong with the shape
        return True


@method()
def view(self: Tensor, *size: Any) -> Tensor:
    shape = _checked(integers(size))
    if not _can_view(self, shape):
        raise Error("view size is not compatible with the tensor's strides. Use reshape instead.")
    return dispatch.view("view.default", self, shape)


@operator()
def reshape(input: Tensor, *size: Any, shape: Sequence[int] | None = None) -> Tensor:
    shape = _checked(integers(size if shape is None else shape))
    return dispatch.view("view.default", input if _can_view(input, shape) else input.clone(), shape)


@method()
def view_as(self: Tensor, other: Tensor) -> Tensor:
    return view(self, other.shape)


@method()
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return reshape(self, other.shape)


@operator()
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    start, end = axis_of(start_dim, input.ndim), axis_of(end_dim, input.ndim) + 1
    require(start < end, "flatten's start_dim cannot come after end_dim.")
    shape = input.shape
    return reshape(input, *shape[:start], math.prod(shape[start:end]), *shape[end:])


@operator()
def ravel(input: Tensor) -> Tensor:
    return flatten(input.contiguous())


@operator()
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    axis = input._axis(dim)
    return view(input, *input.shape[:axis], *sizes, *input.shape[axis + 1 :])


@method()
def expand(self: Tensor, *size: Any) -> Tensor:
    return dispatch.view("expand", self, integers(size))


@method()
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return expand(self, other.shape)


@operator()
def broadcast_to(input: Tensor, size: Sequence[int]) -> Tensor:
    return expand(input, size)


@function()
def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    shape = fixed_shape(broadcast(*(x.shape for x in tensors)))
    return tuple(expand(x, shape) for x in tensors)


@operator()
def permute(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    return dispatch.view("permute", input, integers(order if dims is None else dims))


@operator("swapaxes")
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    return dispatch.view("transpose", input, dim0, dim1)


@operator()
def t(input: Tensor) -> Tensor:
    return dispatch.view("t", input)


Tensor.T = property(lambda x: permute(x, *reversed(range(x.ndim))))  # type: ignore[assignment]
Tensor.mT = property(lambda x: transpose(x, -2, -1))  # type: ignore[assignment]


@operator()
def movedim(input: Tensor, source: int | Sequence[int], destination: int | Sequence[int]) -> Tensor:
    old, new = (
        [axis_of(d, input.ndim) for d in integers([dims])] for dims in (source, destination)
    )
    order = [axis for axis in range(input.ndim) if axis not in old]
    for place, axis in sorted(zip(new, old, strict=True)) if input.ndim else ():
        order.insert(place, axis)
    return permute(input, order)


@operator()
def squeeze(input: Tensor, dim: Dims = None) -> Tensor:
    return dispatch.view("squeeze", input, dim)


@operator()
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    return dispatch.view("unsqueeze", input, dim)


@operator()
def select(input: Tensor, dim: int, index: int) -> Tensor:
    return dispatch.view("select", input, dim, int(index))


@operator()
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    size, start = input.size(dim), int(start)
    if not -size <= start <= size:
        raise OutOfRangeError(f"start {start} is out of range for a dimension of size {size}")
    start += size if start < 0 else 0
    require(0 <= length <= size - start, f"start {start} + length {length} exceeds size {size}.")
    return dispatch.view("slice", input, dim, start, start + length)


@operator()
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    return dispatch.view("diagonal", input, offset, dim1, dim2)


@method()
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    return dispatch.view("unfold", self, dimension, size, step)


@method()
def storage_offset(self: Tensor) -> int:
    base = self._base
    return (
        0 if base is None else (address(self._array) - address(base._array)) // self._array.itemsize
    )


@operator()
def as_strided(
    input: Tensor, size: Sequence[int], stride: Sequence[int], storage_offset: int | None = None
) -> Tensor:
    x = mode().local(input)
    base = x if x._base is None else x._base
    require(base.is_contiguous(), "as_strided needs a contiguous base. Call contiguous() first.")
    mode().note_strides()
    offset = x.storage_offset() if storage_offset is None else storage_offset
    return dispatch.view("as_strided", base, tuple(size), tuple(stride), offset)


@operator()
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(dispatch.views("unbind", FUNCTIONS["unbind"].body, input, dim))


@operator()
def split(
    tensor: Tensor, split_size_or_sections: Any = None, dim: int = 0, *, split_size: Any = None
) -> tuple[Tensor, ...]:
    """PyTorch's function and its method have different names for the sizes."""
    sizes = split_size_or_sections if split_size is None else split_size
    sizes = integers([sizes]) if isinstance(sizes, (tuple, list)) else int(sizes)
    require(sizes != 0 or not tensor.size(dim), "split_size can only be 0 for an empty dimension.")
    return tuple(dispatch.views("split", FUNCTIONS["split"].body, tensor, sizes, dim))


@operator()
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    require(chunks > 0, f"chunk expects `chunks` to be greater than 0, got: {chunks}")
    return split(input, -(-input.size(dim) // chunks) or [0] * chunks, dim)


@function("concat", "concatenate")
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    return aten("cat", list(tensors), dim)


@function()
def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    require(len({x.shape for x in tensors}) == 1, "stack expects tensors of equal size.")
    return aten("stack", list(tensors), dim)


@method()
def repeat(self: Tensor, *repeats: Any) -> Tensor:
    return aten("repeat", self, integers(repeats))


@operator()
def tile(input: Tensor, *dims: Any) -> Tensor:
    counts = integers(dims)
    return repeat(input, *[1] * (input.ndim - len(counts)), *counts)


@operator()
def repeat_interleave(input: Tensor, repeats: int | Tensor, dim: int | None = None) -> Tensor:
    x = flatten(input) if dim is None else input
    counts = mode().elements(repeats) if isinstance(repeats, Tensor) else repeats
    return aten("index_select", x, dim or 0, np.arange(x.size(dim or 0)).repeat(counts))


@operator()
def flip(input: Tensor, *order: Any, dims: Sequence[int] | None = None) -> Tensor:
    return aten("flip", input, integers(order if dims is None else dims))


@operator()
def roll(input: Tensor, shifts: int | Sequence[int], dims: int | Sequence[int] = ()) -> Tensor:
    return aten("roll", input, integers([shifts]), integers([dims]))


def _relaid(x: Tensor, change: Callable[[Tensor], Tensor]) -> Tensor:
    """Gives `x` itself the layout of one of its views."""
    x = mode().local(x)
    if grad_enabled.get() and x._requires_grad:
        raise Error("a leaf Variable that requires grad is being used in an in-place operation.")
    require(grad_enabled.get() or x.is_leaf, "A result cannot change its shape under no_grad.")
    new = change(x)
    x._array, x._alias = new._array, new._alias
    if new._node:
        x._set_history(new._node)
    return x


def _publish_relaying(change: Callable[..., Tensor]) -> None:
    def relay(self: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return _relaid(self, lambda x: change(x, *args, **kwargs))

    setattr(Tensor, f"{change.__name__}_", relay)


for _change in (t, transpose, squeeze, unsqueeze):
    _publish_relaying(_change)


@method()
def resize_(self: Tensor, *size: Any) -> Tensor:
    """Keeps the leading elements. A tensor that grows gets storage of its own."""
    shape = integers(size)
    require(not self.requires_grad, "cannot resize variables that require grad")
    require(self.is_contiguous(), "resize_ needs a contiguous tensor. Call contiguous() first.")
    if (extra := math.prod(shape) - self.numel()) <= 0:
        return _relaid(self, lambda x: view(view(x, x.numel())[: math.prod(shape)], shape))
    require(not tracing.get(), "A tensor cannot grow in `forward`. Create it with its final size.")
    mode().replace_data(self, view(cat([flatten(self), self.new_zeros(extra)]), shape))
    return self


@method()
def resize_as_(self: Tensor, the_template: Tensor) -> Tensor:
    return resize_(self, the_template.shape)
