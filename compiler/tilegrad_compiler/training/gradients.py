"""What happens to gradients between the backward pass and the update."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce

import numpy as np

from tilegrad_compiler.core.dtypes import FLOAT32, widened
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.operators.reductions import norm_of

LARGEST_SCALE = 2.0**15  # the last power of two in float16
_CAUTIOUS_GROWTH = 1 / 200
FIRST_ADAPTATION = np.array([0, 1], FLOAT32)
"""An automatic scale's state: the exponent of its factor, and what a good update adds to that."""


def adapted_scale(scale: Value, adaptation: Value) -> Value:
    return op.Min(
        scale * op.Pow(2, op.Floor(op.Gather(adaptation, np.array(0), axis=0))), LARGEST_SCALE
    )


def next_adaptation(adaptation: Value, scale: Value, is_finite: Value) -> Value:
    """The scale doubles with each update until one overflows, and from then on with each 200th."""
    exponent, growth = (op.Gather(adaptation, np.array([i]), axis=0) for i in range(2))
    grown = op.Where(scale < LARGEST_SCALE, exponent + growth, exponent)
    backed_off = op.Concat(op.Floor(exponent) - 1, constant([_CAUTIOUS_GROWTH], FLOAT32), axis=0)
    return op.Where(is_finite, op.Concat(grown, growth, axis=0), backed_off)


def all_finite(gradients: Mapping[str, Value]) -> Value:
    """Zero times a number is zero, unless that is infinite or NaN."""
    zeros = ((g * 0).sum(range(g.ndim), keepdims=False).cast(FLOAT32) for g in gradients.values())
    return op.Equal(reduce(op.Add, zeros, constant(0, FLOAT32)), 0)


def scaled(gradients: Mapping[str, Value], factor: Value) -> dict[str, Value]:
    wide = {name: g.cast(widened(g.dtype)) for name, g in gradients.items()}
    return {name: g * factor.cast(g.dtype) for name, g in wide.items()}


def clipped(gradients: Mapping[str, Value], limit: Value) -> dict[str, Value]:
    """Shrinks them all alike, until their one norm is within the limit."""
    if not gradients:
        return {}
    norms = (norm_of(g.cast(widened(g.dtype))).cast(limit.dtype) for g in gradients.values())
    norm = norm_of(op.Concat(*(norm.reshape(1) for norm in norms), axis=0))
    return scaled(gradients, op.Where(norm <= limit, 1, limit / norm))
