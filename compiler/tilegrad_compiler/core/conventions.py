"""Where programs for IPUs rely on something other than PyTorch's meaning."""

from contextvars import ContextVar

as_on_ipu: ContextVar[bool] = ContextVar("as_on_ipu", default=False)
"""Whether a mean loss over no labels is 0, and calls work that only PopTorch takes."""
