"""Random tensors and dropout. The numbers follow PyTorch's distributions, not its stream."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import FLOAT32, DType, float_limits, widened
from tilegrad_compiler.core.shapes import Dim, broadcast
from tilegrad_compiler.core.values import Value, current_interpreter, full, op
from tilegrad_compiler.functions.arithmetic import with_gradient_of
from tilegrad_compiler.functions.promotion import Scalable, as_value, float_type, result_type
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.table import require


def draw(shape: Sequence[Dim], dtype: DType = FLOAT32) -> Value:
    """Uniform in [0, 1), with 24 random bits."""
    state, stream = current_interpreter().random_stream()
    return op.SeededUniform(full(shape, 0, FLOAT32), state, stream=stream).cast(dtype)


@function()
def rand(size: Sequence[Dim], dtype: DType | None = None) -> Value:
    dtype = dtype or current_interpreter().default_float
    # Rounding to 16 bits must not reach 1.
    return op.Min(draw(size, dtype), 1 - float(float_limits(dtype).epsneg))


@function()
def randn(size: Sequence[Dim], dtype: DType | None = None) -> Value:
    """The Box-Muller transform."""
    radius = op.Sqrt(op.Log(1 - draw(size)) * -2)
    normal = radius * op.Cos(draw(size) * (2 * math.pi))
    return normal.cast(dtype or current_interpreter().default_float)


@function()
def rand_like(x: Value, dtype: DType | None = None) -> Value:
    return rand(x.shape, dtype or x.dtype)


@function()
def randn_like(x: Value, dtype: DType | None = None) -> Value:
    return randn(x.shape, dtype or x.dtype)


@function()
def uniform(x: Value, low: float = 0, high: float = 1) -> Value:
    return (draw(x.shape, widened(x.dtype)) * (high - low) + low).cast(x.dtype)


@function()
def normal(
    mean: Scalable, std: Scalable = 1, size: Sequence[Dim] | None = None, dtype: DType | None = None
) -> Value:
    """As in PyTorch, the gradients of the mean and the deviation are zero."""
    dtype = dtype or float_type(result_type(mean, std))
    centre, spread = (as_value(x, widened(dtype)) for x in (mean, std))
    noise = randn(broadcast(centre.shape, spread.shape) if size is None else size, spread.dtype)
    return with_gradient_of(noise * spread + centre, noise * 0 * (spread + centre)).cast(dtype)


@function("normal_", "normal_functional")
def fill_normal(x: Value, mean: float = 0, std: float = 1) -> Value:
    return normal(mean, std, x.shape, x.dtype)


@function()
def native_dropout(x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    factors = dropout(full(x.shape, 1, x.dtype), p, train is not False)
    return x * factors, factors > 0


@function()
def bernoulli(x: Value, p: Scalable | None = None) -> Value:
    return (draw(x.shape) < as_value(x if p is None else p, FLOAT32)).cast(x.dtype)


@function()
def dropout(x: Value, p: float, train: bool) -> Value:
    require(0 <= p <= 1, f"dropout probability has to be between 0 and 1, but got {p}")
    if not train or p == 0:
        return x
    if p == 1:
        return x * 0
    state, stream = current_interpreter().random_stream()
    return op.SeededDropout(x, state, rate=float(p), stream=stream)
