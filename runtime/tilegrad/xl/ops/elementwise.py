"""Operations that work element by element, with numpy's broadcasting."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial, reduce
from typing import Protocol

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check
from tilegrad.xl.nodes import compute, named, update
from tilegrad.xl.tensor import Operand, Tensor, of_one_dtype
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions import activations
from tilegrad_compiler.functions.registry import FUNCTIONS

__all__ = [
    "abs",
    "add",
    "add_",
    "cast",
    "ceil",
    "cos",
    "detach",
    "div",
    "equal",
    "exp",
    "floor",
    "gelu",
    "greater",
    "log",
    "logical_and",
    "logical_not",
    "logical_or",
    "maximum",
    "mul",
    "negate",
    "pow",
    "relu",
    "sign",
    "sin",
    "sqrt",
    "sub",
    "swish",
    "tanh",
    "where",
]


class _Unary(Protocol):
    def __call__(self, t: Tensor) -> Tensor: ...


class _Binary(Protocol):
    def __call__(self, lhs: Operand, rhs: Operand) -> Tensor: ...


def _unary(name: str, meaning: str, function: Callable[..., Value] | None = None) -> _Unary:
    """Without a function, the name means what it means in PyTorch."""

    def record(t: Tensor) -> Tensor:
        return compute(name, function or FUNCTIONS[name].body, t)

    return named(record, name, f"{meaning}, element by element.")


def _binary(name: str, meaning: str, function: Callable[..., Value] | None = None) -> _Binary:
    def record(lhs: Operand, rhs: Operand) -> Tensor:
        return compute(name, function or FUNCTIONS[name].body, *of_one_dtype(lhs, rhs))

    return named(record, name, f"{meaning}, element by element.")


abs = _unary("abs", "`|t|`")
ceil = _unary("ceil", "`t` rounded up")
cos = _unary("cos", "The cosine of radians")
detach = _unary("detach", "`t` without a gradient", op.StopGradient)
exp = _unary("exp", "`e ** t`")
floor = _unary("floor", "`t` rounded down")
gelu = _unary("gelu", "GELU in its tanh form", partial(activations.gelu, approximate="tanh"))
log = _unary("log", "The natural logarithm")
logical_not = _unary("logical_not", "Whether `t` is zero")
negate = _unary("negate", "`-t`", op.Neg)
relu = _unary("relu", "`max(t, 0)`")
sign = _unary("sign", "The sign, as -1, 0 or 1")
sin = _unary("sin", "The sine of radians")
sqrt = _unary("sqrt", "The square root")
swish = _unary("swish", "`t * sigmoid(t)`", activations.silu)
tanh = _unary("tanh", "The hyperbolic tangent")

add = _binary("add", "`lhs + rhs`", op.Add)
div = _binary("div", "`lhs / rhs`, which for integers rounds towards zero", op.Div)
equal = _binary("equal", "Whether the two are equal", op.Equal)
logical_and = _binary("logical_and", "Whether both are nonzero")
logical_or = _binary("logical_or", "Whether either is nonzero")
mul = _binary("mul", "`lhs * rhs`", op.Mul)
sub = _binary("sub", "`lhs - rhs`", op.Sub)


def add_(lhs: Tensor, rhs: Operand) -> Tensor:
    """Adds `rhs` to `lhs` in place."""
    return update("add", op.Add, *of_one_dtype(lhs, rhs))


def cast(t: Tensor, data_type: dtypes.dtype) -> Tensor:
    """Converts to another dtype. Floats become integers towards zero."""
    to = dtypes.numpy_type(dtypes.as_dtype(data_type))
    return compute("cast", lambda x: x.cast(to), t)


def greater(input: Operand, other: Operand) -> Tensor:
    """Whether `input > other`, element by element."""
    return compute("greater", op.Less, *of_one_dtype(other, input))


def maximum(*ts: Tensor) -> Tensor:
    """The largest of the tensors, element by element."""
    check(ts, "maximum needs at least one tensor.")
    return compute("maximum", lambda *xs: reduce(op.Max, xs), *of_one_dtype(*ts))


def pow(t: Tensor, e: Operand) -> Tensor:
    """Each element to the power `e`."""
    return compute("pow", FUNCTIONS["pow"].body, *of_one_dtype(t, e))


def where(condition: Tensor, lhs: Operand, rhs: Operand) -> Tensor:
    """`lhs` where `condition` holds, and `rhs` elsewhere."""
    return compute("where", op.Where, condition, *of_one_dtype(lhs, rhs))
