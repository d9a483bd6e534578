"""Batch, layer, group and root-mean-square normalization."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilegrad_compiler.core.dtypes import float_limits, widened
from tilegrad_compiler.core.shapes import Dim, Shape, agree, numel
from tilegrad_compiler.core.values import Value, apply, constant, op
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.reductions import centered
from tilegrad_compiler.operators.table import require


def _factor(given: Value | None, default: int, shape: Shape, x: Value) -> Value:
    dtype = widened(x.dtype)
    return constant(default, dtype) if given is None else given.cast(dtype).reshape(*shape)


def _normalize(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    shape: Shape,
    axes: Sequence[int],
    eps: float,
) -> tuple[Value, Value, Value]:
    """The result, mean and variance, with `weight` and `bias` taking `shape` to broadcast."""
    affine = _factor(weight, 1, shape, x), _factor(bias, 0, shape, x)
    wide = x.cast(widened(x.dtype))
    y, mean, variance = apply("Normalization", wide, *affine, axes=tuple(axes), epsilon=float(eps))
    return y.cast(x.dtype), op.StopGradient(mean), op.StopGradient(variance)


@function()
def native_layer_norm(
    x: Value, normalized_shape: Sequence[Dim], weight: Value | None, bias: Value | None, eps: float
) -> Sequence[Value]:
    shape = tuple(normalized_shape)
    require(agree(x.shape[-len(shape) :], shape), f"The input {x} does not end in {list(shape)}.")
    y, mean, variance = _normalize(x, weight, bias, shape, range(x.ndim - len(shape), x.ndim), eps)
    return y, mean, 1 / op.Sqrt(variance + eps)


@function()
def native_group_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    batch: Dim,
    channels: Dim,
    plane: Dim,
    groups: int,
    eps: float,
) -> Sequence[Value]:
    shape = (groups, channels // groups, 1)
    grouped = x.reshape(x.shape[0], *shape[:2], plane)
    y, _, _ = _normalize(grouped, weight, bias, shape, (2, 3), eps)
    # Unlike the other norms' statistics, these have a gradient in PyTorch.
    offsets, mean = centered(grouped.cast(widened(x.dtype)), (2, 3))
    variance = (offsets * offsets).mean((2, 3))
    statistics = (s.reshape(x.shape[0], groups) for s in (mean, 1 / op.Sqrt(variance + eps)))
    return y.reshape(*x.shape), *statistics


@function(writes=(3, 4))
def native_batch_norm(
    x: Value,
    weight: Value | None,
    bias: Value | None,
    running_mean: Value | None,
    running_var: Value | None,
    training: bool,
    momentum: float | Value,
    eps: float,
) -> Sequence[Value | None]:
    shape, axes = (x.shape[1], *[1] * (x.ndim - 2)), (0, *range(2, x.ndim))
    if not training:
        require(running_mean and running_var, "Evaluation needs running statistics.")
        mean = op.StopGradient(_factor(running_mean, 0, shape, x))
        variance = op.StopGradient(_factor(running_var, 1, shape, x))
        scale = _factor(weight, 1, shape, x) / op.Sqrt(variance + eps)
        y = (x.cast(scale.dtype) - mean) * scale + _factor(bias, 0, shape, x)
        return y.cast(x.dtype), None, None, None, None

    def moved(running: Value | None, batch: Value) -> Value | None:
        if running is None:
            return None
        rate = momentum.cast(batch.dtype) if isinstance(momentum, Value) else momentum
        return (running.cast(batch.dtype) * (1 - rate) + batch * rate).cast(running.dtype)

    y, mean, variance = _normalize(x, weight, bias, shape, axes, eps)
    mean, variance = mean.reshape(x.shape[1]), variance.reshape(x.shape[1])
    count = constant(numel(x.shape[axis] for axis in axes), variance.dtype)
    updates = moved(running_mean, mean), moved(running_var, variance * (count / (count - 1)))
    return y, mean, 1 / op.Sqrt(variance + eps), *updates


function("_native_batch_norm_legit.default", writes=(3, 4))(native_batch_norm)


@function("_native_batch_norm_legit.no_stats")
def batch_norm_alone(
    x: Value, weight: Value | None, bias: Value | None, training: bool, momentum: float, eps: float
) -> Sequence[Value | None]:
    return native_batch_norm(x, weight, bias, None, None, training, momentum, eps)[:3]


@function("_batch_norm_with_update", writes=(3, 4))
def batch_norm_with_update(x: Value, *operands: Any) -> Sequence[Value | None]:
    *tensors, momentum, eps = operands
    results = native_batch_norm(x, *tensors, True, momentum, eps)  # type: ignore[call-arg]
    return *results[:3], None, *results[3:]


@function()
def rms_norm(
    x: Value, normalized_shape: Sequence[Dim], weight: Value | None = None, eps: float | None = None
) -> Value:
    shape, wide = tuple(normalized_shape), x.cast(widened(x.dtype))
    require(agree(x.shape[-len(shape) :], shape), f"The input {x} does not end in {list(shape)}.")
    eps = float(float_limits(wide.dtype).eps) if eps is None else eps
    y = wide / op.Sqrt((wide * wide).mean(range(x.ndim - len(shape), x.ndim)) + eps)
    return (y if weight is None else y * weight.cast(y.dtype)).cast(x.dtype)
