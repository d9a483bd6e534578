"""Operators that work element by element."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.registry import (
    Body,
    Number,
    Operand,
    function,
    operator,
)
from tilegrad_compiler.operators.table import require


def _publish(body: Body, names: str, meaning: str, inplace: bool) -> Body:
    """The first name is ATen's."""
    body.__name__, *other_names = names.split()
    body.__qualname__, body.__doc__ = body.__name__, f"{meaning}, element by element."
    return operator(*other_names, inplace=inplace)(body)


def _unary(names: str, meaning: str, inplace: bool = True) -> Callable[[Tensor], Tensor]:
    def body(input: Tensor) -> Tensor:
        return aten(body.__name__, input)

    return _publish(body, names, meaning, inplace)


def _binary(names: str, meaning: str, inplace: bool = True) -> Callable[[Tensor, Any], Tensor]:
    def body(input: Tensor, other: Operand) -> Tensor:
        return aten(body.__name__, input, other)

    return _publish(body, names, meaning, inplace)


abs = _unary("abs absolute", "`|input|`")
neg = _unary("neg negative", "`-input`")
sign = _unary("sign sgn", "The sign, as -1, 0 or 1")
floor = _unary("floor", "The largest whole number that is not above `input`")
ceil = _unary("ceil", "The smallest whole number that is not below `input`")
trunc = _unary("trunc", "`input` rounded towards zero")
frac = _unary("frac", "`input - trunc(input)`")
reciprocal = _unary("reciprocal", "`1 / input`")
sqrt = _unary("sqrt", "The square root")
rsqrt = _unary("rsqrt", "`1 / sqrt(input)`")
exp = _unary("exp", "`e ** input`")
exp2 = _unary("exp2", "`2 ** input`")
expm1 = _unary("expm1", "`exp(input) - 1`, precise near zero")
log = _unary("log", "The natural logarithm")
log2 = _unary("log2", "The logarithm to base 2")
log10 = _unary("log10", "The logarithm to base 10")
log1p = _unary("log1p", "`log(1 + input)`, precise near zero")
sin = _unary("sin", "The sine of radians")
cos = _unary("cos", "The cosine of radians")
tan = _unary("tan", "The tangent of radians")
asin = _unary("asin arcsin", "The inverse of `sin`")
acos = _unary("acos arccos", "The inverse of `cos`")
atan = _unary("atan arctan", "The inverse of `tan`")
sinh = _unary("sinh", "The hyperbolic sine")
cosh = _unary("cosh", "The hyperbolic cosine")
tanh = _unary("tanh", "The hyperbolic tangent")
asinh = _unary("asinh", "The inverse of `sinh`")
acosh = _unary("acosh", "The inverse of `cosh`")
atanh = _unary("atanh", "The inverse of `tanh`")
erf = _unary("erf", "Gauss's error function")
erfc = _unary("erfc", "`1 - erf(input)`, precise in the tail")
erfinv = _unary("erfinv", "The inverse of `erf`")
lgamma = _unary("lgamma", "The logarithm of the gamma function's magnitude")
digamma = _unary("digamma", "The derivative of `lgamma`")
sigmoid = _unary("sigmoid", "`1 / (1 + exp(-input))`")
relu = _unary("relu", "`max(input, 0)`")
logical_not = _unary("logical_not", "Whether `input` is zero")
bitwise_not = _unary("bitwise_not", "`~input`")
isnan = _unary("isnan", "Whether `input` is NaN", inplace=False)
isinf = _unary("isinf", "Whether `input` is infinite", inplace=False)

