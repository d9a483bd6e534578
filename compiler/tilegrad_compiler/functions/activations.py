"""Activations. A branch that is not taken gets a harmless input, or NaN would flow back."""

from __future__ import annotations

from tilegrad_compiler.core.dtypes import DType
from tilegrad_compiler.core.shapes import axis_of
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions.arithmetic import expm1, log1p
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.table import require


@function()
def relu(x: Value) -> Value:
    return op.Relu(x)


@function()
def gelu(x: Value, approximate: str = "none") -> Value:
    require(approximate in ("none", "tanh"), "approximate must be 'none' or 'tanh'.")
    return op.Gelu(x, approximate=approximate)


@function()
@promoting(1, floating=True)
def sigmoid(x: Value) -> Value:
    return op.Sigmoid(x)


@function()
@promoting(1, floating=True)
def silu(x: Value) -> Value:
    return x * op.Sigmoid(x)


@function()
@promoting(1)
def leaky_relu(x: Value, negative_slope: float = 0.01) -> Value:
    return op.Where(x > 0, x, x * negative_slope)


@function("_prelu_kernel")
@promoting(2)
def prelu(x: Value, weight: Value) -> Value:
    return op.Where(x > 0, x, x * weight)


@function()
@promoting(1)
def elu(x: Value, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Value:
    below = expm1(op.Where(x > 0, 0, x) * input_scale) * alpha
    return op.Where(x > 0, x, below) * scale


@function()
def celu(x: Value, alpha: float = 1) -> Value:
    return elu(x, alpha, 1, 1 / alpha)


@function()
@promoting(1)
def softplus(x: Value, beta: float = 1, threshold: float = 20) -> Value:
    linear = x * beta > threshold
    return op.Where(linear, x, log1p(op.Exp(op.Where(linear, 0, x * beta))) / beta)


@function()
@promoting(1)
def mish(x: Value) -> Value:
    return x * op.Tanh(softplus(x))


@promoting(1)
def log_sigmoid(x: Value) -> Value:
    negative = x < 0
    return op.Where(negative, x, 0) - log1p(op.Exp(op.Where(negative, x, -x)))


@function()
def log_sigmoid_forward(x: Value) -> tuple[Value, Value]:
    """The second result is what PyTorch's own gradient needs."""
    return log_sigmoid(x), op.Exp(op.Where(x < 0, x, -x))


@function()
@promoting(1)
def hardtanh(x: Value, min_val: float = -1, max_val: float = 1) -> Value:
    return op.Where(x <= min_val, min_val, op.Where(x >= max_val, max_val, x))


@function()
@promoting(1)
def hardsigmoid(x: Value) -> Value:
    return hardtanh(x + 3, 0, 6) / 6


@function()
@promoting(1)
def hardswish(x: Value) -> Value:
    return x * hardsigmoid(x)


@function()
@promoting(1)
def threshold(x: Value, threshold: float, value: float) -> Value:
    return op.Where(x <= threshold, value, x)


@function()
def glu(x: Value, dim: int = -1) -> Value:
    axis = axis_of(dim, x.ndim)
    half, odd = divmod(x.shape[axis], 2)
    require(not odd, "glu needs a dimension of even size.")
    return narrow(x, axis, 0, half) * sigmoid(narrow(x, axis, half, 2 * half))


def _along(name: str, x: Value, dim: int) -> Value:
    rows = x if x.ndim else x.reshape(1)
    result: Value = getattr(op, name)(rows, axis=axis_of(dim, x.ndim))
    return result.reshape(*x.shape)


@function("_softmax")
def softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return _along("Softmax", x, dim)


@function("_log_softmax")
def log_softmax(x: Value, dim: int, half_to_float: bool = False) -> Value:
    return _along("LogSoftmax", x, dim)


@function("_safe_softmax")
def safe_softmax(x: Value, dim: int, dtype: DType | None = None) -> Value:
    """Gives zeros for a row that is masked out whole."""
    x = x.cast(dtype or x.dtype)
    masked = all_masked(x, axis_of(dim, x.ndim))
    return op.Where(masked, 0, softmax(op.Where(masked, 0, x), dim))


def all_masked(scores: Value, axis: int) -> Value:
    open_places = (~op.Equal(scores, float("-inf"))).cast(scores.dtype)
    return op.Equal(open_places.sum((axis,) if scores.ndim else ()), 0)
