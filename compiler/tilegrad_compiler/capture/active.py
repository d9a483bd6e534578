"""The recorder that is running, if any. Asking imports nothing heavy."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tilegrad_compiler.capture.recorder import Recorder

active_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)
