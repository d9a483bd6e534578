"""Element types, which are numpy's, and PyTorch's rules for mixing them."""

from __future__ import annotations

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

DType: TypeAlias = np.dtype[Any]
NDArray: TypeAlias = npt.NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset({UINT8, INT8, INT16, INT32, INT64})
BY_NAME = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS)}


def category(dtype: DType) -> int:
    """Booleans rank below integers, and those below floats."""
    return 2 if dtype in FLOATS else int(dtype != BOOL)


def promote(a: DType, b: DType) -> DType:
    if a == b:
        return a
    if category(a) != category(b):
        return max(a, b, key=category)
    if a.itemsize != b.itemsize:
        return max(a, b, key=lambda dtype: dtype.itemsize)
    return FLOAT32 if a in FLOATS else INT16


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in HALVES else dtype


def float_limits(dtype: DType) -> np.finfo[Any]:
    return ml_dtypes.finfo(dtype)
