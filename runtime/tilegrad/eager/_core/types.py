"""What describes a tensor: its element type, its size and its device."""

from __future__ import annotations

import math
import os
from typing import Any

import numpy as np

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.dtypes import DType
from tilegrad_compiler.errors import Error, InvalidTypeError


class dtype:
    """An element type. Wherever one is asked for, its name or numpy's type does as well."""

    def __init__(self, numpy: DType) -> None:
        self._numpy = numpy
        self.itemsize = numpy.itemsize
        self.is_floating_point = numpy in dtypes.FLOATS
        self.is_signed = numpy not in (dtypes.BOOL, dtypes.UINT8)
        self.is_complex = False

    def __repr__(self) -> str:
        return f"tilegrad.eager.{self._numpy.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_dtype, (self._numpy.name,)


DTYPES = {numpy: dtype(numpy) for numpy in dtypes.BY_NAME.values()}
OTHER_NAMES = {
    "half": "float16",
    "float": "float32",
    "double": "float64",
    "short": "int16",
    "int": "int32",
    "long": "int64",
}


def as_dtype(given: Any) -> dtype:
    if isinstance(given, dtype):
        return given
    try:
        if isinstance(given, str):
            return DTYPES[dtypes.BY_NAME[OTHER_NAMES.get(given, given)]]
        return DTYPES[np.dtype(given)]
    except (KeyError, TypeError):
        names = ", ".join(sorted(dtypes.BY_NAME))
        raise InvalidTypeError(f"{given!r} is not a supported dtype. Use one of {names}.") from None


def numpy_type(given: Any) -> DType | None:
    return None if given is None else as_dtype(given)._numpy


class Defaults:
    float_type: DType = dtypes.FLOAT32
    threads = os.cpu_count() or 1


def set_num_threads(threads: int) -> None:
    """Limits the threads of the models that are compiled from now on."""
    if threads < 1:
        raise Error("set_num_threads expects a positive integer")
    Defaults.threads = threads


def get_num_threads() -> int:
    """The most threads that a compiled model uses."""
    return Defaults.threads


def set_default_dtype(d: Any) -> None:
    """Sets the type of Python floats, and of new tensors that are given none."""
    if not as_dtype(d).is_floating_point:
        raise InvalidTypeError("only floating-point types are supported as the default type")
    Defaults.float_type = as_dtype(d)._numpy


def get_default_dtype() -> dtype:
    """The type of Python floats, and of new tensors that are given none."""
    return DTYPES[Defaults.float_type]


def promote_types(type1: Any, type2: Any) -> dtype:
    """The type of a result whose operands have these two."""
    return DTYPES[dtypes.promote(as_dtype(type1)._numpy, as_dtype(type2)._numpy)]


class finfo:
    """The limits of a floating point type."""

    def __init__(self, type: Any = None) -> None:
        limits = dtypes.float_limits(numpy_type(type) or Defaults.float_type)
        self.bits, self.eps = int(limits.bits), float(limits.eps)
        self.min, self.max = float(limits.min), float(limits.max)
        self.tiny = self.smallest_normal = float(limits.smallest_normal)


class iinfo:
    """The limits of an integer type."""

    def __init__(self, type: Any) -> None:
        limits = np.iinfo(as_dtype(type)._numpy)
        self.bits, self.min, self.max = limits.bits, limits.min, limits.max


class Size(tuple[int, ...]):
    """A tensor's shape, which is a tuple."""

    __slots__ = ()

    def __repr__(self) -> str:
        return f"Size({list(self)})"

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Size(found) if isinstance(index, slice) else found

    def numel(self) -> int:
        """The product of the sizes."""
        return math.prod(self)


class device:
    """The CPU, which is the only one."""

    type = "cpu"
    index = None

    def __init__(self, type: Any = "cpu") -> None:
        if type is not None and str(type).partition(":")[0] != "cpu":
            raise Error(f"tilegrad.eager has no device {type!r}: its tensors live on the 'cpu'.")

    def __repr__(self) -> str:
        return "device(type='cpu')"

    def __str__(self) -> str:
        return "cpu"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, device)

    def __hash__(self) -> int:
        return hash("cpu")
