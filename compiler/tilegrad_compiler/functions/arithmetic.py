"""Element-wise arithmetic."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64, float_limits
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.functions.promotion import Number, Scalable, is_number, promoting
from tilegrad_compiler.functions.registry import function


def with_gradient_of(value: Value, path: Value) -> Value:
    """For a formula that is accurate but whose own derivative is not, or is not PyTorch's."""
    return op.StraightThrough(op.StopGradient(value), path)


def _scaled(x: Value, factor: Number) -> Value:
    return x if is_number(factor, 1) else x * factor


@function()
@promoting(2)
def add(a: Value, b: Value, alpha: Number = 1) -> Value:
    return a + _scaled(b, alpha)


@function()
@promoting(2)
def sub(a: Value, b: Value, alpha: Number = 1) -> Value:
    return a - _scaled(b, alpha)


@function()
def rsub(a: Scalable, b: Scalable, alpha: Number = 1) -> Value:
    return sub(b, a, alpha)


@function()
@promoting(2)
def mul(a: Value, b: Value) -> Value:
    return a * b


@function()
def div(a: Scalable, b: Scalable, rounding_mode: str | None = None) -> Value:
    if rounding_mode not in _DIVISIONS:
        raise Error(f"rounding_mode must be None, 'trunc' or 'floor', not {rounding_mode!r}.")
    return _DIVISIONS[rounding_mode](a, b)


@promoting(2, floating=True)
def _true_divide(a: Value, b: Value) -> Value:
    return a / b


@promoting(2)
def _trunc_divide(a: Value, b: Value) -> Value:
    return trunc(a / b)


def _wraps(rest: Value, b: Value) -> Value:
    """Whether a remainder towards zero has the other sign than the divisor."""
    return ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


@function()
@promoting(2)
def floor_divide(a: Value, b: Value) -> Value:
    rest = op.Mod(a, b)
    quotient = (a - rest) / b - _wraps(rest, b).cast(a.dtype)
    if a.dtype not in FLOATS:
        return quotient
    return op.Round(op.Where(op.Equal(b, 0), a / b, quotient))


_DIVISIONS = {None: _true_divide, "trunc": _trunc_divide, "floor": floor_divide}


@function()
@promoting(2)
def fmod(a: Value, b: Value) -> Value:
    return op.Mod(a, b)


@function()
@promoting(2)
def remainder(a: Value, b: Value) -> Value:
    rest = op.Mod(a, b)
    return op.Where(_wraps(rest, b), rest + b, rest)


@function()
def pow_(base: Scalable, exponent: Scalable) -> Value:
    is_plain = isinstance(base, Value) and base.dtype in FLOATS
    if is_plain and isinstance(exponent, (int, float)) and exponent in _COMMON_POWERS:
        return _COMMON_POWERS[exponent](base)
    return _power(base, exponent)


@promoting(2)
def _power(base: Value, exponent: Value) -> Value:
    if base.dtype in FLOATS:
        return op.Pow(base, exponent)
    # By squaring, since onnxruntime would round integers through float64.
    known = current_interpreter().known(exponent)
    bits = (
        np.iinfo(exponent.dtype).bits
        if known is None
        else int(abs(known).max(initial=1)).bit_length()
    )
    power, square, rest = constant(1, base.dtype), base, op.Abs(exponent)
    for _ in range(max(bits, 1)):
        power, square, rest = power * op.Where((rest & 1) > 0, square, 1), square * square, rest / 2
    return op.Where((exponent < 0) & ~op.Equal(op.Abs(base), 1), 0, power)


def _power_of_two(bits: Value) -> Value:
    return op.Gather((1 << np.arange(64)).astype(bits.dtype), bits.cast(INT64), axis=0)


@function("bitwise_left_shift", "__lshift__", "__ilshift__")
@promoting(2)
def shift_left(x: Value, bits: Value) -> Value:
    return op.Where(bits > 63, 0, x * _power_of_two(op.Min(bits, 63)))


@function("bitwise_right_shift", "__rshift__", "__irshift__")
@promoting(2)
def shift_right(x: Value, bits: Value) -> Value:
    wide, far = x.cast(INT64), bits > 62
    shifted = floor_divide(wide, _power_of_two(op.Min(bits, 62).cast(INT64)))
    return op.Where(far, -(wide < 0).cast(INT64), shifted)


def _plain(name: str, floating: bool = True) -> None:
    function(name.lower())(promoting(1, floating)(getattr(op, name)))


for _name in ("Sin", "Cos", "Tan", "Sinh", "Cosh", "Tanh"):
    _plain(_name)
    _plain(f"A{_name.lower()}")
for _name in ("Exp", "Log", "Sqrt", "Erf"):
    _plain(_name)
