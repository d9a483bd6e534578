"""PyTorch's type promotion."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce, wraps
from typing import Any, TypeAlias

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INT64, DType
from tilegrad_compiler.core.shapes import Symbol
from tilegrad_compiler.core.values import RunTimeFloat, Value, constant, current_interpreter
from tilegrad_compiler.errors import UnsupportedError

Number: TypeAlias = bool | int | float | Symbol | RunTimeFloat
Scalable: TypeAlias = Value | Number


def number_type(number: Number) -> DType:
    if isinstance(number, complex):
        raise UnsupportedError("complex numbers")
    if isinstance(number, (float, RunTimeFloat)):
        return current_interpreter().default_float
    return BOOL if isinstance(number, bool) else INT64


def is_number(x: Scalable, number: int) -> bool:
    """For a shortcut: False if only the run can tell."""
    return isinstance(x, (int, float)) and x == number


def result_type(*operands: Scalable) -> DType:
    """Tensors with dimensions outrank scalar tensors, and those numbers, within a category."""
    tiers = (
        [x.dtype for x in operands if isinstance(x, Value) and x.ndim],
        [x.dtype for x in operands if isinstance(x, Value) and not x.ndim],
        [number_type(x) for x in operands if not isinstance(x, Value)],
    )
    return max((reduce(dtypes.promote, tier) for tier in tiers if tier), key=dtypes.category)


def float_type(dtype: DType) -> DType:
    return dtype if dtype in FLOATS else current_interpreter().default_float


def as_value(x: Scalable, dtype: DType) -> Value:
    return x.cast(dtype) if isinstance(x, Value) else constant(x, dtype)


def promoted(*operands: Scalable) -> list[Value]:
    dtype = result_type(*operands)
    return [as_value(x, dtype) for x in operands]


def promoting(
    count: int, floating: bool = False
) -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Brings the first `count` arguments to one type, which `floating` makes a float.

    16-bit floats are computed as float32 and booleans as integers, and converted once at the end.
    """

    def decorate(body: Callable[..., Value]) -> Callable[..., Value]:
        @wraps(body)
        def call(*args: Any, **kwargs: Any) -> Value:
            dtype = result_type(*(x for x in args[:count] if x is not None))
            dtype = float_type(dtype) if floating else dtype
            working = INT64 if dtype == BOOL else dtypes.widened(dtype)
            operands = [None if x is None else as_value(x, working) for x in args[:count]]
            return body(*operands, *args[count:], **kwargs).cast(dtype)

        return call

    return decorate
