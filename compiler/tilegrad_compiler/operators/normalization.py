"""Normalization over a choice of axes, which makes it a batch, layer, group or instance norm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilegrad_compiler.autodiff.walk import sum_to
from tilegrad_compiler.core.values import Thunks, Value, apply, op
from tilegrad_compiler.operators.reductions import centered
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
    offsets, mean = centered(x, axes)
    variance = (offsets * offsets).mean(axes)
    reciprocal = 1 / op.Sqrt(variance + epsilon)
    return mean, variance, reciprocal, offsets * reciprocal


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
    of_x, of_scale, of_bias = apply("NormBackward", dy, x, scale, axes=axes, epsilon=epsilon)
    return lambda: of_x, lambda: of_scale, lambda: of_bias if bias.shape == scale.shape else dy


@composite("NormBackward")
def _norm_backward(g: Value, x: Value, scale: Value, **attributes: Any) -> Sequence[Value]:
    """The gradients of the input, the scale and a bias like it, which one kernel gives together."""
    of_scale = g * op.Normalization(x, 1, 0, **attributes)
    of_x = op.NormalizationGrad(g, x, scale, **attributes)
    return of_x, sum_to(of_scale, scale, "Normalization"), sum_to(g, scale, "Normalization")


@composite("NormalizationGrad", infer=same_type)
def _normalization_grad(g: Value, x: Value, scale: Value, *, axes: Axes, epsilon: float) -> Value:
    _, _, reciprocal, normalized = _statistics(x, axes, epsilon)
    g = g * scale
    return (g - g.mean(axes) - normalized * (g * normalized).mean(axes)) * reciprocal
