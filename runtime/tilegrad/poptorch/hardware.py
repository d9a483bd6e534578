"""What scripts ask about IPUs. tilegrad never uses a real one."""

from __future__ import annotations

from tilegrad.aliases import has_sdk
from tilegrad.poptorch.options import Options
from tilegrad_compiler.errors import UsageError

_MK1_TILES = 1216


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Always False."""
    return False


def ipuHardwareVersion() -> int:
    """The default target's 1, 2 or 21 under `tilegrad run`. Elsewhere it raises."""
    from tilegrad_sim.targets.target import Target

    if not has_sdk():
        raise UsageError("Hardware not available. Ask ipuHardwareIsAvailable() first.")
    target = Target.load(Options().ipu_target)
    return 21 if target.quarter_macs else 1 if target.tiles == _MK1_TILES else 2
