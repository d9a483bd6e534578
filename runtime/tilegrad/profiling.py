"""PopTorch's tracepoints."""

from tilegrad.poptorch.profiling import Channel

__all__ = ["Channel"]
