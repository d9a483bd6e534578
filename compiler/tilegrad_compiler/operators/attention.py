"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.dtypes import DType
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import (
    OPERATORS,
    TYPES_ONLY,
    Attributes,
    Inputs,
    Thunks,
    Value,
    apply,
    constant,
    in_full_precision,
    interpreting,
    op,
)
from tilegrad_compiler.operators.positions import lower_triangle, precomputed
from tilegrad_compiler.operators.table import composite, gradient, same_type


@precomputed
def _causal_bias(rows: Dim, columns: Dim, dtype: DType) -> Value:
    return op.Where(lower_triangle(rows, columns), 0, constant(-np.inf, dtype))


def _attended(*inputs: Value | None, **attributes: Any) -> Sequence[Value]:
    """Without making the causal mask, which grows with the square of the length."""
    with interpreting(TYPES_ONLY):
        return OPERATORS["ScaledAttention"].expand(inputs, {**attributes, "causal": False})


@composite("ScaledAttention", infer=_attended)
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
        rows, columns = scores.shape[-2:]
        scores = scores + _causal_bias(rows, columns, scores.dtype)
    weights = op.Softmax(scores, axis=scores.ndim - 1)
    if random_state is not None:
        weights = op.SeededDropout(weights, random_state, rate=rate, stream=stream)
    return weights @ value


@gradient("ScaledAttention")
def _attention_gradient(g: Value, y: Value, *inputs: Value | None, **attributes: Any) -> Thunks:
    together = cache(lambda: apply("ScaledAttentionGrad", g, *inputs, **attributes))
    return (
        lambda: together()[0],
        lambda: together()[1],
        lambda: together()[2],
        lambda: _pulled_back(g, inputs, attributes, [3])[0],
    )


@composite("ScaledAttentionGrad", infer=lambda g, *inputs, **_: list(map(same_type, inputs[:3])))
def _attention_grad(g: Value, *inputs: Value | None, **attributes: Any) -> Sequence[Value]:
    """The gradients of the query, the key and the value."""
    return _pulled_back(g, inputs, attributes, [0, 1, 2])


def _pulled_back(
    g: Value, inputs: Inputs, attributes: Attributes, wanted: list[int]
) -> list[Value]:
    operator = OPERATORS["ScaledAttention"]

    def attend(operands: Inputs) -> Sequence[Value]:
        return in_full_precision(operator, operands, attributes, operator.expand)

    found = pull_back_function(attend, inputs, [g], [i in wanted for i in range(len(inputs))])
    return list(filter(None, (found[i] for i in wanted)))
