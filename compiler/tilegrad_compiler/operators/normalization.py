"""Normalization over a choice of axes, which makes it a batch, layer, group or instance norm."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.values import Thunks, Value, op
from tilegrad_compiler.operators.table import composite, gradient, same_type

Axes = tuple[int, ...]


@composite("Normalization")
def _normalization(
    x: Value, scale: Value, bias: Value, *, axes: Axes, epsilon: float
) -> Sequence[Value]:
    """The result, then the mean and the biased variance, which carry no gradient."""
    mean, variance, _, normalized = _statistics(x, axes, epsilon)
    return normalized * scale + bias, mean, variance


def _statistics(x: Value, axes: Axes, epsilon: float) -> tuple[Value, Value, Value, Value]:
    mean = x.mean(axes)
    centered = x - mean
    variance = (centered * centered).mean(axes)
    reciprocal = 1 / op.Sqrt(variance + epsilon)
    return mean, variance, reciprocal, centered * reciprocal


@gradient("Normalization")
def _normalization_gradient(
    g: Sequence[Value | None],
    y: Sequence[Value],
    x: Value,
    scale: Value,
    bias: Value,
    *,
    axes: Axes,
    epsilon: float,
) -> Thunks:
    if (dy := g[0]) is None:
        return ()
    return (
        lambda: op.NormalizationGrad(dy, x, scale, axes=axes, epsilon=epsilon),
        lambda: dy * op.Normalization(x, 1, 0, axes=axes, epsilon=epsilon),
        lambda: dy,
    )


@composite("NormalizationGrad", infer=same_type)
def _normalization_grad(g: Value, x: Value, scale: Value, *, axes: Axes, epsilon: float) -> Value:
    _, _, reciprocal, normalized = _statistics(x, axes, epsilon)
    g = g * scale
    return (g - g.mean(axes) - normalized * (g * normalized).mean(axes)) * reciprocal
