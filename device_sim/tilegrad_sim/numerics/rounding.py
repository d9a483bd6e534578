"""Rounding and overflow, written with standard operators."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT32, FLOATS, INT32, INT64
from tilegrad_compiler.core.values import Value, constant, op

_SMALLEST_NORMAL, _LARGEST_POWER, _FRACTION_BITS = 2.0**-14, 2.0**15, 10
_FLOAT8_NORMAL, _FLOAT8_MOST, _FLOAT8_BITS = 2.0**-7, 240.0, 3


def stochastically_rounded(x: Value, uniform: Value) -> Value:
    """One of the two nearest float16 values, each the likelier the nearer it is to float32 `x`."""
    size = op.Min(op.Max(op.Abs(x), _SMALLEST_NORMAL), _LARGEST_POWER)
    spacing = _power_below(size) * 2.0**-_FRACTION_BITS
    steps = x / spacing
    below = op.Floor(steps)
    return ((below + (uniform < steps - below).cast(FLOAT32)) * spacing).cast(FLOAT16)


def through_float8(x: Value) -> Value:
    """The nearest values of the 1-4-3 format, times a power of two that lets it hold them all."""
    wide = x.cast(FLOAT32)
    most = op.ReduceMax(op.Abs(wide), axes=tuple(range(x.ndim)), keepdims=False)
    scale = 2 * _power_below(op.Min(op.Max(most, 2.0**-24), 2 * _LARGEST_POWER) / _FLOAT8_MOST)
    size = op.Min(op.Max(op.Abs(wide) / scale, _FLOAT8_NORMAL), _FLOAT8_MOST)
    spacing = _power_below(size) * scale * 2.0**-_FLOAT8_BITS
    return (op.Round(wide / spacing) * spacing).cast(x.dtype)


def _power_below(size: Value) -> Value:
    """Rump's "unit in the first place": exactly the power of two at or below a float32."""
    spread = size * (2.0**23 + 1)
    return spread - spread * (1 - 2.0**-24)


def narrowed(x: Value) -> Value:
    """The value that 32 bits hold, in the type that it had."""
    return x.cast(INT32 if x.dtype == INT64 else FLOAT32).cast(x.dtype)


def is_sound(inputs: Sequence[Value], outputs: Sequence[Value]) -> Value:
    """False if NaN came from numbers, or infinity from finite numbers."""

    def found(test: str, values: Sequence[Value]) -> Value:
        floats = (x.cast(FLOAT32) for x in values if x.dtype in FLOATS)
        counts = (getattr(op, test)(x).cast(FLOAT32).sum(range(x.ndim), False) for x in floats)
        return reduce(op.Add, counts, constant(0, FLOAT32)) > 0

    fresh = found("IsNaN", outputs) | (found("IsInf", outputs) & ~found("IsInf", inputs))
    return ~fresh | found("IsNaN", inputs)
