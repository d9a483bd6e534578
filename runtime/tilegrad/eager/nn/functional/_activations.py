"""Activation functions and dropout."""

from __future__ import annotations

from typing import Any

from tilegrad.eager._core.dispatch import aten, in_place
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.pointwise import sigmoid, tanh
from tilegrad_compiler.errors import InvalidValueError
from tilegrad_compiler.operators.table import require

__all__ = [
    "celu",
    "dropout",
    "dropout1d",
    "dropout2d",
    "dropout3d",
    "elu",
    "gelu",
    "glu",
    "hardsigmoid",
    "hardswish",
    "hardtanh",
    "leaky_relu",
    "log_softmax",
    "logsigmoid",
    "mish",
    "prelu",
    "relu",
    "relu6",
    "selu",
    "sigmoid",
    "silu",
    "softmax",
    "softplus",
    "tanh",
    "threshold",
]


def _apply(name: str, x: Tensor, inplace: bool, *args: Any) -> Tensor:
    return in_place(lambda old: aten(name, old, *args), x) if inplace else aten(name, x, *args)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(input, 0)`."""
    return _apply("relu", input, inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`input`, limited to the range from 0 to 6."""
    return hardtanh(input, 0, 6, inplace)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """Multiplies negative elements by `negative_slope`."""
    return _apply("leaky_relu", input, inplace, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """Multiplies negative elements by `weight`, which has one slope, or one for each channel."""
    shape = (-1, *[1] * (input.ndim - 2)) if input.ndim > 1 else ()
    return aten("_prelu_kernel", input, weight.reshape(shape))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Turns negative elements into `alpha * (exp(input) - 1)`."""
    return _apply("elu", input, inplace, alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """A scaled `elu`, as in Klambauer and others, "Self-Normalizing Neural Networks"."""
    return _apply("elu", input, inplace, 1.6732632423543772, 1.0507009873554805)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """Turns negative elements into `alpha * (exp(input / alpha) - 1)`."""
    return _apply("celu", input, inplace, alpha)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`input` times the normal distribution function of it. `approximate` may be "tanh"."""
    return aten("gelu", input, approximate)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * sigmoid(input)`."""
    return _apply("silu", input, inplace)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * tanh(softplus(input))`."""
    return _apply("mish", input, inplace)


def logsigmoid(input: Tensor) -> Tensor:
    """The logarithm of `sigmoid`, without overflow."""
    return aten("log_sigmoid_forward", input)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`input`, limited to the range from `min_val` to `max_val`."""
    return _apply("hardtanh", input, inplace, min_val, max_val)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(input + 3) / 6`."""
    return _apply("hardsigmoid", input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`input * hardsigmoid(input)`."""
    return _apply("hardswish", input, inplace)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * input)) / beta`, or `input` where `beta * input > threshold`."""
    return aten("softplus", input, beta, threshold)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """Replaces the elements that are not above `threshold` with `value`."""
    return _apply("threshold", input, inplace, threshold, value)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half along `dim`, times the sigmoid of the second."""
    return aten("glu", input, dim)


def _softmax_dim(x: Tensor, dim: int | None) -> int:
    return int(x.ndim not in (0, 1, 3)) if dim is None else dim


def softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """`exp(input)`, scaled to add up to 1 along `dim`."""
    return input.softmax(_softmax_dim(input, dim), dtype)


def log_softmax(input: Tensor, dim: int | None = None, *, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return input.log_softmax(_softmax_dim(input, dim), dtype)


def _drops(p: float, training: bool) -> bool:
    if not 0 <= p <= 1:
        raise InvalidValueError(f"dropout probability has to be between 0 and 1, but got {p}")
    return training and p > 0


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In training, zeroes each element with probability `p`, and scales up the rest."""
    return _apply("dropout", input, inplace, p, True) if _drops(p, training) else input


def _drop_channels(x: Tensor, leading: int, p: float, training: bool, inplace: bool) -> Tensor:
    if not _drops(p, training):
        return x
    require(x.ndim >= 2, "Dropping channels needs at least 2 dimensions.")
    kept = dropout(x.new_ones(*x.shape[:leading], *[1] * (x.ndim - leading)), p)
    return x.mul_(kept) if inplace else x * kept


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """A `dropout` of whole channels of sequences."""
    return _drop_channels(input, 1 + (input.ndim == 3), p, training, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """A `dropout` of whole channels of images."""
    return _drop_channels(input, 2, p, training, inplace)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """A `dropout` of whole channels of volumes."""
    return _drop_channels(input, 1 + (input.ndim == 5), p, training, inplace)
