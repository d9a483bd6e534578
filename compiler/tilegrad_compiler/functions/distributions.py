"""Samples from distributions beyond the uniform and the normal."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad_compiler.core import dtypes
from tilegrad_compiler.core.dtypes import BOOL, FLOAT64, FLOATS, INT64, DType
from tilegrad_compiler.core.shapes import Dim, Shape, fixed, has_symbols
from tilegrad_compiler.core.values import Value, constant, full, op
from tilegrad_compiler.functions.ordering import searchsorted
from tilegrad_compiler.functions.random import draw, fine_draw, randn
from tilegrad_compiler.functions.reductions import argmax, sort, sum_, topk
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import select
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.table import require

_TRIES = 16  # of a rejection method; all fail less often than once in 10**9 samples


def _first_accepted(candidates: Value, accepted: Value) -> Value:
    first = argmax(accepted.cast(INT64), 0, keepdim=True)
    return select(op.GatherElements(candidates, first, axis=0), 0, 0)


def _rounded_down(number: int, dtype: DType) -> int:
    lost = max(abs(number).bit_length() - int(dtypes.float_limits(dtype).nmant) - 1, 0)
    return number >> lost << lost


@function()
def randint(*bounds: Any, dtype: DType | None = None) -> Value:
    *limits, size = bounds
    low, high = (0, *limits)[-2:]
    require(low < high, f"randint expects low to be less than high, but got {low} >= {high}.")
    if dtype is not None and dtype in FLOATS:  # rounding must not leave the range
        low, high = -_rounded_down(-fixed(low), dtype), _rounded_down(fixed(high) - 1, dtype) + 1
        require(low < high, f"{dtype} has no number in randint's range.")
    span = high - low if has_symbols((low, high)) else min(high - low, 2**63 - 1)
    upper, lower = ((fine_draw(size) * 2**n).cast(INT64) for n in (31, 32))
    bits: Value = upper * 2**32 + lower
    return (bits - bits / span * span + low).cast(dtype or INT64)


@function()
def randint_like(x: Value, *bounds: int, dtype: DType | None = None) -> Value:
    return randint(*bounds, x.shape, dtype=dtype or x.dtype)


@function()
def random(x: Value, low: int = 0, high: int | None = None) -> Value:
    if high is None:
        digits = dtypes.float_limits(x.dtype).nmant + 1 if x.dtype in FLOATS else 1
        high = 2**digits + (x.dtype != BOOL)
        high = int(np.iinfo(x.dtype).max) + 1 if x.dtype in dtypes.INTEGERS else high
    return randint_like(x, low, high)


function("random.to")(lambda x, high: random(x, 0, high))


@function()
def randperm(n: Dim, dtype: DType | None = None) -> Value:
    return sort(fine_draw((n,)))[1].cast(dtype or INT64)


@function()
def exponential(x: Value, lambd: float = 1) -> Value:
    return (op.Log(fine_draw(x.shape)) / -lambd).cast(x.dtype)


@function()
def geometric(x: Value, p: float) -> Value:
    return op.Ceil(op.Log(fine_draw(x.shape)) / math.log1p(-p)).cast(x.dtype)


@function()
def cauchy(x: Value, median: float = 0, sigma: float = 1) -> Value:
    return (op.Tan((fine_draw(x.shape) - 0.5) * math.pi) * sigma + median).cast(x.dtype)


@function()
def log_normal(x: Value, mean: float = 1, std: float = 2) -> Value:
    return op.Exp(randn(x.shape, dtypes.widened(x.dtype)) * std + mean).cast(x.dtype)


@function()
def multinomial(weights: Value, num_samples: Dim, replacement: bool = False) -> Value:
    x = weights.cast(FLOAT64)
    valid = (x >= 0) & ~op.IsInf(x) & (sum_(x, -1, keepdim=True) > 0)
    x = checked(x, valid, "probability tensor contains inf, nan, an element < 0, or only zeros")
    if replacement:
        points = fine_draw((*x.shape[:-1], num_samples)) * sum_(x, -1, keepdim=True)
        found = searchsorted(op.CumSum(x, axis=x.ndim - 1, reverse=False), points)
        return op.Min(found, x.shape[-1] - 1)
    return topk(x / -op.Log(fine_draw(x.shape)), num_samples)[1]  # a race of exponential clocks


def _by_inversion(first: Value, ratios: Value) -> Value:
    """Counts how many of the terms `first * cumprod(ratios)`, added up, stay below a uniform."""
    logarithms = op.CumSum(op.Log(op.Max(ratios, 0)), axis=0, reverse=False) + first
    totals = op.CumSum(op.Exp(logarithms), axis=0, reverse=False) + op.Exp(first)
    point = fine_draw(first.shape)
    return sum_((totals < point).cast(FLOAT64), 0) + (op.Exp(first) < point).cast(FLOAT64)


def _counting(shape: Shape) -> Value:
    """Enough terms for a mean below 10."""
    return constant(np.arange(1, 48).reshape(-1, *[1] * len(shape)), FLOAT64)


def _transformed_tries(shape: Shape, a: Value, b: Value, c: Value) -> tuple[Value, Value]:
    """Hörmann's transformed rejection (1993): candidates, and a uniform over the hat's height."""
    u = fine_draw((_TRIES, *shape)) - 0.5
    edge = 0.5 - op.Abs(u)
    return op.Floor((a * 2 / edge + b) * u + c), fine_draw(u.shape) / (a / (edge * edge) + b)


@function()
def poisson(rate: Value) -> Value:
    mean = op.StopGradient(rate).cast(FLOAT64)
    mean = checked(mean, mean >= 0, "invalid Poisson rate, expected rate to be non-negative")
    b = op.Sqrt(mean) * 2.53 + 0.931
    k, height = _transformed_tries(mean.shape, b * 0.02483 - 0.059, b, mean + 0.43)
    density = k * op.Log(mean) - mean - op.LogGamma(k + 1)
    accepted = (k >= 0) & (op.Log(height * (1.1328 / (b - 3.4) + 1.1239)) <= density)
    few = _by_inversion(-mean, mean / _counting(mean.shape))
    return op.Where(mean < 10, few, _first_accepted(k, accepted)).cast(rate.dtype)


@function()
def binomial(count: Value, prob: Value) -> Value:
    n, chance = (op.StopGradient(x).cast(FLOAT64) for x in (count, prob))
    p = op.Min(chance, 1 - chance) + n * 0
    spread, odds, peak = op.Sqrt(n * p * (1 - p)), p / (1 - p), op.Floor((n + 1) * p)
    b = spread * 2.53 + 1.15
    k, height = _transformed_tries(p.shape, b * 0.0248 + p * 0.01 - 0.0873, b, n * p + 0.5)

    def log_density(x: Value) -> Value:
        return x * op.Log(odds) - op.LogGamma(x + 1) - op.LogGamma(n - x + 1)

    bound = op.Log(height * (5.1 / b + 2.83) * spread)
    accepted = (k >= 0) & (k <= n) & (bound <= log_density(k) - log_density(peak))
    numbers = _counting(p.shape)
    few = op.Min(_by_inversion(n * op.Log(1 - p), (n + 1 - numbers) / numbers * odds), n)
    y = op.Where(n * p < 10, few, _first_accepted(k, accepted))
    return op.Where(chance > 0.5, n - y, y).cast(count.dtype)


@function("_standard_gamma")
def gamma(concentration: Value) -> Value:
    """Marsaglia and Tsang's method, on a shape raised by 8 and brought back down by uniforms.

    Hardly any try is then rejected, so the gradient through the accepted one has next to no bias.
    """
    alpha, boost = concentration.cast(FLOAT64), 8
    d, noise = alpha + (boost - 1 / 3), randn((4, *alpha.shape), FLOAT64)
    root = op.Max(noise / op.Sqrt(d * 9) + 1, 1e-30)
    cube = root * root * root
    accepted = op.Log(fine_draw(noise.shape)) < noise * noise / 2 + d * (1 - cube + op.Log(cube))
    steps = alpha + constant(np.arange(boost).reshape(-1, *[1] * alpha.ndim), FLOAT64)
    y = _first_accepted(d * cube, accepted) * op.Exp(
        sum_(op.Log(fine_draw(steps.shape)) / steps, 0)
    )
    tiny = float(dtypes.float_limits(concentration.dtype).tiny)
    return op.Max(y, tiny).cast(concentration.dtype)


@function("_sample_dirichlet")
def dirichlet(concentration: Value) -> Value:
    samples, limits = gamma(concentration.cast(FLOAT64)), dtypes.float_limits(concentration.dtype)
    shares = samples / sum_(samples, -1, keepdim=True)
    return op.Min(op.Max(shares, float(limits.tiny)), 1 - float(limits.epsneg)).cast(
        concentration.dtype
    )


@function(writes=(1,))
def rrelu_with_noise(
    x: Value, noise: Value, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Sequence[Value | None]:
    slope = draw(x.shape, x.dtype) * (upper - lower) + lower if training else None
    slopes = op.Where(x > 0, 1, slope or full((), (lower + upper) / 2, x.dtype))
    return x * slopes, slopes if training else None
