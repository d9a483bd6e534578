"""Scaled dot-product attention."""

from __future__ import annotations

import numpy as np

from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.operators.table import composite


@composite("ScaledAttention")
def _attention(
    query: Value,
    key: Value,
    value: Value,
    bias: Value | None = None,
    random_state: Value | None = None,
    *,
    scale: float,
    causal: bool,
    rate: float,
    stream: int,
) -> Value:
    scores = (query * scale) @ key.swap(-1, -2)
    if bias is not None:
        scores = scores + bias
    if causal:
        future = np.triu(np.full(fixed_shape(scores.shape[-2:]), -np.inf), 1)
        scores = scores + constant(future, scores.dtype)
    weights = op.Softmax(scores, axis=scores.ndim - 1)
    if random_state is not None:
        weights = op.SeededDropout(weights, random_state, rate=rate, stream=stream)
    return weights @ value
