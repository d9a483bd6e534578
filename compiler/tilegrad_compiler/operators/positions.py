"""Values that follow from sizes alone: constants if those are fixed, and else computed."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import wraps
from typing import ParamSpec, TypeVar

import numpy as np

from tilegrad_compiler.core.dtypes import FLOAT64, INT64, DType
from tilegrad_compiler.core.shapes import Dim, Symbol, fixed_shape, has_symbols
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import (
    NUMPY,
    RunTimeFloat,
    Value,
    constant,
    full,
    interpreting,
    op,
)

Sizes = ParamSpec("Sizes")
Result = TypeVar("Result")


def precomputed(body: Callable[Sizes, Result]) -> Callable[Sizes, Result]:
    """For a function of sizes and settings. Unless one of them varies, numpy runs it at once."""

    @wraps(body)
    def call(*args: Sizes.args, **kwargs: Sizes.kwargs) -> Result:
        if any(has_symbols(x) or isinstance(x, RunTimeFloat) for x in (*args, *kwargs.values())):
            return body(*args, **kwargs)
        with interpreting(NUMPY):
            return body(*args, **kwargs)

    return call


def positions(count: Dim, trailing: int = 0) -> Value:
    """0, 1, ... below `count`, followed by `trailing` axes of size 1."""
    shape = (count := settled(count), *[1] * trailing)
    if isinstance(count, Symbol):
        return op.CumSum(full(shape, 1, INT64), axis=0, reverse=False) - 1
    return constant(np.arange(count).reshape(fixed_shape(shape)), INT64)


@precomputed
def progression(start: Dim, count: Dim, step: Dim = 1) -> Value:
    return positions(count) * step + start


@precomputed
def lower_triangle(rows: Dim, columns: Dim, diagonal: Dim = 0) -> Value:
    return positions(columns) <= positions(rows, 1) + diagonal


@precomputed
def identity(rows: Dim, columns: Dim, dtype: DType, diagonal: Dim = 0) -> Value:
    return op.Equal(positions(columns), positions(rows, 1) + diagonal).cast(dtype)


@precomputed
def ratio(numerator: float | Symbol, denominator: Dim, dtype: DType) -> Value:
    return (constant(numerator, FLOAT64) / denominator).cast(dtype)


def vector(sizes: Sequence[Dim]) -> Value:
    if not has_symbols(sizes):
        return constant(sizes, INT64)
    return op.Concat(*(constant(size, INT64).reshape(1) for size in sizes), axis=0)
