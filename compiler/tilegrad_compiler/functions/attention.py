"""Scaled dot-product attention."""

from __future__ import annotations

import math

from tilegrad_compiler.core.dtypes import BOOL
from tilegrad_compiler.core.shapes import Dim, Symbol, fixed
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import Value, constant, current_interpreter, op
from tilegrad_compiler.functions.activations import all_masked
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.positions import lower_triangle


def _with_heads(x: Value, heads: Dim) -> Value:
    *batch, own, length, width = x.shape
    copies = x.reshape(*batch, own, 1, length, width).expand(
        *batch, own, heads // own, length, width
    )
    return copies.reshape(*batch, heads, length, width)


@function()
@promoting(3)
def scaled_dot_product_attention(
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Value:
    if enable_gqa:
        key, value = _with_heads(key, query.shape[-3]), _with_heads(value, query.shape[-3])
    bias = blind = None
    if attn_mask is not None:
        if attn_mask.dtype == BOOL:
            attn_mask = op.Where(attn_mask, 0, constant(-math.inf, query.dtype))
        bias = attn_mask.cast(query.dtype)
        if is_causal:
            bias = op.Where(lower_triangle(query.shape[-2], key.shape[-2]), bias, -math.inf)
        # A query that may see nothing gives zeros, not NaN.
        blind = all_masked(bias, bias.ndim - 1)
        bias = op.Where(blind, 0, bias)
    width = settled(query.shape[-1])
    if scale is None and isinstance(width, Symbol):
        query, scale = query / op.Sqrt(constant(width, query.dtype)), 1
    state, stream = current_interpreter().random_stream() if 0 < dropout_p < 1 else (None, 0)
    y = op.ScaledAttention(
        *(query, key, value, bias, state),
        scale=fixed(width) ** -0.5 if scale is None else float(scale),
        causal=is_causal and bias is None,
        rate=float(dropout_p),
        stream=stream,
    )
    y = y * 0 if dropout_p == 1 else y
    return y if blind is None else y * (~blind).cast(y.dtype)
