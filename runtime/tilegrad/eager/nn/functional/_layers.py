"""Linear maps, embeddings, norms and attention."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tilegrad.eager._core.context import no_grad
from tilegrad.eager._core.dispatch import aten, aten_all
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import arange
from tilegrad.eager._ops.shaping import broadcast_tensors
from tilegrad_compiler.core.dtypes import INTEGERS
from tilegrad_compiler.errors import Error, InvalidValueError, OutOfRangeError, UnsupportedError
from tilegrad_compiler.operators.table import require

__all__ = [
    "batch_norm",
    "cosine_similarity",
    "embedding",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "linear",
    "normalize",
    "one_hot",
    "rms_norm",
    "scaled_dot_product_attention",
]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`."""
    if isinstance(input, Tensor) and input.shape[-1:] != weight.shape[-1:]:
        raise Error(
            f"The shapes cannot be multiplied: this layer takes {weight.shape[-1]} features, "
            f"but its input has the size {list(input.shape)}."
        )
    return aten("linear", input, weight, bias)


def padding_row(padding_idx: int, rows: int) -> int:
    if not -rows <= padding_idx < rows:
        raise OutOfRangeError(f"padding_idx {padding_idx} is not one of the {rows} embeddings.")
    return padding_idx % rows


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """The rows of `weight` that `input` names. `max_norm` first shrinks those, in place."""
    if sparse:
        raise UnsupportedError("tilegrad.eager has no sparse gradients. Pass sparse=False.")
    require(input._type.dtype in INTEGERS, f"embedding needs integer indices, not {input.dtype}.")
    if max_norm is not None:
        with no_grad():
            weight.copy_(aten("embedding_renorm", weight, input, max_norm, norm_type))
    padding = -1 if padding_idx is None else padding_row(padding_idx, len(weight))
    return aten("embedding", weight, input, padding, scale_grad_by_freq)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """A new last dimension with a 1 at each index. To be compiled, it needs `num_classes`."""
    count = tensor.max().item() + 1 if num_classes == -1 else num_classes
    classes = arange(count)
    # Looking the classes up refuses those that are out of range.
    return (embedding(tensor, classes.unsqueeze(1)) == classes).long()


def _require_channels(x: Tensor, *per_channel: Tensor | None) -> None:
    require(x.ndim > 1, f"A norm needs [batch, channels, ...], not the size {list(x.shape)}.")
    for count in {vector.numel() for vector in per_channel if vector is not None} - {x.size(1)}:
        raise InvalidValueError(
            f"This norm is for {count} channels, but its input has the size {list(x.shape)}."
        )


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
    """Normalizes each channel by the running statistics, or in training by the batch's own."""
    _require_channels(input, running_mean, running_var, weight, bias)
    if training and input.numel() == input.size(1):
        raise InvalidValueError(
            f"Expected more than 1 value per channel when training: {input.shape}"
        )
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
    """Normalizes over the last dimensions, and then scales and shifts."""
    return aten("native_layer_norm", input, tuple(normalized_shape), weight, bias, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalizes each group of channels of each sample, and then scales and shifts."""
    _require_channels(input, weight, bias)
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
    """Normalizes each channel of each sample, by its own statistics or the running ones."""
    _require_channels(input, running_mean, running_var, weight, bias)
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
    """Divides by the root mean square of the last dimensions, and then scales."""
    return aten("rms_norm", input, tuple(normalized_shape), weight, eps)


def normalize(input: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the `p`-norm along `dim`, or by `eps` if that is larger."""
    return input / input.norm(p, dim, keepdim=True).clamp_min(eps)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`."""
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
    """`softmax(scale * query @ key.mT + attn_mask) @ value`. False in a mask hides a key."""
    options = attn_mask, dropout_p, is_causal, scale, enable_gqa
    return aten("scaled_dot_product_attention", query, key, value, *options)
