"""The trace that is running: its options, its blocks, and the hints that are in force."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.core.values import Origin, Placement, Value
from tilegrad_compiler.errors import Error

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
    placement: Placement | None = field(default_factory=Placement)
    """None after a block has ended."""
    hints: tuple[tuple[str, Any], ...] = ()
    pushed_scopes: list[Hinting] = field(default_factory=list)
    overlapped_inputs: list[Value] = field(default_factory=list)
    overlapped_outputs: list[Value] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.recorder.annotate = self._placed
        self.recorder.excluded_paths = self.options.source_location_excludes

    def _placed(self, origin: Origin) -> Origin:
        if self.placement is None:
            raise Error(
                "No active Block: put this line in one, as the lines before it are.", str(origin)
            )
        return origin._replace(placement=self.placement, hints=self.hints)

    @contextmanager
    def outside_blocks(self) -> Iterator[None]:
        """For steps that need no block of their own, and stay with the one before."""
        placement = self.placement
        self.placement = placement or self.recorder.builder.origin.placement
        yield
        self.placement = placement


current_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


class Hinting:
    """The steps traced inside `with` have the hints in their origin."""

    def __init__(self, **hints: Any) -> None:
        self._hints = hints
        self._outer: list[tuple[tuple[str, Any], ...]] = []

    def __enter__(self) -> Self:
        if trace := current_trace.get():
            self._outer.append(outer := trace.hints)
            trace.hints = tuple(self._merged(dict(outer)).items())
        return self

    def __exit__(self, *_: object) -> None:
        if trace := current_trace.get():
            trace.hints = self._outer.pop()

    def _merged(self, outer: dict[str, Any]) -> dict[str, Any]:
        return outer | self._hints


def isRunningOnIpu() -> bool:
    """Whether `forward` is being traced, rather than run eagerly."""
    return active_recorder.get() is not None
