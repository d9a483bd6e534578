"""Elements on their way to and from Python, numpy, DLPack and pickles."""

from __future__ import annotations

import copy
from typing import Any

import numpy as np

from tilegrad.eager._core import dlpack, types
from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.context import grad_enabled
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import tensor
from tilegrad.eager._ops.registry import function, method
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.errors import InvalidTypeError
from tilegrad_compiler.operators.table import require

_INTERNAL = frozenset(Tensor.__annotations__) | frozenset(vars(Tensor))


@method()
def item(self: Tensor) -> Any:
    """The only element, as a Python number."""
    require(
        self.numel() == 1, f"a Tensor with {self.numel()} elements cannot be converted to Scalar"
    )
    return mode().item(self)


@method()
def tolist(self: Tensor) -> Any:
    """The elements, as nested lists of Python numbers."""
    return mode().elements(self).tolist()


@method()
def __float__(self: Tensor) -> float:
    return float(item(self))


@method()
def __int__(self: Tensor) -> int:
    return int(item(self))


@method()
def __index__(self: Tensor) -> int:
    if self.is_floating_point() or self.numel() != 1:
        raise InvalidTypeError(
            "only integer tensors of a single element can be converted to an index"
        )
    return int(item(self))


@method()
def numpy(self: Tensor, *, force: bool = False) -> NDArray:
    """An array on this tensor's storage."""
    require(
        force or not (self.requires_grad and grad_enabled.get()),
        "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy() instead.",
    )
    return mode().elements(self).view()


@method()
def __array__(self: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray:
    return np.array(numpy(self), dtype, copy=copy)


@function()
def from_numpy(ndarray: NDArray) -> Tensor:
    """A tensor on the storage of this array."""
    if not isinstance(ndarray, np.ndarray):
        raise InvalidTypeError(f"expected np.ndarray (got {type(ndarray).__name__})")
    types.as_dtype(ndarray.dtype)
    return mode().literal(ndarray.view(np.ndarray))


@function()
def as_tensor(data: Any, dtype: Any = None, device: Any = None) -> Tensor:
    """`data` as a tensor, which is a copy only where it must be."""
    data = from_numpy(data) if isinstance(data, np.ndarray) else data
    if isinstance(data, Tensor):
        return data.to(dtype=dtype, device=device)
    return tensor(data, dtype=dtype, device=device)


@method()
def __dlpack__(self: Tensor, **options: Any) -> Any:
    if self.requires_grad:
        raise BufferError("Can't export tensors that require gradient, use tensor.detach()")
    return dlpack.exported(mode().elements(self), **options)


@method()
def __dlpack_device__(self: Tensor) -> Any:
    return self._array.__dlpack_device__()


@function()
def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor on the storage of another library's, such as PyTorch's, or of a capsule."""
    return from_numpy(dlpack.imported(ext_tensor))


def _attributes(x: Tensor) -> dict[str, Any]:
    """What the user has attached."""
    return {name: value for name, value in vars(x).items() if name not in _INTERNAL}


def _rebuilt(kind: type[Tensor], array: NDArray, requires_grad: bool) -> Tensor:
    """Pickles name this function."""
    x = mode().literal(array.copy())._twin(kind)
    x._requires_grad = requires_grad
    return x


@method()
def __reduce_ex__(self: Tensor, protocol: Any) -> tuple[Any, ...]:
    return _rebuilt, (type(self), mode().elements(self), self.requires_grad), _attributes(self)


@method()
def __copy__(self: Tensor) -> Tensor:
    twin = self.detach()._twin(type(self))
    vars(twin).update(_attributes(self), _requires_grad=self.requires_grad)
    return twin


@method()
def __deepcopy__(self: Tensor, memo: dict[int, Any]) -> Tensor:
    require(self.is_leaf, "Only graph leaves support deepcopy. Use detach() or clone().")
    memo[id(self)] = twin = self.detach().clone()._twin(type(self))
    twin._requires_grad, twin._grad = self.requires_grad, copy.deepcopy(self._grad, memo)
    vars(twin).update(copy.deepcopy(_attributes(self), memo))
    return twin