mul = _binary("mul multiply", "`input * other`")
floor_divide = _binary("floor_divide", "`input / other` rounded down")
fmod = _binary("fmod", "What a division leaves, with the sign of `input`")
remainder = _binary("remainder", "What a division leaves, with the sign of `other`")
atan2 = _binary("atan2 arctan2", "The angle of the point `(other, input)`")
hypot = _binary("hypot", "`sqrt(input**2 + other**2)`")
xlogy = _binary("xlogy", "`input * log(other)`, which is 0 where `input` is")
logaddexp = _binary("logaddexp", "`log(exp(input) + exp(other))`, without overflow", inplace=False)
maximum = _binary("maximum", "The larger of the two, or NaN if either is", inplace=False)
minimum = _binary("minimum", "The smaller of the two, or NaN if either is", inplace=False)
eq = _binary("eq", "`input == other`")
ne = _binary("ne not_equal", "`input != other`")
lt = _binary("lt less", "`input < other`")
le = _binary("le less_equal", "`input <= other`")
gt = _binary("gt greater", "`input > other`")
ge = _binary("ge greater_equal", "`input >= other`")
logical_and = _binary("logical_and", "Whether both are nonzero")
logical_or = _binary("logical_or", "Whether either is nonzero")
logical_xor = _binary("logical_xor", "Whether exactly one is nonzero")
bitwise_and = _binary("bitwise_and", "`input & other`")
bitwise_or = _binary("bitwise_or", "`input | other`")
bitwise_xor = _binary("bitwise_xor", "`input ^ other`")
bitwise_left_shift = _binary("bitwise_left_shift", "`input << other`")
bitwise_right_shift = _binary("bitwise_right_shift", "`input >> other`")


@operator(inplace=True)
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    return aten("add", input, other, alpha)


@operator("subtract", inplace=True)
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    return aten("sub", input, other, alpha)


@operator("divide", inplace=True)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, which `rounding_mode` may round by "floor" or "trunc"."""
    return aten("div", input, other, rounding_mode)


@operator(inplace=True)
def true_divide(input: Operand, other: Operand) -> Tensor:
    """`input / other`, as floats even for integers."""
    return div(input, other)


@operator(inplace=True)
def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    if isinstance(input, Tensor) and isinstance(exponent, int) and exponent < 0:
        require(input.is_floating_point(), "Integers to negative integer powers are not allowed.")
    return aten("pow", input, exponent)


@operator(inplace=True)
def square(input: Tensor) -> Tensor:
    """`input ** 2`."""
    return pow(input, 2)


@operator(inplace=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """The nearest number with that many decimals. A tie goes to the even one."""
    return aten("round", input, decimals)


@operator("clip", inplace=True)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits each element to the range from `min` to `max`."""
    require(min is not None or max is not None, "clamp needs at least one of min and max.")
    return aten("clamp", input, min, max)


@operator(inplace=True)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raises each element to at least `min`."""
    return aten("clamp_min", input, min)


@operator(inplace=True)
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lowers each element to at most `max`."""
    return aten("clamp_max", input, max)


@operator(inplace=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`."""
    return aten("lerp", input, end, weight)


@operator(inplace=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return aten("addcmul", input, tensor1, tensor2, value)


@operator(inplace=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return aten("addcdiv", input, tensor1, tensor2, value)


@operator(inplace=True)
def nan_to_num(
    input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities, the latter by default with the type's limits."""
    return aten("nan_to_num", input, nan, posinf, neginf)


@operator(inplace=True)
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`. With `eps`, the input is first kept that far from 0 and 1."""
    return aten("logit", input, eps)


@operator()
def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return ~(isnan(input) | isinf(input))


@operator()
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether `|input - other| <= atol + rtol * |other|`, element by element."""
    require(input.dtype is other.dtype, f"{input.dtype} did not match {other.dtype}")
    gap = abs(input - other)
    close = (input == other) | (isfinite(gap) & (gap <= atol + rtol * abs(other)))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


@operator()
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@operator()
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the two have the same shape and elements."""
    return input.shape == other.shape and bool((input == other).all())


@function()
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    """`input` where `condition` holds and `other` elsewhere. Alone, the indices where it holds."""
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return aten("where", condition, input, other)


def _where(self: Tensor, condition: Tensor, other: Operand) -> Any:
    """This tensor's elements where `condition` holds, and those of `other` elsewhere."""
    return where(condition, self, other)


Tensor.where = _where  # type: ignore[attr-defined]
