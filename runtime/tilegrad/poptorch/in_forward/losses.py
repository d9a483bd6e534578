"""Marks the loss."""

from __future__ import annotations

from typing import Literal, TypeVar

from tilegrad_compiler.errors import UsageError
from tilegrad_compiler.training.loss import note_loss

Tensor = TypeVar("Tensor")


def identity_loss(x: Tensor, reduction: Literal["sum", "mean", "none"]) -> Tensor:
    """Reduces `x` and marks the result as the value to minimise."""
    if reduction not in ("sum", "mean", "none"):
        raise UsageError(f"reduction must be 'sum', 'mean' or 'none', not {reduction!r}.")
    loss: Tensor = x if reduction == "none" else getattr(x, reduction)()
    return note_loss(loss, explicit=True)
