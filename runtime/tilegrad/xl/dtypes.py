"""Element types, and how host data gets one."""

from __future__ import annotations

import reprlib
from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import FLOATS, DType, NDArray
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError


@dataclass(frozen=True)
class dtype:
    """An element type. Wherever one is asked for, numpy's does as well."""

    name: str

    def __repr__(self) -> str:
        return self.name

    @property
    def is_floating_point(self) -> bool:
        """Whether this is a float type."""
        return np.dtype(self.name) in FLOATS

    def as_numpy(self) -> Any:
        """numpy's scalar type of this name."""
        return np.dtype(self.name).type


bool_ = dtype("bool")
int8, int16, int32, int64 = (dtype(f"int{bits}") for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}") for bits in (8, 16, 32, 64))
float16, float32, float64 = (dtype(f"float{bits}") for bits in (16, 32, 64))

_KNOWN = {known.name: known for known in globals().values() if isinstance(known, dtype)}
_NARROWER = {float64: float32, int64: int32, uint64: uint32}


def as_dtype(kind: Any) -> dtype:
    """Takes ours or numpy's."""
    if isinstance(kind, dtype):
        return kind
    try:
        return _KNOWN["" if kind is None else np.dtype(kind).name]
    except (KeyError, TypeError):
        known = ", ".join(_KNOWN)
        raise InvalidTypeError(f"{kind} is not an element type. Use one of {known}.") from None


def numpy_type(kind: dtype) -> DType:
    return np.dtype(kind.name)


def as_array(data: Any) -> NDArray:
    """Takes numbers, lists, arrays and PyTorch's tensors."""
    try:
        array = np.asarray(data.detach().cpu() if hasattr(data, "cpu") else data)
    except ValueError as error:
        raise InvalidValueError(f"This data is not a rectangular array: {error}") from None
    # A cast would turn None into NaN. Integers beyond 64 bits are objects too.
    if array.dtype.kind in "OSUc" and not all(isinstance(x, Real) for x in array.flat):
        raise InvalidTypeError(f"Expected real numbers on the host, but got {reprlib.repr(data)}.")
    return array


def host_data(data: Any, kind: Any = None) -> NDArray:
    """A copy of `data` as `kind`. Without one, 64-bit types narrow to 32."""
    array = as_array(data)
    if kind is None:
        own = as_dtype(array.dtype)
        return converted(array, _NARROWER.get(own, own))
    return np.array(array, numpy_type(as_dtype(kind)), order="C")


def converted(array: NDArray, kind: dtype) -> NDArray:
    """A conversion that nobody asked for by name, so it may round but not wrap around."""
    with np.errstate(invalid="ignore"):
        result = np.array(array, numpy_type(kind), order="C")
    if not kind.is_floating_point and (result != array).any():
        raise InvalidTypeError(f"These {array.dtype} values do not fit {kind}. Use a wider dtype.")
    return result
