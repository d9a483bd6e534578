"""Fills weights in place, under the names of `torch.nn.init`."""

from __future__ import annotations

import math

from tilegrad.eager._core.context import no_grad
from tilegrad.eager._core.generator import Generator
from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.errors import InvalidValueError

__all__ = [
    "calculate_gain",
    "constant_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_GAINS = {"linear": 1, "sigmoid": 1, "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}
_GAINS |= {f"conv{kind}{rank}d": 1 for kind in ("", "_transpose") for rank in (1, 2, 3)}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's spread that makes up for this activation."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise InvalidValueError(f"Unsupported nonlinearity {nonlinearity}")
    return _GAINS[nonlinearity]


def constant_(tensor: Tensor, val: float) -> Tensor:
    """Fills with one value."""
    with no_grad():
        return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fills with zeros."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fills with ones."""
    return constant_(tensor, 1)


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fills with uniform numbers from `a` to `b`."""
    with no_grad():
        return tensor.uniform_(a, b, generator=generator)


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Fills with normal numbers."""
    with no_grad():
        return tensor.normal_(mean, std, generator=generator)


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Fills with normal numbers between `a` and `b`, by inverting the distribution function."""
    scale = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / scale) for bound in (a, b))
    with no_grad():
        # The ends are left out, because they are infinite if the bounds are far away.
        draws = uniform_(tensor.double(), low, high, generator).clamp(2**-24 - 1, 1 - 2**-24)
        return tensor.copy_((draws.erfinv() * scale + mean).clamp(a, b))


def _fans(weight: Tensor) -> dict[str, int]:
    if weight.ndim < 2:
        raise InvalidValueError("Fan in and fan out need a tensor with at least 2 dimensions")
    taps = math.prod(weight.shape[2:])
    return {"fan_in": weight.shape[1] * taps, "fan_out": weight.shape[0] * taps}


def _xavier(weight: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(weight).values()))


def _kaiming(weight: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    if mode not in (fans := _fans(weight)):
        raise InvalidValueError(f"mode must be 'fan_in' or 'fan_out', not {mode!r}")
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fans[mode], 1))


def _uniform_with(tensor: Tensor, std: float, generator: Generator | None) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std, generator)


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform numbers with the variance `2 * gain**2 / (fan_in + fan_out)`."""
    return _uniform_with(tensor, _xavier(tensor, gain), generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal numbers with the variance `2 * gain**2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0, _xavier(tensor, gain), generator)


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform numbers with the variance `gain**2 / fan`. `a` is a leaky ReLU's slope."""
    return _uniform_with(tensor, _kaiming(tensor, a, mode, nonlinearity), generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal numbers with the variance `gain**2 / fan`. `a` is a leaky ReLU's slope."""
    return normal_(tensor, 0, _kaiming(tensor, a, mode, nonlinearity), generator)
