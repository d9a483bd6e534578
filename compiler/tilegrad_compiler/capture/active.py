"""The recorder that is running, if any. Asking imports nothing heavy."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilegrad_compiler.capture.recorder import Recorder

active_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
around_host_calls: ContextVar[Callable[[], AbstractContextManager[None]]] = ContextVar(
    "around_host_calls", default=nullcontext
)
"""What the host's part of a step is to run in, whether it is traced or called eagerly."""
