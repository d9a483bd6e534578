"""Operators that work element by element, and Python's symbols for them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.registry import (
    Number,
    Operand,
    function,
    in_place_form,
    method,
    operator,
)
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.table import require


def _unary(name: str, *other_names: str, inplace: bool = True) -> Callable[[Tensor], Tensor]:
    def body(input: Tensor) -> Tensor:
        return aten(name, input)

    body.__name__ = body.__qualname__ = name
    return operator(*other_names, inplace=inplace)(body)


def _binary(name: str, *other_names: str, inplace: bool = True) -> Callable[[Tensor, Any], Tensor]:
    def body(input: Tensor, other: Operand) -> Tensor:
        return aten(name, input, other)

    body.__name__ = body.__qualname__ = name
    return operator(*other_names, inplace=inplace)(body)


abs, neg, sign = _unary("abs", "absolute"), _unary("neg", "negative"), _unary("sign", "sgn")
floor, ceil, trunc, frac = map(_unary, ("floor", "ceil", "trunc", "frac"))
reciprocal, sqrt, rsqrt = map(_unary, ("reciprocal", "sqrt", "rsqrt"))
exp, exp2, expm1 = map(_unary, ("exp", "exp2", "expm1"))
log, log2, log10, log1p = map(_unary, ("log", "log2", "log10", "log1p"))
sin, cos, tan, sinh, cosh, tanh = map(_unary, ("sin", "cos", "tan", "sinh", "cosh", "tanh"))
asin, acos, atan = _unary("asin", "arcsin"), _unary("acos", "arccos"), _unary("atan", "arctan")
asinh, acosh, atanh = map(_unary, ("asinh", "acosh", "atanh"))
erf, erfc, erfinv, lgamma, digamma = map(_unary, ("erf", "erfc", "erfinv", "lgamma", "digamma"))
sigmoid, relu = map(_unary, ("sigmoid", "relu"))
logical_not, bitwise_not = map(_unary, ("logical_not", "bitwise_not"))
isnan, isinf = _unary("isnan", inplace=False), _unary("isinf", inplace=False)

mul, atan2 = _binary("mul", "multiply"), _binary("atan2", "arctan2")
floor_divide, fmod, remainder = map(_binary, ("floor_divide", "fmod", "remainder"))
maximum, minimum = _binary("maximum", inplace=False), _binary("minimum", inplace=False)
eq, ne, lt, le, gt, ge = map(_binary, ("eq", "ne", "lt", "le", "gt", "ge"))
logical_and, logical_or, logical_xor = map(_binary, ("logical_and", "logical_or", "logical_xor"))
bitwise_and, bitwise_or, bitwise_xor = map(_binary, ("bitwise_and", "bitwise_or", "bitwise_xor"))


@operator(inplace=True)
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return aten("add", input, other, alpha)


@operator("subtract", inplace=True)
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    return aten("sub", input, other, alpha)


@operator("divide", inplace=True)
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    return aten("div", input, other, rounding_mode)


@operator(inplace=True)
def true_divide(input: Operand, other: Operand) -> Tensor:
    return div(input, other)


@operator(inplace=True)
def pow(input: Operand, exponent: Operand) -> Tensor:
    if isinstance(input, Tensor) and isinstance(exponent, int) and exponent < 0:
        require(input.is_floating_point(), "Integers to negative integer powers are not allowed.")
    return aten("pow", input, exponent)


@operator(inplace=True)
def square(input: Tensor) -> Tensor:
    return pow(input, 2)


@operator(inplace=True)
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    return aten("round", input, decimals)


@operator("clip", inplace=True)
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    require(min is not None or max is not None, "clamp needs at least one of min and max.")
    return aten("clamp", input, min, max)


@operator(inplace=True)
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    return aten("clamp_min", input, min)


@operator(inplace=True)
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    return aten("clamp_max", input, max)


@operator(inplace=True)
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    return aten("lerp", input, end, weight)


@operator(inplace=True)
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return aten("addcmul", input, tensor1, tensor2, value)


@operator(inplace=True)
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    return aten("addcdiv", input, tensor1, tensor2, value)


@operator(inplace=True)
def nan_to_num(
    input: Tensor, nan: float = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    return aten("nan_to_num", input, nan, posinf, neginf)


@operator()
def isfinite(input: Tensor) -> Tensor:
    return ~(isnan(input) | isinf(input))


@operator()
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    require(input.dtype is other.dtype, f"{input.dtype} did not match {other.dtype}")
    gap = abs(input - other)
    close = (input == other) | (isfinite(gap) & (gap <= atol + rtol * abs(other)))
    return close | (isnan(input) & isnan(other)) if equal_nan else close


@operator()
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@operator()
def equal(input: Tensor, other: Tensor) -> bool:
    return input.shape == other.shape and bool((input == other).all())


@function()
def where(condition: Tensor, input: Operand | None = None, other: Operand | None = None) -> Any:
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return aten("where", condition, input, other)


Tensor.where = lambda self, condition, other: where(condition, self, other)  # type: ignore


@method()
def __contains__(self: Tensor, element: Operand) -> bool:
    return bool((self == element).any())


@method()
def __bool__(self: Tensor) -> bool:
    if self.numel() != 1:
        raise Error(f"Boolean value of Tensor with {self.numel()} values is ambiguous")
    return mode().truth(self)


_OPERANDS = (Tensor, int, float, np.generic, np.ndarray)


def _symbol(name: str, body: Callable[..., Tensor], swapped: bool = False) -> None:
    def apply(self: Tensor, other: Any) -> Any:
        if not isinstance(other, _OPERANDS):
            return NotImplemented
        return body(other, self) if swapped else body(self, other)

    setattr(Tensor, f"__{name}__", apply)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return aten("matmul", a, b)


_ARITHMETIC: dict[str, Callable[..., Tensor]] = {
    "add": add,
    "sub": sub,
    "mul": mul,
    "truediv": div,
    "floordiv": floor_divide,
    "mod": remainder,
    "pow": pow,
    "and": bitwise_and,
    "or": bitwise_or,
    "xor": bitwise_xor,
}
for _name, _body in _ARITHMETIC.items():
    _symbol(_name, _body)
    _symbol(f"r{_name}", _body, swapped=_body not in (add, mul))
    _symbol(f"i{_name}", in_place_form(_body))
for _comparison in (eq, ne, lt, le, gt, ge):
    _symbol(_comparison.__name__, _comparison)
_symbol("matmul", _matmul)
_symbol("rmatmul", _matmul, swapped=True)
for _name, _body in {"neg": neg, "abs": abs, "invert": bitwise_not, "pos": lambda x: x}.items():
    setattr(Tensor, f"__{_name}__", _body)
