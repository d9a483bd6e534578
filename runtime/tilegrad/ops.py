"""Functions for use inside `forward`. They work in eager code too."""

from tilegrad.poptorch.in_forward.blocks import BeginBlock, Block, BlockFunction, removeBlocks
from tilegrad.poptorch.in_forward.context import isRunningOnIpu
from tilegrad.poptorch.in_forward.control import (
    cond,
    ctc_beam_search_decoder,
    dynamic_slice,
    dynamic_update,
    for_loop,
    fps,
    nearest,
)
from tilegrad.poptorch.in_forward.hints import (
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
from tilegrad.poptorch.in_forward.host import CPU, custom_op, ipu_print_tensor
from tilegrad.poptorch.in_forward.losses import identity_loss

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
