"""What the trace that is running knows of its options."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tilegrad_compiler.core.values import Placement

if TYPE_CHECKING:
    from tilegrad.frontends.interface import Frontend
    from tilegrad.options import Options
    from tilegrad_compiler.capture.recorder import Recorder


@dataclass
class Trace:
    recorder: Recorder
    frontend: Frontend
    options: Options
    blocks: dict[str, Placement] = field(default_factory=dict)
    automatic_ids: int = 0
    overlaps: list[tuple[str, Any, Any]] = field(default_factory=list)
    """"input" or "output", the value, and its `OverlapMode`."""


current_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)
