"""Functions for use inside `forward`. They work in eager code too."""

from __future__ import annotations

from typing import Literal, TypeVar

from tilegrad_compiler.capture.active import active_recorder, note_loss
from tilegrad_compiler.errors import UsageError

Tensor = TypeVar("Tensor")


def identity_loss(x: Tensor, reduction: Literal["sum", "mean", "none"]) -> Tensor:
    """Reduces `x` and marks the result as the value to minimise."""
    if reduction not in ("sum", "mean", "none"):
        raise UsageError(f"reduction must be 'sum', 'mean' or 'none', not {reduction!r}.")
    loss: Tensor = x if reduction == "none" else getattr(x, reduction)()
    return note_loss(loss, explicit=True)


def isRunningOnIpu() -> bool:
    """Whether `forward` is being traced, rather than run eagerly."""
    return active_recorder.get() is not None
