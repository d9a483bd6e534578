"""Multi-head attention, and the transformer encoder that is built of it."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import Any

from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager.nn import functional as F
from tilegrad.eager.nn import init
from tilegrad.eager.nn._containers import ModuleList
from tilegrad.eager.nn._linear import Linear, Weighted
from tilegrad.eager.nn._module import Module
from tilegrad.eager.nn._norms import LayerNorm
from tilegrad.eager.nn._stateless import Dropout
from tilegrad_compiler.operators.table import require


def _additive(mask: Tensor, like: Tensor) -> Tensor:
    """True in a boolean mask hides a key."""
    if mask.is_floating_point():
        return mask
    return like.new_zeros(mask.shape).masked_fill(mask, -math.inf)


class MultiheadAttention(Weighted):
    """Attention between projected queries, keys and values. True in a mask hides a key."""

    _shown = "embed_dim num_heads"

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        require(embed_dim % num_heads == 0, "embed_dim must be divisible by num_heads.")
        self.embed_dim, self.kdim, self.vdim = embed_dim, kdim or embed_dim, vdim or embed_dim
        self.num_heads, self.head_dim = num_heads, embed_dim // num_heads
        self.dropout, self.batch_first = dropout, batch_first
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        packed = self.kdim == self.vdim == embed_dim
        self._add_weights(
            device,
            dtype,
            in_proj_weight=(3 * embed_dim, embed_dim) if packed else None,
            q_proj_weight=None if packed else (embed_dim, embed_dim),
            k_proj_weight=None if packed else (embed_dim, self.kdim),
            v_proj_weight=None if packed else (embed_dim, self.vdim),
            in_proj_bias=(3 * embed_dim,) if bias else None,
        )

    def reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                init.zeros_(parameter)
            elif name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, with `need_weights`, how much each query attends to each key."""
        require(attn_mask is not None or not is_causal, "is_causal only describes an attn_mask.")
        batched = query.ndim == 3
        q, k, v = self._heads(query, key, value)
        mask = None if attn_mask is None else _additive(attn_mask, q)
        if mask is not None and mask.ndim == 3:
            mask = mask.unflatten(0, (q.size(0), self.num_heads))
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q).reshape(q.size(0), 1, 1, k.size(2))
            mask = padding if mask is None else mask + padding
        rate, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), rate)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights.squeeze(0)
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, rate)
        joined = mixed.transpose(1, 2).flatten(2)
        if not (batched and self.batch_first):
            joined = joined.transpose(0, 1) if batched else joined.squeeze(0)
        return self.out_proj(joined), weights

    def _heads(self, *inputs: Tensor) -> list[Tensor]:
        """The projected query, key and value, as [batch, heads, length, width]."""
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if self.in_proj_weight is None else self.in_proj_weight.chunk(3)
        biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
        heads = []
        for x, weight, bias in zip(inputs, weights, biases, strict=True):
            y = F.linear(x, weight, bias).unflatten(-1, (self.num_heads, self.head_dim))
            if x.ndim == 2:
                heads.append(y.unsqueeze(0).transpose(1, 2))
            else:
                heads.append(y.transpose(1, 2) if self.batch_first else y.permute(1, 2, 0, 3))
        return heads


class TransformerEncoderLayer(Module):
    """Self-attention and then two linear layers, each part with a residual and a norm."""

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: Any = None,
    ) -> None:
        super().__init__()
        shared: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, batch_first=batch_first, **shared
        )
        self.linear1 = Linear(d_model, dim_feedforward, **shared)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **shared)
        self.norm1, self.norm2 = (LayerNorm(d_model, layer_norm_eps, **shared) for _ in range(2))
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.norm_first = norm_first
        require(callable(activation) or activation in ("relu", "gelu"), "Use 'relu' or 'gelu'.")
        self.activation = getattr(F, activation) if isinstance(activation, str) else activation

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        def attend(x: Tensor) -> Any:
            options = src_key_padding_mask, False, src_mask
            return self.dropout1(self.self_attn(x, x, x, *options, is_causal=is_causal)[0])

        def feed_forward(x: Tensor) -> Any:
            return self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))

        for block, norm in ((attend, self.norm1), (feed_forward, self.norm2)):
            src = src + block(norm(src)) if self.norm_first else norm(src + block(src))
        return src


class TransformerEncoder(Module):
    """`num_layers` copies of a layer. It never uses nested tensors."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
    ) -> None:
        super().__init__()
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(num_layers))
        self.num_layers, self.norm = num_layers, norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Any:
        for layer in self.layers:
            src = layer(src, mask, src_key_padding_mask, bool(is_causal))
        return src if self.norm is None else self.norm(src)
