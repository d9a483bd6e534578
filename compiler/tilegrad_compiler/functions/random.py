"""Random tensors and dropout. The numbers follow PyTorch's distributions, not its stream."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, DType, widened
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


def fine_draw(shape: Sequence[Dim]) -> Value:
    """float64 strictly between 0 and 1, with 48 random bits."""
    return draw(shape, FLOAT64) + (draw(shape, FLOAT64) + 2.0**-25) * 2.0**-24


def _between(shape: Sequence[Dim], low: float, high: float, dtype: DType) -> Value:
    """As in PyTorch, what would be rounded up to `high` becomes `low`."""
    require(low <= high, f"uniform_ expects from <= to, but found from={low} > to={high}")
    unit = fine_draw(shape) if dtype == FLOAT64 else draw(shape)
    y = (unit * (high - low) + low).cast(dtype)
    return y if (low, high, dtype) == (0, 1, unit.dtype) else op.Where(y < high, y, low)


@function()
def rand(size: Sequence[Dim], dtype: DType | None = None) -> Value:
    return _between(size, 0, 1, dtype or current_interpreter().default_float)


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
    return _between(x.shape, low, high, x.dtype)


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
