"""For operators without a function of ours: PyTorch code that says them in other operators."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch import private

aten = torch.ops.aten

USER_DEFINED: dict[str, Callable[..., Any]] = {}
"""By the name that errors give, such as `aten::igamma`. These come before all others."""


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    norms = torch.linalg.vector_norm(v.float() if v.itemsize < 4 else v, 2, others, keepdim=True)
    norms = norms if others else v.abs()
    return (v * (g / norms)).to(v.dtype), norms.reshape(g.shape)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    lower = lower - lower.detach().triu(1)  # PyTorch ignores that half, but gives it a gradient
    return torch.inverse(lower @ lower.mT) @ b


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    return _cholesky_solve(torch.eye(factor.shape[-1], dtype=factor.dtype), factor, upper)


def _scattered(view: Callable[..., Tensor], x: Tensor, part: Tensor, *where: Any) -> Tensor:
    view(y := x.clone(), *where).copy_(part)
    return y


def _with_gradients(x: Tensor, axes: list[int], mean: Tensor, rstd: Tensor) -> list[Tensor]:
    """A norm's saved statistics have none, but the gradient of its gradient needs them."""
    variance, centre = (
        s.reshape(mean.shape) for s in torch.var_mean(x.to(rstd.dtype), axes, correction=0)
    )
    moved = (1 + rstd.square() * (variance - variance.detach())).rsqrt()
    return [mean + (centre - centre.detach()), rstd * moved]


def _layer_norm_backward(
    g: Tensor, x: Tensor, shape: list[int], mean: Tensor, rstd: Tensor, *rest: Any
) -> Any:
    statistics = _with_gradients(x, list(range(-len(shape), 0)), mean, rstd)
    return private.layer_norm_backward(g, x, shape, *statistics, *rest)


def _batch_norm_backward(g: Tensor, x: Tensor, *rest: Any) -> Any:
    before, statistics, (is_training, *after) = rest[:3], list(rest[3:5]), rest[5:]
    if is_training:
        statistics = _with_gradients(x, [0, *range(2, x.ndim)], *statistics)
    return private.batch_norm_backward(g, x, *before, *statistics, is_training, *after)


def _flash_attention(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: float = 0, is_causal: bool = False, **settings: Any
) -> tuple[Tensor, Tensor]:
    """PyTorch's own decomposition gives the weights in the place of their logarithmic sum."""
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    scale, mask = settings.get("scale"), settings.get("attn_mask")
    scores = q @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    scores = scores if mask is None else scores + mask
    if is_causal:
        scores = scores.where(torch.ones_like(scores, dtype=torch.bool).tril(), -torch.inf)
    return aten._safe_softmax(scores, -1) @ v, scores.logsumexp(-1)


_OWN: dict[Any, Callable[..., Any]] = {
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten.allclose.default: lambda *args, **kwargs: bool(torch.isclose(*args, **kwargs).all()),
    aten._convolution.default: lambda *args: aten.convolution(*args[:9]),
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten.batch_norm_backward.default: lambda *args: _batch_norm_backward(*args[:-1]),
    aten.cholesky_inverse.default: _cholesky_inverse,
    aten.cholesky_solve.default: _cholesky_solve,
    aten.diagonal_scatter.default: partial(_scattered, torch.diagonal),
    aten.native_batch_norm_backward.default: _batch_norm_backward,
    aten.native_layer_norm_backward.default: _layer_norm_backward,
    aten._scaled_dot_product_flash_attention_for_cpu.default: _flash_attention,
    aten.select_scatter.default: partial(_scattered, torch.select),
    aten.slice_scatter.default: partial(_scattered, aten.slice),
    aten._weight_norm_interface.default: _weight_norm,
}


def decomposition_of(operator: private.OpOverload) -> Callable[..., Any] | None:
    return _OWN.get(operator) or private.decomposition_of(operator)


def functional_form(operator: private.OpOverload) -> Callable[..., Any] | None:
    """For an operator that writes its result in place or to `out`."""
    name = private.names_of(operator)[0]
    name = name.replace("__i", "__") if name.startswith("__i") else name.removesuffix("_")
    return getattr(aten, name, None) if operator.namespace == "aten" else None
