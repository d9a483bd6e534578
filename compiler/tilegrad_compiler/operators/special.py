"""Special functions, and double precision for those that onnxruntime has in single alone."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce, wraps
from typing import Any

import numpy as np
from numpy.polynomial import Chebyshev, Polynomial

from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64
from tilegrad_compiler.core.values import Thunks, Value, op
from tilegrad_compiler.operators.table import composite, expansion, gradient, same_type

_TWO_BY_ROOT_PI = 2 / math.sqrt(math.pi)
_BERNOULLI = {2: 1 / 6, 4: -1 / 30, 6: 1 / 42, 8: -1 / 30, 10: 5 / 66, 12: -691 / 2730, 14: 7 / 6}
_SHIFT = 12  # from here on the asymptotic series of the gamma family reach double precision


def _in_double(body: Callable[..., Value]) -> Callable[..., Value]:
    @wraps(body)
    def call(x: Value, **attributes: Any) -> Value:
        return body(x.cast(FLOAT64), **attributes).cast(x.dtype)

    return call


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Lowest power first."""
    *rest, highest = map(float, coefficients)
    return reduce(lambda total, c: total * x + c, reversed(rest), x * 0 + highest)


def _signed(size: Value, x: Value) -> Value:
    return op.Where(x < 0, -size, size)


@cache
def _erfcx_fit() -> Sequence[float]:
    """log(erfcx(x) / t) is smooth in t = 2 / (2 + x), so a polynomial in 2t - 1 fits it."""

    def exact(u: float) -> float:
        t = (u + 1) / 2
        if (x := 2 / t - 2) < 8:
            return math.log(math.erfc(x) / t) + x * x
        series = sum(math.prod(range(1, 2 * n, 2)) * (-2 * x * x) ** -n for n in range(24))
        return math.log(series / (x * math.sqrt(math.pi) * t))

    return list(Chebyshev.interpolate(np.vectorize(exact), 23).convert(kind=Polynomial).coef)


@composite("Erfcx", infer=same_type)
@_in_double
def _erfcx(x: Value) -> Value:
    """exp(x * x) * erfc(x)."""
    t = 2 / (op.Abs(x) + 2)
    scaled = t * op.Exp(_polynomial(t * 2 - 1, _erfcx_fit()))
    return op.Where(x < 0, op.Exp(x * x) * 2 - scaled, scaled)


gradient("Erfcx")(lambda g, y, x: [lambda: g * (x * y * 2 - _TWO_BY_ROOT_PI)])


@composite("Erfc", infer=same_type)
@_in_double
def _erfc(x: Value) -> Value:
    tail = op.Erfcx(op.Abs(x)) * op.Exp(-x * x)
    return op.Where(x < 0, 2 - tail, tail)


gradient("Erfc")(lambda g, y, x: [lambda: g * op.Exp(-x * x) * -_TWO_BY_ROOT_PI])


@expansion("Erf")
def _erf(x: Value) -> Value:
    terms = [(-1) ** n / (math.factorial(n) * (2 * n + 1)) * _TWO_BY_ROOT_PI for n in range(13)]
    return op.Where(op.Abs(x) < 0.5, x * _polynomial(x * x, terms), 1 - op.Erfc(x))


@composite("Erfinv", infer=same_type)
@_in_double
def _erfinv(x: Value) -> Value:
    """Winitzki's approximation, then Halley's method."""
    size = op.Abs(x)
    logarithm = op.Log((1 - size) * (1 + size))
    middle = logarithm / 2 + 2 / (math.pi * 0.147)
    y = op.Sqrt(op.Abs(op.Sqrt(middle * middle - logarithm / 0.147) - middle))
    for _ in range(3):
        error = op.Where(size < 0.5, op.Erf(y) - size, 1 - size - op.Erfc(y))
        y = y - error / (op.Exp(-y * y) * _TWO_BY_ROOT_PI + y * error)
    return _signed(op.Where(op.Equal(size, 1), math.inf, y), x)


gradient("Erfinv")(lambda g, y, x: [lambda: g * op.Exp(y * y) / _TWO_BY_ROOT_PI])


def _angle_in_period(x: Value) -> Value:
    return (x - op.Round(x)) * math.pi


