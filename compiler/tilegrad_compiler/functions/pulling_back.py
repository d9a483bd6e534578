"""Operators of PyTorch's own backward pass, which `torch.func` brings into `forward`."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.values import Value, full, zeros_like
from tilegrad_compiler.functions import pooling, resampling, windows  # noqa: F401
from tilegrad_compiler.functions.registry import FUNCTIONS, function


def _pulled_back(forward: Callable[..., Any], g: Value, *inputs: Value) -> list[Value]:
    def first_result(given: Sequence[Value | None]) -> list[Value]:
        return [y if isinstance(y := forward(*given), Value) else y[0]]

    found = pull_back_function(first_result, inputs, [g], [True] * len(inputs))
    return [slope or zeros_like(x) for slope, x in zip(found, inputs, strict=True)]


@function()
def convolution_backward(
    g: Value, x: Value, weight: Value, bias_sizes: Any, *rest: Any
) -> list[Value | None]:
    *settings, wanted = rest
    slopes = _pulled_back(
        lambda *xs: FUNCTIONS["convolution"].body(*xs, None, *settings), g, x, weight
    )
    slopes.append(g.sum((0, *range(2, g.ndim)), keepdims=False))
    return [slope if is_wanted else None for slope, is_wanted in zip(slopes, wanted, strict=True)]


@function("_scaled_dot_product_flash_attention_for_cpu_backward")
def attention_backward(
    g: Value,
    query: Value,
    key: Value,
    value: Value,
    out: Value,
    logsumexp: Value,
    dropout_p: float,
    is_causal: bool,
    attn_mask: Value | None = None,
    scale: float | None = None,
) -> list[Value]:
    settings = {"attn_mask": attn_mask, "is_causal": is_causal, "scale": scale, "enable_gqa": True}
    attend = partial(FUNCTIONS["scaled_dot_product_attention"].body, **settings)
    return _pulled_back(attend, g, query, key, value)


def _through_pooling(name: str, g: Value, x: Value, *settings: Any) -> Value:
    """An adaptive one is not told its output's size, and a maximum finds its indices again."""
    given = [s for s in settings if not isinstance(s, Value)] or [g.shape[-int(name[-2]) :]]
    return _pulled_back(lambda x: FUNCTIONS[name].body(x, *given), g, x)[0]


def _through_resizing(name: str, g: Value, size: Any, input_size: Any, *settings: Any) -> Value:
    """It is linear, so any input will do."""
    blank = full(input_size, 0, g.dtype)
    return _pulled_back(lambda x: FUNCTIONS[name].body(x, size, *settings), g, blank)[0]


_POOLING = r"(_adaptive_avg|adaptive_max|avg)_pool[23]d|max_pool3d_with_indices|replication_pad.d"
for _name in list(FUNCTIONS):
    if re.fullmatch(_POOLING, _name):
        function(f"{_name}_backward")(partial(_through_pooling, _name))
    elif "upsample_" in _name:
        function(f"{_name}_backward")(partial(_through_resizing, _name))
