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


_OWN: dict[Any, Callable[..., Any]] = {
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten.cholesky_inverse.default: _cholesky_inverse,
    aten.cholesky_solve.default: _cholesky_solve,
    aten.diagonal_scatter.default: partial(_scattered, torch.diagonal),
    aten.select_scatter.default: partial(_scattered, torch.select),
    aten.slice_scatter.default: partial(_scattered, aten.slice),
    aten._weight_norm_interface.default: _weight_norm,
}


def decomposition_of(operator: private.OpOverload) -> Callable[..., Any] | None:
    return _OWN.get(operator) or private.decomposition_of(operator)


def functional_form(operator: private.OpOverload) -> Callable[..., Any] | None:
    """For an operator that writes its result in place or to `out`."""
    name = private.names_of(operator)[0].removesuffix("_")
    return getattr(aten, name, None) if operator.namespace == "aten" else None
