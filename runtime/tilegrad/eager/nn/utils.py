"""Gradient clipping, under the names of `torch.nn.utils`."""

from __future__ import annotations

from collections.abc import Iterable

from tilegrad.eager._core.context import no_grad
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.creation import zeros
from tilegrad.eager._ops.joins import stack
from tilegrad_compiler.errors import Error

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


def _gradients(parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else parameters
    return [x.grad for x in listed if x.grad is not None]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
) -> Tensor:
    """Scales the gradients down together, and returns the norm that they had."""
    if not (gradients := _gradients(parameters)):
        return zeros(())
    total = stack([g.norm(float(norm_type)) for g in gradients]).norm(float(norm_type))
    if error_if_nonfinite and not total.isfinite():
        raise Error("The total norm of the gradients is non-finite, so they cannot be clipped.")
    scale = (max_norm / (total + 1e-6)).clamp(max=1.0)
    for g in gradients:
        g.mul_(scale)
    return total


@no_grad()
def clip_grad_value_(parameters: Tensor | Iterable[Tensor], clip_value: float) -> None:
    """Limits each element of the gradients to `clip_value` either side of zero."""
    for g in _gradients(parameters):
        g.clamp_(-clip_value, clip_value)
