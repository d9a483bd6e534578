"""Linear maps, embeddings, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad.eager._core.context import no_grad
from tilegrad.eager._core.dispatch import aten, aten_all
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import arange
from tilegrad.eager._ops.shaping import broadcast_tensors
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.operators.table import require


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return aten("linear", input, weight, bias)


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if sparse:
        raise UnsupportedError("tilegrad.eager has no sparse gradients. Pass sparse=False.")
    require(not input.is_floating_point(), f"embedding needs integer indices, not {input.dtype}.")
    if max_norm is not None:
        with no_grad():
            weight.copy_(aten("embedding_renorm", weight, input, max_norm, norm_type))
    padding = -1 if padding_idx is None else range(len(weight))[padding_idx]
    return aten("embedding", weight, input, padding, scale_grad_by_freq)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    count = int(tensor.max()) + 1 if num_classes == -1 else num_classes
    classes = arange(count)
    # Looking the classes up refuses those that are out of range.
    return (embedding(tensor, classes.unsqueeze(1)) == classes).long()


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if training and input.numel() == input.size(1):
        raise ValueError(f"Expected more than 1 value per channel when training: {input.shape}")
    statistics = running_mean, running_var
    y, *_, new_mean, new_variance = aten_all(
        "native_batch_norm", input, weight, bias, *statistics, training, momentum, eps
    )
    for old, new in zip(statistics, (new_mean, new_variance), strict=True):
        if training and old is not None:
            with no_grad():
                old.copy_(new)
    return y


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    return aten("native_layer_norm", input, tuple(normalized_shape), weight, bias, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    batch, channels, *plane = input.shape
    require(channels % num_groups == 0, f"{channels} channels do not make {num_groups} groups.")
    sizes = batch, channels, math.prod(plane)
    return aten("native_group_norm", input, weight, bias, *sizes, num_groups, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    if running_mean is not None and running_var is not None:
        with no_grad():
            planes = input.flatten(2)
            running_mean.lerp_(planes.mean(2).mean(0), momentum)
            running_var.lerp_(planes.var(2).mean(0), momentum)
    return group_norm(input, input.size(1), weight, bias, eps)


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    return aten("rms_norm", input, tuple(normalized_shape), weight, eps)


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    x1, x2 = broadcast_tensors(x1, x2)
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    options = attn_mask, dropout_p, is_causal, scale, enable_gqa
    return aten("scaled_dot_product_attention", query, key, value, *options)
