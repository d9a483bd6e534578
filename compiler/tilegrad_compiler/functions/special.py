"""Special functions, and element-wise ones whose edge cases need care."""

from __future__ import annotations

import math

from tilegrad_compiler.core.dtypes import BOOL, FLOAT64, FLOATS
from tilegrad_compiler.core.values import Value, op, zeros_like
from tilegrad_compiler.functions.arithmetic import log1p, with_gradient_of
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.special import is_signed

_unary = promoting(1, floating=True)
_binary = promoting(2, floating=True)

function("erfc")(_unary(op.Erfc))
function("erfinv")(_unary(op.Erfinv))
function("special_erfcx")(_unary(op.Erfcx))
function("lgamma")(_unary(op.LogGamma))
function("atan2")(_binary(op.Atan2))


@function()
@_unary
def digamma(x: Value, order: int = 0) -> Value:
    return op.Polygamma(x, order=order)


@function()
def polygamma(order: int | Value, x: int | Value) -> Value:
    """The in-place form takes the tensor first."""
    return digamma(order, x) if isinstance(order, Value) else digamma(x, order)


@function()
@_unary
def special_ndtri(x: Value) -> Value:
    return op.Erfinv(x.cast(FLOAT64) * 2 - 1) * math.sqrt(2)


@function()
@_unary
def special_log_ndtr(x: Value) -> Value:
    t = x * math.sqrt(0.5)
    low, high = op.Where(x < -1, t, -1), op.Where(x < -1, 0, t)
    return op.Where(x < -1, op.Log(op.Erfcx(-low) / 2) - low * low, log1p(op.Erfc(high) / -2))


@function()
@_unary
def sinc(x: Value) -> Value:
    zero, angle = op.Equal(x, 0), x * math.pi
    safe = op.Where(zero, 1, angle)
    return op.Where(zero, 1 - angle * angle / 6, op.Sin(safe) / safe)


@function()
@_unary
def logit(x: Value, eps: float | None = None) -> Value:
    if eps is not None:
        x = op.Where(x < eps, eps, op.Where(x > 1 - eps, 1 - eps, x))
    return op.Log(x / (1 - x))


@function()
@_binary
def xlogy(x: Value, y: Value) -> Value:
    void = op.Equal(x, 0) & ((y <= 0) | op.IsInf(y))
    return x * op.Log(op.Where(void, 1, y))


@function()
@_binary
def special_xlog1py(x: Value, y: Value) -> Value:
    void = op.Equal(x, 0) & ((y <= -1) | op.IsInf(y))
    return x * log1p(op.Where(void, 0, y))


@function()
@_binary
def logaddexp(a: Value, b: Value) -> Value:
    larger, smaller = op.Where(a < b, b, a), op.Where(a < b, a, b)
    gap = op.Where(op.IsInf(larger) & ~op.IsNaN(smaller), -math.inf, smaller - larger)
    return larger + log1p(op.Exp(gap))


@function()
@_binary
def logaddexp2(a: Value, b: Value) -> Value:
    return logaddexp(a * math.log(2), b * math.log(2)) / math.log(2)


@function()
@_binary
def hypot(a: Value, b: Value) -> Value:
    a, b = a.cast(FLOAT64), b.cast(FLOAT64)
    return op.Sqrt(a * a + b * b)


@function()
def signbit(x: Value) -> Value:
    return is_signed(x) if x.dtype in FLOATS else (x < 0).cast(BOOL)


@function()
@_binary
def copysign(x: Value, sign: Value) -> Value:
    size = op.Abs(x)
    return op.Where(is_signed(sign), -size, size) + with_gradient_of(zeros_like(sign), sign * 0)


@function()
@promoting(2)
def fmax(a: Value, b: Value) -> Value:
    return op.Where((a >= b) | ~op.Equal(b, b), a, b)


@function()
@promoting(2)
def fmin(a: Value, b: Value) -> Value:
    return op.Where((a <= b) | ~op.Equal(b, b), a, b)


@function()
@_unary
def angle(x: Value) -> Value:
    return op.Where(op.IsNaN(x), x, (x < 0).cast(x.dtype) * math.pi + op.Sign(x) * 0)
