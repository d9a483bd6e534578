"""For operators without a function of ours: PyTorch code that says them in other operators."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch import private

aten = torch.ops.aten

USER_DEFINED: dict[str, Callable[..., Any]] = {}
"""By the name that errors give, such as `aten::igamma`. These come before all others."""

# PyTorch's decompositions of these have the right values but other gradients.
_MISLEADING: frozenset[str] = frozenset()


def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> tuple[Tensor, Tensor]:
    others = [axis for axis in range(v.ndim) if axis != dim % v.ndim]
    norms = torch.linalg.vector_norm(v.float() if v.itemsize < 4 else v, 2, others, keepdim=True)
    norms = norms if others else v.abs()
    return (v * (g / norms)).to(v.dtype), norms.reshape(g.shape)


def _cholesky_solve(b: Tensor, factor: Tensor, upper: bool = False) -> Tensor:
    lower = factor.mT if upper else factor
    halfway = torch.linalg.solve_triangular(lower, b, upper=False)
    return torch.linalg.solve_triangular(lower.mT, halfway, upper=True)


_OWN: dict[Any, Callable[..., Any]] = {
    aten.equal.default: lambda a, b: a.shape == b.shape and bool((a == b).all()),
    aten._is_all_true.default: torch.all,
    aten._is_any_true.default: torch.any,
    aten._weight_norm_interface.default: _weight_norm,
}


def decomposition_of(operator: private.OpOverload) -> Callable[..., Any] | None:
    if operator.name() in _MISLEADING:
        return None
    return _OWN.get(operator) or private.decomposition_of(operator)


def functional_form(operator: private.OpOverload) -> Callable[..., Any] | None:
    """For an operator that writes its result in place or to `out`."""
    name = private.names_of(operator)[0].removesuffix("_")
    return getattr(aten, name, None) if operator.namespace == "aten" else None
