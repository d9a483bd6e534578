"""Operations that work element by element, with numpy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Protocol

from tilegrad.xl import dtypes
from tilegrad.xl.nodes import compute, update
from tilegrad.xl.tensor import Operand, Tensor, of_one_dtype
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions import activations
from tilegrad_compiler.functions.registry import FUNCTIONS


class _Unary(Protocol):
    def __call__(self, t: Tensor) -> Tensor: ...


class _Binary(Protocol):
    def __call__(self, lhs: Operand, rhs: Operand) -> Tensor: ...


def _unary(name: str, function: Callable[..., Value] | None = None) -> _Unary:
    """Without a function, the name means what it means in PyTorch."""
    return lambda t: compute(name, function or FUNCTIONS[name].body, t)


def _binary(name: str, function: Callable[..., Value] | None = None) -> _Binary:
    return lambda lhs, rhs: compute(name, function or FUNCTIONS[name].body, *of_one_dtype(lhs, rhs))


abs = _unary("abs")
ceil = _unary("ceil")
cos = _unary("cos")
detach = _unary("detach", op.StopGradient)
exp = _unary("exp")
floor = _unary("floor")
gelu = _unary("gelu", partial(activations.gelu, approximate="tanh"))
log = _unary("log")
logical_not = _unary("logical_not")
negate = _unary("negate", op.Neg)
relu = _unary("relu")
sign = _unary("sign")
sin = _unary("sin")
sqrt = _unary("sqrt")
swish = _unary("swish", activations.silu)
tanh = _unary("tanh")

add = _binary("add", op.Add)
div = _binary("div", op.Div)  # integers divide towards zero
equal = _binary("equal", op.Equal)
logical_and = _binary("logical_and")
logical_or = _binary("logical_or")
mul = _binary("mul", op.Mul)
sub = _binary("sub", op.Sub)


def add_(lhs: Tensor, rhs: Operand) -> Tensor:
    return update("add", op.Add, *of_one_dtype(lhs, rhs))


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    to = dtypes.numpy_type(dtypes.as_dtype(data_type))
    return compute("cast", lambda x: x.cast(to), t)


def greater(input: Operand, other: Operand) -> Tensor:
    return compute("greater", op.Less, *of_one_dtype(other, input))


def maximum(*ts: Tensor) -> Tensor:
    return compute("maximum", lambda *xs: reduce(op.Max, xs), *of_one_dtype(*ts))


def where(condition: Tensor, lhs: Operand, rhs: Operand) -> Tensor:
    return compute("where", op.Where, condition, *of_one_dtype(lhs, rhs))
