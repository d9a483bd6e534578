"""New tensors. Each function takes the keywords `dtype`, `device` and `requires_grad`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypedDict, Unpack

import numpy as np

from tilegrad.eager._core import types
from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.numbers import Free, FreeInt
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._core.types import Defaults, as_dtype, numpy_type
from tilegrad.eager._ops.registry import Operand, function, integers, method
from tilegrad_compiler.core.dtypes import FLOAT64, NDArray
from tilegrad_compiler.errors import InvalidValueError
from tilegrad_compiler.operators.table import require


class Keywords(TypedDict, total=False):
    dtype: Any
    device: Any
    requires_grad: bool


def created(
    name: str, *args: Any, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    types.device(device)
    numbers = [x.item() if isinstance(x, Tensor) else x for x in args]
    return aten(name, *numbers, dtype=numpy_type(dtype)).requires_grad_(requires_grad)


def like(x: Tensor, keywords: Keywords) -> Keywords:
    return {**keywords, "dtype": keywords.get("dtype") or x.dtype}


def _leaves(data: Any) -> Any:
    if isinstance(data, (list, tuple, range)):
        return [_leaves(item) for item in data]
    if isinstance(data, Free):
        return data.plain()
    return mode().elements(data) if isinstance(data, Tensor) else data


def _has_doubles(data: Any) -> bool:
    """Python's floats have the default type, and numpy's keep theirs."""
    if isinstance(data, list):
        return any(map(_has_doubles, data))
    return type(data) not in (bool, int, float) and np.asarray(data).dtype == FLOAT64


def _array(data: Any, dtype: Any) -> NDArray:
    data = _leaves(data)
    try:
        array = np.array(data, order="C")
    except ValueError as error:
        raise InvalidValueError(f"This data is not a rectangular array: {error}") from None
    inferred = as_dtype(array.dtype if dtype is None or array.dtype.kind in "OSU" else dtype)._numpy
    if dtype is None and inferred == FLOAT64 and not _has_doubles(data):
        inferred = Defaults.float_type
    if inferred.kind in "iu" and array.dtype.kind in "iu" and isinstance(data, (int, list)):
        lowest = np.iinfo(f"i{inferred.itemsize}").min  # PyTorch lets -1 stand for 255
        fits = (array >= lowest) & (array <= np.iinfo(inferred).max)
        require(fits.all(), f"These integers do not fit {inferred}. Use a wider dtype.")
    with np.errstate(all="ignore"):
        return array.astype(inferred, copy=False)


@function()
def tensor(
    data: Any, *, dtype: Any = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A copy of `data`, without a history."""
    types.device(device)
    if isinstance(data, Tensor):
        return data.detach().to(dtype=dtype, copy=True).requires_grad_(requires_grad)
    if isinstance(data, Free):
        return created("full", (), data, dtype=dtype, requires_grad=requires_grad)
    return mode().literal(_array(data, dtype)).requires_grad_(requires_grad)


@method()
def new_tensor(self: Tensor, data: Any, **keywords: Unpack[Keywords]) -> Tensor:
    """A copy of `data` with this tensor's type."""
    return tensor(data, **like(self, keywords))


def _sized(name: str, elements: str) -> tuple[Callable[..., Tensor], Callable[..., Tensor]]:
    """Publishes a function of a size, and its `_like` form."""

    def of_size(*given: Any, size: Any = None, **keywords: Unpack[Keywords]) -> Tensor:
        return created(name, integers(given if size is None else size), **keywords)

    def of_tensor(input: Tensor, **keywords: Unpack[Keywords]) -> Tensor:
        return created(name, input.shape, **like(input, keywords))

    def new(self: Tensor, *size: Any, **keywords: Unpack[Keywords]) -> Tensor:
        return of_size(*size, **like(self, keywords))

    of_size.__name__, of_tensor.__name__, new.__name__ = name, f"{name}_like", f"new_{name}"
    of_size.__doc__ = f"A tensor of {elements}."
    of_tensor.__doc__ = f"A tensor with the size and type of `input`, of {elements}."
    new.__doc__ = f"A tensor with this one's type, of {elements}."
    method()(new)
    return function()(of_size), function()(of_tensor)


zeros, zeros_like = _sized("zeros", "zeros")
ones, ones_like = _sized("ones", "ones")
empty, empty_like = _sized("empty", "elements that are yet to be written")


@function()
def full(size: Sequence[int], fill_value: Operand, **keywords: Unpack[Keywords]) -> Tensor:
    """A tensor of one value, whose type it takes by default."""
    return created("full", integers([size]), fill_value, **keywords)


@function()
def full_like(input: Tensor, fill_value: Operand, **keywords: Unpack[Keywords]) -> Tensor:
    """A tensor with the size and type of `input`, of one value."""
    return full(input.shape, fill_value, **like(input, keywords))


@method()
def new_full(
    self: Tensor, size: Sequence[int], fill_value: Operand, **keywords: Unpack[Keywords]
) -> Tensor:
    """A tensor with this one's type, of one value."""
    return full(size, fill_value, **like(self, keywords))


@function()
def arange(
    start: Operand = 0, end: Operand | None = None, step: Operand = 1, **keywords: Unpack[Keywords]
) -> Tensor:
    """The numbers from `start` up to but without `end`. One argument alone is the end."""
    return created("arange", *((0, start) if end is None else (start, end)), step, **keywords)


@function()
def linspace(start: Operand, end: Operand, steps: int, **keywords: Unpack[Keywords]) -> Tensor:
    """`steps` evenly spaced numbers, from `start` to `end` inclusive."""
    return created("linspace.default", start, end, steps, **keywords)


@function()
def eye(n: int, m: int | None = None, **keywords: Unpack[Keywords]) -> Tensor:
    """A matrix of `n` rows with ones on its diagonal."""
    return created("eye", n, m, **keywords)


@method()
def new(self: Tensor, *data_or_size: Any) -> Tensor:
    """A tensor with this one's type, of data or of a size."""
    return from_data_or_size(data_or_size, self.dtype)


def from_data_or_size(given: Sequence[Any], dtype: Any) -> Tensor:
    if len(given) == 1 and not isinstance(given[0], (int, FreeInt, np.integer, types.Size)):
        return tensor(given[0], dtype=dtype)
    return empty(*given or [0], dtype=dtype)


@method()
def __init__(self: Tensor, *data_or_size: Any) -> None:
    vars(self).update(vars(from_data_or_size(data_or_size, Defaults.float_type)))
