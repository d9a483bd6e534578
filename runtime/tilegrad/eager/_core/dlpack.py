"""DLPack through numpy, which takes no bare capsule and knows no bfloat16.

bfloat16 travels as uint16, with the type's code changed in the capsule.
"""

from __future__ import annotations

import ctypes
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import BFLOAT16, UINT16, NDArray
from tilegrad_compiler.errors import InvalidTypeError

_UNSIGNED, _BRAIN_FLOAT = 1, 4
_TYPE_OFFSETS = {b"dltensor": 20, b"dltensor_versioned": 52}  # as in dlpack.h, on 64 bits
_SIGNATURE = ctypes.py_object, ctypes.c_char_p
_is_valid = ctypes.PYFUNCTYPE(ctypes.c_int, *_SIGNATURE)(("PyCapsule_IsValid", ctypes.pythonapi))
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, *_SIGNATURE)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(capsule: Any) -> ctypes.c_uint8:
    for name, offset in _TYPE_OFFSETS.items():
        if _is_valid(capsule, name):
            return ctypes.c_uint8.from_address(_pointer(capsule, name) + offset)
    raise InvalidTypeError(
        f"from_dlpack takes a tensor or an unused DLPack capsule, not {repr(capsule)[:80]}."
    )


def exported(array: NDArray, **options: Any) -> Any:
    if array.dtype != BFLOAT16:
        return array.__dlpack__(**options)
    _type_code(capsule := array.view(UINT16).__dlpack__(**options)).value = _BRAIN_FLOAT
    return capsule


class _Source:
    def __init__(self, given: Any) -> None:
        self._given, self.is_bfloat16 = given, False

    def __dlpack__(self, **options: Any) -> Any:
        given = self._given
        capsule = given.__dlpack__(**options) if hasattr(given, "__dlpack__") else given
        if (code := _type_code(capsule)).value == _BRAIN_FLOAT:
            code.value, self.is_bfloat16 = _UNSIGNED, True
        return capsule


class _Writable:
    """numpy takes a capsule of the old kind as read-only, though it has no such flag."""

    def __init__(self, array: NDArray) -> None:
        self._array, interface = array, array.__array_interface__
        self.__array_interface__ = interface | {"data": (interface["data"][0], False)}


def imported(given: Any) -> NDArray:
    source: Any = _Source(given)
    is_old_capsule = _is_valid(given, b"dltensor")
    array = np.from_dlpack(source)
    array = np.asarray(_Writable(array)) if is_old_capsule else array
    return array.view(BFLOAT16) if source.is_bfloat16 else array
