"""What scripts ask about IPUs. tilegrad never uses a real one."""

from __future__ import annotations

from tilegrad_compiler.errors import UsageError


def ipuHardwareIsAvailable(num_ipus: int = 1) -> bool:
    """Always False."""
    return False


def ipuHardwareVersion() -> int:
    """Always raises, as PopTorch does without hardware."""
    raise UsageError("Hardware not available. Ask ipuHardwareIsAvailable() first.")
