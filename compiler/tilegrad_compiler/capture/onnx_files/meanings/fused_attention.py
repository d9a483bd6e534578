"""The attention layers that onnxruntime's optimizers write."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.capture.onnx_files.meanings.fused import plus
from tilegrad_compiler.capture.onnx_files.meanings.table import covers, meaning
from tilegrad_compiler.capture.onnx_files.sizes import positions
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions.attention import scaled_dot_product_attention
from tilegrad_compiler.functions.linear import matmul
from tilegrad_compiler.functions.shaping import cat, slice_, split, stack


def _attend(
    parts: Sequence[Value],
    mask: Value | None,
    bias: Value | None,
    heads: int,
    is_causal: int,
    scale: float,
    hidden: float,
) -> Value:
    """`hidden` is added to the scores of padding."""
    query, key, value = (x.reshape(*x.shape[:2], heads, x.shape[2] // heads) for x in parts)
    rows, length = key.shape[:2]
    if mask is not None:
        if mask.ndim == 1:
            covers(mask.shape[0] == rows, "a mask of starts and ends")
            mask = positions(length) < mask.cast(INT64).reshape(rows, 1)
        else:
            covers(mask.ndim <= 3, "a mask of four dimensions")
            mask = mask > 0
        seen = mask.reshape(rows, 1, mask.shape[1] if mask.ndim == 3 else 1, length)
        bias = plus(op.Where(seen, 0, constant(hidden, query.dtype)), bias)
    y = scaled_dot_product_attention(
        query.swap(1, 2), key.swap(1, 2), value.swap(1, 2), bias, 0, bool(is_causal), scale or None
    )
    return y.swap(1, 2).reshape(*query.shape[:2], parts[2].shape[2])


@meaning("com.microsoft.Attention")
def _attention(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    past: Value | None = None,
    of_scores: Value | None = None,
    *others: Value | None,
    num_heads: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0,
    mask_filter_value: float = -10000,
    do_rotary: int = 0,
    outputs: int,
) -> Value:
    covers(not (past or any(others) or do_rotary) and outputs == 1, "a cache or rotations here")
    parts = split(plus(matmul(x, weight), bias), qkv_hidden_sizes or weight.shape[1] // 3, 2)
    return _attend(parts, mask, of_scores, num_heads, unidirectional, scale, mask_filter_value)


@meaning("com.microsoft.MultiHeadAttention")
def _multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    mask: Value | None = None,
    of_scores: Value | None = None,
    *others: Value | None,
    num_heads: int,
    unidirectional: int = 0,
    scale: float = 0,
    mask_filter_value: float = -10000,
    outputs: int,
) -> Value:
    parts = [x for x in (query, key, value) if x and x.ndim == 3]
    covers(len(parts) == 3 and not any(others) and outputs == 1, "a cache or packed heads here")
    if bias:
        biases = split(bias, [x.shape[2] for x in parts])
        parts = [x + own for x, own in zip(parts, biases, strict=True)]
    return _attend(parts, mask, of_scores, num_heads, unidirectional, scale, mask_filter_value)


def _rotated(x: Value, at: Value, cosines: Value, sines: Value, interleaved: int) -> Value:
    """`x` is [batch, heads, length, width], and `at` is [batch or 1, length]."""
    half = cosines.shape[1]
    cos, sin = (
        op.Gather(table, at, axis=0).reshape(at.shape[0], 1, at.shape[1], half)
        for table in (cosines, sines)
    )
    if interleaved:
        a, b = (slice_(x, 3, start, 2 * half, 2) for start in (0, 1))
    else:
        a, b = slice_(x, 3, 0, half), slice_(x, 3, half, 2 * half)
    turned = stack([a * cos - b * sin, b * cos + a * sin], 4 if interleaved else 3)
    turned = turned.reshape(*x.shape[:3], 2 * half)
    return turned if x.shape[3] == 2 * half else cat([turned, slice_(x, 3, 2 * half)], 3)


def _by_head(x: Value, heads: int) -> Value:
    return x.reshape(*x.shape[:2], heads, x.shape[2] // heads).swap(1, 2)


@meaning("com.microsoft.RotaryEmbedding")
def _rotary_embedding(
    x: Value,
    at: Value,
    cosines: Value,
    sines: Value,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1,
) -> Value:
    covers(scale == 1 and rotary_embedding_dim in (0, 2 * cosines.shape[1]), "these rotations")
    heads = (
        x if x.ndim == 4 else _by_head(x, num_heads or fixed(x.shape[2] // (2 * cosines.shape[1])))
    )
    if at.ndim < 2:  # the first position
        at = at.reshape(1, 1) + positions(heads.shape[2])
    y = _rotated(heads, at, cosines, sines, interleaved)
    return y if x.ndim == 4 else y.swap(1, 2).reshape(*x.shape)


@meaning("com.microsoft.GroupQueryAttention")
def _grouped_attention(
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    last: Value,
    total: Value,
    cosines: Value | None = None,
    sines: Value | None = None,
    *others: Value | None,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    local_window_size: int = -1,
    softcap: float = 0,
    smooth_softmax: int = 0,
) -> Sequence[Value]:
    """Of whole sequences, as in training. `last` is the position before each one's padding."""
    covers(not (past_key and past_key.shape[2]), "a cache that is not empty")
    covers(
        local_window_size < 0 and not (softcap or smooth_softmax > 0 or any(others)),
        "this attention",
    )
    counts = num_heads, kv_num_heads, kv_num_heads
    if key and value:
        query, key, value = map(_by_head, (query, key, value), counts)
    else:
        query, key, value = split(_by_head(query, sum(counts)), counts, 1)
    rows, heads, length, width = query.shape
    at = positions(length).reshape(1, length)
    if do_rotary and cosines and sines:
        query, key = (_rotated(x, at, cosines, sines, rotary_interleaved) for x in (query, key))
    is_real = at <= last.cast(INT64).reshape(rows, 1, 1, 1)
    y = scaled_dot_product_attention(query, key, value, is_real, 0, True, scale or None, True)
    return y.swap(1, 2).reshape(rows, length, heads * width), key, value
