"""Operators that work element by element, with broadcasting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import BOOL, DType, NDArray
from tilegrad_compiler.core.shapes import broadcast
from tilegrad_compiler.core.values import Thunks, Value, no_gradient, op, zeros_like
from tilegrad_compiler.operators.table import (
    composite,
    expansion,
    gradient,
    require,
    require_one_dtype,
    same_type,
    standard,
)


def _broadcast_type(*inputs: Value, **_: Any) -> Value:
    require_one_dtype(*inputs)
    return Value(broadcast(*(x.shape for x in inputs)), inputs[0].dtype)


def _predicate_type(*inputs: Value) -> Value:
    return Value(_broadcast_type(*inputs).shape, BOOL)


def _unary(
    name: str, kernel: Callable[..., Any], rule: Callable[[Value, Value, Value], Value]
) -> None:
    standard(name, same_type, kernel, gradient=lambda g, y, x: [lambda: rule(g, y, x)])


def _erf(x: NDArray) -> NDArray:
    return np.asarray(np.frompyfunc(math.erf, 1, 1)(x), x.dtype)


_unary("Identity", lambda x: x, lambda g, y, x: g)
_unary("Neg", np.negative, lambda g, y, x: -g)
_unary("Abs", np.abs, lambda g, y, x: g * op.Sign(x))
_unary("Exp", np.exp, lambda g, y, x: g * y)
_unary("Log", np.log, lambda g, y, x: g / x)
_unary("Sqrt", np.sqrt, lambda g, y, x: g / (y * 2))
_unary("Sin", np.sin, lambda g, y, x: g * op.Cos(x))
_unary("Cos", np.cos, lambda g, y, x: -g * op.Sin(x))
_unary("Tan", np.tan, lambda g, y, x: g * (1 + y * y))
_unary("Asin", np.arcsin, lambda g, y, x: g / op.Sqrt(1 - x * x))
_unary("Acos", np.arccos, lambda g, y, x: -g / op.Sqrt(1 - x * x))
_unary("Atan", np.arctan, lambda g, y, x: g / (1 + x * x))
_unary("Sinh", np.sinh, lambda g, y, x: g * op.Cosh(x))
_unary("Cosh", np.cosh, lambda g, y, x: g * op.Sinh(x))
_unary("Tanh", np.tanh, lambda g, y, x: g * (1 - y * y))
_unary("Asinh", np.arcsinh, lambda g, y, x: g / op.Sqrt(x * x + 1))
_unary("Acosh", np.arccosh, lambda g, y, x: g / op.Sqrt(x * x - 1))
_unary("Atanh", np.arctanh, lambda g, y, x: g / (1 - x * x))
_unary("Erf", _erf, lambda g, y, x: g * op.Exp(-x * x) * (2 / math.sqrt(math.pi)))
_unary("Sigmoid", lambda x: 1 / (1 + np.exp(-x)), lambda g, y, x: g * (1 - y) * y)
_unary("Relu", lambda x: np.maximum(x, 0), lambda g, y, x: op.ReluGrad(g, y))
# Zero rather than no gradient: a weight behind one of these still decays, as in PyTorch.
_unary("Sign", np.sign, lambda g, y, x: zeros_like(g))
_unary("Floor", np.floor, lambda g, y, x: zeros_like(g))
_unary("Ceil", np.ceil, lambda g, y, x: zeros_like(g))
_unary("Round", np.rint, lambda g, y, x: zeros_like(g))

for _name, _kernel in [
    ("Not", np.logical_not),
    ("BitwiseNot", np.invert),
    ("And", np.logical_and),
    ("Or", np.logical_or),
    ("Xor", np.logical_xor),
    ("BitwiseAnd", np.bitwise_and),
    ("BitwiseOr", np.bitwise_or),
    ("BitwiseXor", np.bitwise_xor),
]:
    standard(_name, _broadcast_type, _kernel, gradient=no_gradient)

for _name, _predicate in [
    ("Equal", np.equal),
    ("Less", np.less),
    ("LessOrEqual", np.less_equal),
    ("IsNaN", np.isnan),
    ("IsInf", np.isinf),
]:
    standard(_name, _predicate_type, _predicate, gradient=no_gradient)


@expansion("Sigmoid")
def _sigmoid(x: Value) -> Value:
    return 1 / (1 + op.Exp(-x))


expansion("Relu")(lambda x: op.Max(x, 0))


@composite("ReluGrad", infer=same_type)
def _relu_grad(g: Value, y: Value) -> Value:
    return op.Where(y <= 0, 0, g)


_GELU_SCALE, _GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


def _gelu_tanh(x: Value) -> Value:
    return op.Tanh((x + x * x * x * _GELU_CUBIC) * _GELU_SCALE)


def _normal_cdf(x: Value) -> Value:
    return (op.Erf(x * math.sqrt(0.5)) + 1) * 0.5


@composite("Gelu", infer=same_type)
def _gelu(x: Value, *, approximate: str) -> Value:
    return x * ((_gelu_tanh(x) + 1) * 0.5 if approximate == "tanh" else _normal_cdf(x))


@gradient("Gelu")
def _gelu_gradient(g: Value, y: Value, x: Value, *, approximate: str) -> Thunks:
    return [lambda: op.GeluGrad(g, x, approximate=approximate)]


@composite("GeluGrad", infer=same_type)
def _gelu_grad(g: Value, x: Value, *, approximate: str) -> Value:
    if approximate == "tanh":
        tanh = _gelu_tanh(x)
        slope = (1 - tanh * tanh) * (x * x * (3 * _GELU_CUBIC) + 1) * _GELU_SCALE
        return g * (tanh + 1 + x * slope) * 0.5
    return g * (_normal_cdf(x) + x * op.Exp(x * x * -0.5) * (0.5 * _GELU_SCALE))


@standard("Add", _broadcast_type, np.add)
def _add(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return lambda: g, lambda: g


@standard("Sub", _broadcast_type, np.subtract)
def _sub(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return lambda: g, lambda: -g


@standard("Mul", _broadcast_type, np.multiply)
def _mul(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return lambda: g * b, lambda: g * a


def _divide(a: NDArray, b: NDArray) -> Any:
    """ONNX divides integers towards zero."""
    return a / b if a.dtype.kind == "f" else (a - _remainder(a, b)) // b


def _remainder(a: NDArray, b: NDArray) -> Any:
    require(a.dtype.kind == "f" or b.all(), "ZeroDivisionError: integer division by zero.")
    return np.fmod(a, b)


@standard("Div", _broadcast_type, _divide)
def _div(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return lambda: g / b, lambda: -g * (a / b / b)


@standard("Mod", _broadcast_type, _remainder, fixed_attributes={"fmod": 1})
def _mod(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return lambda: g, lambda: -g * op.Round((a - op.Mod(a, b)) / b)


@standard("Pow", _broadcast_type, np.power)
def _pow(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    def of_base() -> Value:
        return g * b * op.Pow(op.Where(op.Equal(a, 0) & op.Equal(b, 0), 1, a), b - 1)

    def of_exponent() -> Value:
        return g * y * op.Log(op.Where(op.Equal(a, 0) & (b >= 0), 1, a))

    return of_base, of_exponent


def _share(g: Value, tied: Value, lost: Value) -> Value:
    return op.Where(lost, 0, op.Where(tied, g * 0.5, g))


@standard("Max", _broadcast_type, np.maximum)
def _max(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return lambda: _share(g, op.Equal(a, b), a < b), lambda: _share(g, op.Equal(a, b), b < a)


@standard("Min", _broadcast_type, np.minimum)
def _min(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return _max(g, y, b, a)


def _where_type(condition: Value, a: Value, b: Value) -> Value:
    require(condition.dtype == BOOL, "the condition must be boolean.")
    return Value(broadcast(condition.shape, _broadcast_type(a, b).shape), a.dtype)


@standard("Where", _where_type, np.where)
def _where(g: Value, y: Value, condition: Value, a: Value, b: Value) -> Thunks:
    return None, lambda: op.Where(condition, g, 0), lambda: op.Where(condition, 0, g)


@standard("Cast", lambda x, to: Value(x.shape, to), lambda x, to: x.astype(to))
def _cast(g: Value, y: Value, x: Value, *, to: DType) -> Thunks:
    return [lambda: g.cast(x.dtype)]
