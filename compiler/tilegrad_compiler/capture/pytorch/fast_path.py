"""The fast path of `torch.nn`'s transformers, which eager code takes in eval without gradients.

Its results differ from the ordinary path's: padded positions are zeros, any mask counts as
boolean, and a position that may attend to nothing is NaN.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from tilegrad_compiler.capture.patches import Patch
from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns


def _is_overridden(recorder: StandIns, original: Any, tensors: Sequence[Any]) -> bool:
    """What `has_torch_function` would say without our own mode, which closes the fast path."""
    if any(mode is not recorder.calls for mode in private.function_modes()):
        return bool(original(tensors))
    plain = (Tensor, nn.Parameter, private.FakeTensor)
    return any(hasattr(x, "__torch_function__") and type(x) not in plain for x in tensors)


def _encode(
    recorder: StandIns,
    original: Any,
    encoder: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: bool | None = None,
) -> Any:
    """Masks the padding that PyTorch would cut off by means of a nested tensor."""
    if src_key_padding_mask is None or not _nests(encoder, src, mask):
        return original(encoder, src, mask, src_key_padding_mask, is_causal)
    padded = src_key_padding_mask != 0
    beyond = torch.arange(src.shape[1]) >= (padded.cumsum(1) == 0).sum(1, keepdim=True)
    is_nested = (padded == beyond).all() | (not getattr(encoder, "mask_check", True))
    cut = (beyond & is_nested)[..., None]
    ignored = torch.zeros_like(src[..., 0]).masked_fill(padded | cut[..., 0], -torch.inf)
    output = src.masked_fill(cut, 0)
    for layer in encoder.layers:
        output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=ignored)
    output = output.masked_fill(cut, 0)
    return output if encoder.norm is None else encoder.norm(output)


def _nests(encoder: nn.TransformerEncoder, src: Tensor, mask: Tensor | None) -> bool:
    first = encoder.layers[0]
    tensors = (src, *first.parameters())
    return (
        torch.backends.mha.get_fastpath_enabled()
        and getattr(encoder, "use_nested_tensor", False)
        and not (first.training or src.ndim != 3 or mask is not None)
        and not torch.overrides.has_torch_function(tensors)
        and not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors))
    )


def _attention(
    x: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average_weights: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    packed = functional.linear(x, in_weight, in_bias).unflatten(-1, (3, heads, width // heads))
    q, k, v = packed.permute(2, 0, 3, 1, 4)
    allowed = None if mask is None else (mask[:, None, None] if mask_type == 1 else mask) == 0
    if need_weights:
        scores = q @ k.mT / q.shape[-1] ** 0.5
        weights = (scores if allowed is None else scores.where(allowed, -torch.inf)).softmax(-1)
        y, weights = weights @ v, weights.mean(1) if average_weights else weights
    else:
        y, weights = functional.scaled_dot_product_attention(q, k, v, allowed), None
        y = y if allowed is None else y.where(allowed.any(-1, keepdim=True), torch.nan)
    return functional.linear(y.transpose(1, 2).flatten(2), out_weight, out_bias), weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (is_gelu, norm_first, eps), (mask, mask_type) = rest[:4], rest[4:7], rest[15:]
    first_norm, second_norm, up, down = (rest[i : i + 2] for i in range(7, 15, 2))

    def attend(h: Tensor) -> Tensor:
        settings: tuple[Any, ...] = (*projections, mask, False, False, mask_type)
        return _attention(h, h, h, width, heads, *settings)[0]

    def feed(h: Tensor) -> Tensor:
        activation = functional.gelu if is_gelu else functional.relu
        return functional.linear(activation(functional.linear(h, *up)), *down)

    for block, (weight, bias) in ((attend, first_norm), (feed, second_norm)):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = functional.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


PATCHES: list[Patch] = [
    (torch.overrides, "has_torch_function", _is_overridden),
    (nn.TransformerEncoder, "forward", _encode),
]
KERNELS: dict[Any, Callable[..., Any]] = {
    private.native_attention: _attention,
    private.native_encoder_layer: _encoder_layer,
    private.is_left_aligned: lambda *_: False,  # whenever it matters, `_encode` has taken over
}
