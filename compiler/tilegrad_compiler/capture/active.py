"""The recorder that is running, if any. Asking imports nothing heavy."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    from tilegrad_compiler.capture.recorder import Recorder

active_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
_eager_losses: ContextVar[list[Any] | None] = ContextVar("losses", default=None)

Tensor = TypeVar("Tensor")


def note_loss(loss: Tensor, explicit: bool = False) -> Tensor:
    """Tells whoever listens that this is the result of a loss function."""
    if recorder := active_recorder.get():
        recorder.mark_loss(loss, explicit)
    elif (losses := _eager_losses.get()) is not None:
        losses.append(loss)
    return loss


@contextmanager
def noting_losses() -> Iterator[list[Any]]:
    """Lists the losses of eager code, in the order that a recorder would."""
    token = _eager_losses.set(losses := list[Any]())
    try:
        yield losses
    finally:
        _eager_losses.reset(token)
