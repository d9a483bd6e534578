"""The trace that is running: its options, its blocks, and the hints that are in force."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.core.values import Placement, Value

if TYPE_CHECKING:
    from tilegrad.frontends.interface import Frontend
    from tilegrad.poptorch.options import Options
    from tilegrad_compiler.capture.recorder import Recorder


@dataclass
class Trace:
    """What the functions inside `forward` read, and what they note for later checks."""

    recorder: Recorder
    frontend: Frontend
    options: Options
    blocks: dict[str, Placement] = field(default_factory=dict)
    automatic_ids: int = 0
    overlapped_inputs: list[Value] = field(default_factory=list)
    overlapped_outputs: list[Value] = field(default_factory=list)


current_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Hinting:
    """The steps traced inside `with` have the hints in their origin."""

    def __init__(self, **hints: Any) -> None:
        self._hints = hints
        self._outer: list[tuple[tuple[str, Any], ...]] = []

    def __enter__(self) -> Self:
        if trace := current_trace.get():
            self._outer.append(outer := trace.recorder.hints)
            trace.recorder.hints = tuple(self._merged(dict(outer)).items())
        return self

    def __exit__(self, *_: object) -> None:
        if trace := current_trace.get():
            trace.recorder.hints = self._outer.pop()

    def _merged(self, outer: dict[str, Any]) -> dict[str, Any]:
        return outer | self._hints


def isRunningOnIpu() -> bool:
    """Whether `forward` is being traced, rather than run eagerly."""
    return active_recorder.get() is not None