@composite("LogGamma", infer=same_type)
@_in_double
def _log_gamma(x: Value) -> Value:
    """Stirling's series after a shift, and the reflection formula below zero."""
    positive = op.Where(x < 0, 1 - x, x)
    z = positive + _SHIFT
    series = _polynomial(1 / (z * z), [b / (k * (k - 1)) for k, b in _BERNOULLI.items()]) / z
    rising = reduce(op.Mul, ((positive + k) / z for k in range(_SHIFT)))
    y = (positive - 0.5) * op.Log(z) - z + math.log(2 * math.pi) / 2 + series - op.Log(rising)
    y = op.Where(op.Equal(x, 1) | op.Equal(x, 2), 0, y)
    y = op.Where(x < 0, op.Log(math.pi / op.Abs(op.Sin(_angle_in_period(x)))) - y, y)
    return op.Where(op.IsInf(x), math.inf, y)


gradient("LogGamma")(lambda g, y, x: [lambda: g * op.Polygamma(x, order=0)])


@composite("Polygamma", infer=same_type)
@_in_double
def _polygamma(x: Value, *, order: int) -> Value:
    """The derivatives of `LogGamma`'s formulas."""
    positive, n = op.Where(x < 0, 1 - x, x), order
    z = positive + _SHIFT + n
    terms = [b * math.factorial(k + n - 1) / math.factorial(k) for k, b in _BERNOULLI.items()]
    tail = (math.factorial(n) / 2 + _polynomial(1 / (z * z), terms) / z) * op.Pow(z, -n - 1)
    head = op.Pow(z, -n) * math.factorial(n - 1) if n else -op.Log(z)
    skipped = reduce(op.Add, (op.Pow(positive + k, -n - 1) for k in range(_SHIFT + n)))
    y = (head + tail + skipped * math.factorial(n)) * (-1) ** (n + 1)
    of_cotangent = Polynomial([0, math.pi])
    for _ in range(n):
        of_cotangent = of_cotangent.deriv() * Polynomial([-math.pi, 0, -math.pi])
    angle = _angle_in_period(x)
    reflection = _polynomial(op.Cos(angle) / op.Sin(angle), list(of_cotangent.coef))
    return op.Where(x < 0, y * (-1) ** n - reflection, y)


@gradient("Polygamma")
def _polygamma_gradient(g: Value, y: Value, x: Value, *, order: int) -> Thunks:
    return [lambda: g * op.Polygamma(x, order=order + 1)]


def is_signed(x: Value) -> Value:
    """Whether a float is negative, counting -0."""
    return (x < 0) | (1 / x < 0)


@composite("Atan2")
def _atan2(a: Value, b: Value) -> Value:
    rise, run = op.Abs(a), op.Abs(b)
    slope = op.Where(op.Equal(rise, run), op.Sign(rise), rise / run)
    angle = op.Where(is_signed(b), math.pi - op.Atan(slope), op.Atan(slope))
    return op.Where(is_signed(a), -angle, angle)


@gradient("Atan2")
def _atan2_gradient(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    square = a * a + b * b
    share = g / op.Where(op.Equal(square, 0), math.inf, square)
    return lambda: share * b, lambda: -share * a


@expansion("Atan")
def _atan(x: Value) -> Value:
    """One step of Newton's method on the single-precision result."""
    x = op.Min(op.Max(x, -1e30), 1e30)
    y = op.Atan(x.cast(FLOAT32)).cast(x.dtype)
    return y + (x * op.Cos(y) - op.Sin(y)) / (op.Cos(y) + x * op.Sin(y))


def _asinh(x: Value) -> Value:
    """The logarithm loses digits near zero, where Newton's method on tanh wins them back."""
    size = op.Abs(x)
    y = op.Where(size > 1e9, op.Log(size) + math.log(2), op.Log(size + op.Sqrt(size * size + 1)))
    root = op.Sqrt(size * size + 1)
    return _signed(op.Where(size < 1, y + (size / root - op.Tanh(y)) * root * root, y), x)


expansion("Cos")(lambda x: 1 - op.Sin(x / 2) * op.Sin(x / 2) * 2)
expansion("Tan")(lambda x: op.Sin(x) / op.Cos(x))
expansion("Asin")(lambda x: op.Atan(x / op.Sqrt((1 - x) * (1 + x))))
expansion("Acos")(lambda x: op.Atan(op.Sqrt((1 - x) / (1 + x))) * 2)
expansion("Cosh")(lambda x: (op.Exp(x) + op.Exp(-x)) / 2)
expansion("Sinh")(lambda x: op.Tanh(x) * op.Cosh(x))
expansion("Asinh")(_asinh)
expansion("Acosh")(lambda x: op.Asinh(op.Sqrt(x - 1) * op.Sqrt(x + 1)))
expansion("Atanh")(lambda x: op.Asinh(x / op.Sqrt((1 - x) * (1 + x))))
