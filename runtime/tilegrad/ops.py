"""Functions for use inside `forward`. They work in eager code too."""

from __future__ import annotations

from typing import Literal, TypeVar

from tilegrad.in_forward.blocks import BeginBlock, Block, BlockFunction, removeBlocks
from tilegrad.in_forward.control import (
    cond,
    ctc_beam_search_decoder,
    dynamic_slice,
    dynamic_update,
    for_loop,
    fps,
    nearest,
)
from tilegrad.in_forward.hints import (
    Attribute,
    MultiConv,
    NameScope,
    nop,
    recomputationCheckpoint,
    serializedMatMul,
    set_available_memory,
    set_overlap_for_input,
    set_overlap_for_output,
)
from tilegrad.in_forward.host import CPU, custom_op, ipu_print_tensor
from tilegrad_compiler.capture.active import active_recorder, note_loss
from tilegrad_compiler.errors import UsageError

__all__ = [
    "CPU",
    "Attribute",
    "BeginBlock",
    "Block",
    "BlockFunction",
    "MultiConv",
    "NameScope",
    "cond",
    "ctc_beam_search_decoder",
    "custom_op",
    "dynamic_slice",
    "dynamic_update",
    "for_loop",
    "fps",
    "identity_loss",
    "ipu_print_tensor",
    "isRunningOnIpu",
    "nearest",
    "nop",
    "recomputationCheckpoint",
    "removeBlocks",
    "serializedMatMul",
    "set_available_memory",
    "set_overlap_for_input",
    "set_overlap_for_output",
]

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