for _name in ("Neg", "Abs"):
    _plain(_name, floating=False)


@function("sign", "sgn")
@promoting(1)
def sign(x: Value) -> Value:
    return op.Sign(op.Where(op.IsNaN(x), 0, x) if x.dtype in FLOATS else x)


@function()
@promoting(1, floating=True)
def reciprocal(x: Value) -> Value:
    return 1 / x


@function()
@promoting(1, floating=True)
def rsqrt(x: Value) -> Value:
    return 1 / op.Sqrt(x)


_COMMON_POWERS: dict[float, Callable[..., Value]] = {
    2: promoting(1)(lambda x: x * x),
    3: promoting(1)(lambda x: x * x * x),
    0.5: promoting(1)(op.Sqrt),
    -0.5: rsqrt,
    -1: reciprocal,
}


@function()
@promoting(1, floating=True)
def exp2(x: Value) -> Value:
    return op.Pow(2, x)


@function()
@promoting(1, floating=True)
def expm1(x: Value) -> Value:
    """Kahan's correction keeps the digits that `exp(x) - 1` loses near zero."""
    power = op.Exp(x)
    plain = power - 1
    near_zero = op.Where(op.Equal(plain, 0), x, plain * x / op.Log(power))
    return with_gradient_of(op.Where(op.Abs(x) < 0.5, near_zero, plain), plain)


@function()
@promoting(1, floating=True)
def log1p(x: Value) -> Value:
    """Kahan's correction keeps the digits that `1 + x` loses near zero."""
    total = x + 1
    plain = op.Log(total)
    near_zero = op.Where(op.Equal(total, 1), x, plain * x / (total - 1))
    return with_gradient_of(op.Where(op.Abs(x) < 0.5, near_zero, plain), plain)


@function()
@promoting(1, floating=True)
def log2(x: Value) -> Value:
    """In double precision, so that a power of two gives a whole number."""
    return op.Log(x.cast(FLOAT64)) / math.log(2)


@function()
@promoting(1, floating=True)
def log10(x: Value) -> Value:
    return op.Log(x.cast(FLOAT64)) / math.log(10)


@function()
def floor(x: Value) -> Value:
    return op.Floor(x) if x.dtype in FLOATS else x


@function()
def ceil(x: Value) -> Value:
    return op.Ceil(x) if x.dtype in FLOATS else x


@function()
def trunc(x: Value) -> Value:
    return op.Where(x < 0, op.Ceil(x), op.Floor(x)) if x.dtype in FLOATS else x


@function()
def frac(x: Value) -> Value:
    return x - trunc(x)


@function()
@promoting(1)
def round_(x: Value, decimals: int = 0) -> Value:
    if x.dtype not in FLOATS:
        return x
    scale = 10.0 ** abs(decimals)
    return op.Round(x * scale) / scale if decimals >= 0 else op.Round(x / scale) * scale


@function()
@promoting(2)
def maximum(a: Value, b: Value) -> Value:
    return op.Max(a, b)


@function()
@promoting(2)
def minimum(a: Value, b: Value) -> Value:
    return op.Min(a, b)


@function()
@promoting(3)
def clamp(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    """Unlike `maximum`, gives the whole gradient to `x` where it equals a bound."""
    if low is not None and high is not None:  # PyTorch gives none to a low bound that equals high
        low = op.Where(op.Equal(low, high), op.StopGradient(low), low)
    if low is not None:
        x = op.Where((x < low) | ~op.Equal(low, low), low, x)
    if high is not None:
        x = op.Where((x > high) | ~op.Equal(high, high), high, x)
    return x


@function()
def clamp_min(x: Value, low: Scalable) -> Value:
    return clamp(x, low, None)


@function()
def clamp_max(x: Value, high: Scalable) -> Value:
    return clamp(x, None, high)


@function()
@promoting(3)
def lerp(start: Value, end: Value, weight: Value) -> Value:
    gap = end - start
    return op.Where(op.Abs(weight) < 0.5, start + weight * gap, end - gap * (1 - weight))


@function()
@promoting(3)
def addcmul(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    return x + _scaled(a, value) * b


@function()
@promoting(3, floating=True)
def addcdiv(x: Value, a: Value, b: Value, value: Number = 1) -> Value:
    return x + _scaled(a, value) / b


@function()
def nan_to_num(
    x: Value, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Value:
    if x.dtype not in FLOATS:
        return x
    largest = float(float_limits(x.dtype).max)
    y = op.Where(op.Equal(x, math.inf), largest if posinf is None else posinf, x)
    y = op.Where(op.Equal(x, -math.inf), -largest if neginf is None else neginf, y)
    return op.Where(op.IsNaN(x), nan or 0, y)
