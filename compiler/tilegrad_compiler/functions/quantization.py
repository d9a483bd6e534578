"""Fake quantization: rounding to a grid, with a gradient that passes straight through inside it."""

from __future__ import annotations

from tilegrad_compiler.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, widened
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions.arithmetic import with_gradient_of
from tilegrad_compiler.functions.promotion import Scalable, as_value
from tilegrad_compiler.functions.registry import function

_SMALLEST_SCALE = 6.1e-5


def _clamped(x: Value, low: float, high: float) -> Value:
    return op.Min(op.Max(x, low), high)


def _along(axis: int, x: Value, per_channel: Value) -> Value:
    return per_channel.reshape(per_channel.size, *[1] * (x.ndim - 1 - axis % x.ndim))


def _quantized(
    x: Value, scale: Value, zero: Value, low: int, high: int, zero_is_whole: bool = True
) -> tuple[Value, Value]:
    """The nearest points of the grid, and which elements lie within it."""
    wide = x.cast(widened(x.dtype))
    steps, zero = wide * (1 / scale.cast(FLOAT32)).cast(wide.dtype), zero.cast(wide.dtype)
    level = op.Round(steps) + zero if zero_is_whole else op.Round(steps + zero)
    inside = (level >= low) & (level <= high)
    y = (_clamped(level, low, high) - zero) * scale.cast(wide.dtype)
    return with_gradient_of(y.cast(x.dtype), op.Where(inside, x, 0)), inside


@function("fake_quantize_per_tensor_affine_cachemask")
def per_tensor(
    x: Value, scale: Scalable, zero_point: Scalable, quant_min: int, quant_max: int
) -> tuple[Value, Value]:
    grid = [as_value(number, FLOAT32).reshape() for number in (scale, zero_point)]
    return _quantized(x, grid[0], grid[1], quant_min, quant_max)


@function("_fake_quantize_per_tensor_affine_cachemask_tensor_qparams")
def per_tensor_if(
    x: Value, scale: Value, zero_point: Value, enabled: Value, quant_min: int, quant_max: int
) -> tuple[Value, Value]:
    return _only_if(enabled, x, *per_tensor(x, scale, zero_point, quant_min, quant_max))


def _only_if(enabled: Value, x: Value, y: Value, inside: Value) -> tuple[Value, Value]:
    is_on = enabled.cast(BOOL).reshape()
    return op.Where(is_on, y, x), inside | ~is_on


@function("fake_quantize_per_channel_affine_cachemask")
def per_channel(
    x: Value, scale: Value, zero_point: Value, axis: int, quant_min: int, quant_max: int
) -> tuple[Value, Value]:
    scale, zero = _along(axis, x, scale), _along(axis, x, zero_point)
    return _quantized(x, scale, zero, quant_min, quant_max, zero.dtype not in FLOATS)


@function("_fake_quantize_learnable_per_tensor_affine")
def learnable_per_tensor(
    x: Value, scale: Value, zero_point: Value, low: int, high: int, grad_factor: float = 1.0
) -> Value:
    """PyTorch's gradient rounds the zero point in another way than its result does."""
    zero = zero_point.reshape()
    shifted = _clamped(zero + 0.5, low, high)
    whole = op.Sign(shifted) * op.Floor(op.Abs(shifted))
    return _learnable(x, scale.reshape(), zero, whole, low, high, grad_factor)


@function("_fake_quantize_learnable_per_channel_affine")
def learnable_per_channel(
    x: Value,
    scale: Value,
    zero_point: Value,
    axis: int,
    low: int,
    high: int,
    grad_factor: float = 1.0,
) -> Value:
    zero = _along(axis, x, zero_point)
    whole = _clamped(op.Round(zero), low, high)
    return _learnable(x, _along(axis, x, scale), zero, whole, low, high, grad_factor)


def _learnable(
    x: Value, scale: Value, zero: Value, whole: Value, low: int, high: int, factor: float
) -> Value:
    """The gradients of learned step size quantization, taken at the zero point `whole`."""
    y, _ = _quantized(x, scale, _clamped(op.Round(zero), low, high), low, high)
    wide, scale, zero, whole = (v.cast(widened(x.dtype)) for v in (x, scale, zero, whole))
    steps = wide * (1 / scale)
    level = op.Round(steps + whole)
    inside = (level >= low) & (level <= high)
    by_scale = op.StopGradient(_clamped(level, low, high) - whole - op.Where(inside, steps, 0))
    by_zero = op.StopGradient(op.Where(inside, 0, -scale))
    path = op.Where(inside, wide, 0) + (scale * by_scale + zero * by_zero) * factor
    return with_gradient_of(y, path.cast(x.dtype))


@function("_fused_moving_avg_obs_fq_helper", writes=(3, 4, 5, 6))
def observed(
    x: Value,
    observer_on: Value,
    fake_quant_on: Value,
    running_min: Value,
    running_max: Value,
    scale: Value,
    zero_point: Value,
    averaging_const: float,
    quant_min: int,
    quant_max: int,
    ch_axis: int,
    per_row_fake_quant: bool = False,
    symmetric_quant: bool = False,
) -> tuple[Value, ...]:
    """Moves the running range towards that of `x`, and quantizes on a grid for that range."""
    axes = tuple(i for i in range(x.ndim) if not per_row_fake_quant or i != ch_axis % x.ndim)
    observes, quantizes = (on.cast(BOOL).reshape() for on in (observer_on, fake_quant_on))

    def moved(old: Value, name: str) -> Value:
        new = getattr(op, name)(x, axes=axes, keepdims=False) if axes else x
        new = op.StopGradient(new).cast(old.dtype).reshape(*old.shape)
        average = op.Where(op.IsInf(old), new, old + (new - old) * averaging_const)
        return op.Where(observes, average, old)

    least, most = moved(running_min, "ReduceMin"), moved(running_max, "ReduceMax")
    grid = _grid(least, most, quant_min, quant_max, symmetric_quant)
    scale, zero_point = (
        op.Where(quantizes, new.cast(old.dtype).reshape(*old.shape), old)
        for new, old in zip(grid, (scale, zero_point), strict=True)
    )
    if per_row_fake_quant:
        results = per_channel(x, scale, zero_point, ch_axis, quant_min, quant_max)
    else:
        results = per_tensor(x, scale, zero_point, quant_min, quant_max)
    return *_only_if(quantizes, x, *results), least, most, scale, zero_point


def _grid(least: Value, most: Value, low: int, high: int, symmetric: bool) -> tuple[Value, Value]:
    """The scale and the zero point that cover a range and zero."""
    least, most = op.Min(least, 0), op.Max(most, 0)
    is_centred = (least < 0) & (most > 0)
    if symmetric:
        half = (high - low) // 2
        step = op.Max(least / -(half + 1), most / half)
        least = op.Where(is_centred, step * -(half + 1), least)
        most = op.Where(is_centred, step * half, most)
    exact = ((most.cast(FLOAT64) - least.cast(FLOAT64)) / (high - low)).cast(FLOAT32)
    scale = op.Where(op.IsInf(1 / exact), 0.1, exact)
    zero = low - least.cast(FLOAT64) / scale.cast(FLOAT64)
    if symmetric:
        zero = op.Where(is_centred, (low + high) / 2, zero)
    return op.Max(scale, _SMALLEST_SCALE), op.Round(_clamped(zero, low, high))
