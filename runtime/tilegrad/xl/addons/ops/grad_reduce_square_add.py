"""A gradient's share of the global norm."""

from __future__ import annotations

from tilegrad.xl import dtypes, ops
from tilegrad.xl.tensor import Tensor


def grad_reduce_square_add(t: Tensor, loss_scaling: float | Tensor = 1.0) -> Tensor:
    """The sum of the squares of `t / loss_scaling`, in float32."""
    if isinstance(loss_scaling, Tensor):
        loss_scaling = ops.cast(loss_scaling, dtypes.float32)
    unscaled = ops.cast(t, dtypes.float32) / loss_scaling
    return ops.sum(unscaled * unscaled)
