"""New tensors, copies and conversions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from tilegrad_compiler.core import values
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64, DType
from tilegrad_compiler.core.shapes import Dim, Symbol, fixed, has_symbols, with_symbols
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.functions.promotion import Number, Scalable, as_value, number_type
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.layout import count_of
from tilegrad_compiler.operators.positions import identity, positions, precomputed
from tilegrad_compiler.operators.table import require

_FINEST = 1024


@function()
def full(size: Sequence[Dim], fill_value: Number, dtype: DType | None = None) -> Value:
    return values.full(size, fill_value, dtype or number_type(fill_value))


@function()
def full_like(x: Value, fill_value: Number, dtype: DType | None = None) -> Value:
    return full(x.shape, fill_value, dtype or x.dtype)


@function()
def new_full(x: Value, size: Sequence[Dim], value: Number, dtype: DType | None = None) -> Value:
    return full(size, value, dtype or x.dtype)


def _filled_with(name: str, value: float) -> None:
    function(name)(lambda size, dtype=None: full(size, value, dtype))
    function(f"{name}_like")(lambda x, dtype=None: full_like(x, value, dtype))
    function(f"new_{name}")(lambda x, size, dtype=None: new_full(x, size, value, dtype))


_filled_with("zeros", 0.0)
_filled_with("empty", 0.0)
_filled_with("ones", 1.0)


@function("empty_strided", "empty_permuted")
def empty_strided(size: Sequence[Dim], layout: Any, dtype: DType | None = None) -> Value:
    return full(size, 0.0, dtype)


@function()
def new_empty_strided(x: Value, size: Sequence[Dim], _: Any, dtype: DType | None = None) -> Value:
    return new_full(x, size, 0, dtype)


@function()
def scalar_tensor(value: Number, dtype: DType | None = None) -> Value:
    return constant(value, dtype or current_interpreter().default_float)


def _whole(number: Number) -> Any:
    return number if isinstance(number, Symbol) else int(number)  # type: ignore[arg-type]


def _length(*bounds: Any) -> Dim:
    """Of a range. Beside a symbol, halves and their like are counted as whole numbers."""
    floats = [x for x in bounds if isinstance(x, float)]
    if floats and has_symbols(bounds):
        if (unit := max(x.as_integer_ratio()[1] for x in floats)) <= _FINEST:
            return _length(*(_whole(x * unit) for x in bounds))
        bounds = with_symbols(fixed, bounds)
    start, end, step = bounds
    span, stride = (end - start, step) if step > 0 else (start - end, -step)
    require(stride and span >= 0, "arange's step must lead from start to end.")
    return math.ceil(span / stride) if floats else count_of(0, span, stride)


@function()
def arange(*bounds: Any, dtype: DType | None = None) -> Value:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    is_whole = all(number_type(bound) not in FLOATS for bound in bounds)
    dtype = dtype or (INT64 if is_whole else current_interpreter().default_float)
    count = _length(start, end, step)
    if dtype not in FLOATS:
        start, step = _whole(start), _whole(step)
    if dtype == INT64:  # PyTorch cuts off the fractions of the bounds first
        require(step, "arange's step must be a whole number here.")
        count = _length(start, _whole(end), step)
    return _steps(start, step, count, dtype)


@precomputed
def _steps(start: Number, step: Number, count: Dim, dtype: DType) -> Value:
    exact = FLOAT64 if any(isinstance(x, float) for x in (start, step)) else INT64
    return (positions(count).cast(exact) * step + start).cast(dtype)


@function("linspace.default")
def linspace(start: Number, end: Number, steps: Dim, dtype: DType | None = None) -> Value:
    dtype = dtype or current_interpreter().default_float
    start, end = (start, end) if dtype in FLOATS else (_whole(start), _whole(end))
    return _evenly_spaced(start, end, steps, dtype)


@precomputed
def _evenly_spaced(start: Number, end: Number, steps: Dim, dtype: DType) -> Value:
    numbers, gaps = positions(steps).cast(FLOAT64), op.Max(constant(steps - 1, FLOAT64), 1)
    points = numbers * ((constant(end, FLOAT64) - start) / gaps) + start
    return op.Where(op.Equal(numbers, gaps), end, points).cast(dtype)


@function()
def eye(n: Dim, m: Dim | None = None, dtype: DType | None = None) -> Value:
    return identity(n, n if m is None else m, dtype or current_interpreter().default_float)


@function("clone", "alias", "alias_copy")
def clone(x: Value) -> Value:
    return op.Identity(x)


@function("_to_copy")
def to(x: Value, dtype: DType | None = None) -> Value:
    return op.Identity(x).cast(dtype or x.dtype)


@function("copy", "fill")
def copy(x: Value, source: Scalable, non_blocking: bool = False) -> Value:
    new = as_value(source, x.dtype)
    new = new.reshape(*new.shape[max(new.ndim - x.ndim, 0) :]).expand(*x.shape)
    # What is overwritten gets a zero gradient rather than none, so that its weights still decay.
    return op.Where(constant(True), new, x) if x.dtype in FLOATS else new


@function()
def zero(x: Value) -> Value:
    return copy(x, 0)
