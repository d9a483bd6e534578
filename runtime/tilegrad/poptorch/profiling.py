"""PopTorch's tracepoints, which feed a tool of its SDK. Here they do nothing."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import TypeVar

Instrumented = TypeVar("Instrumented")


class Channel:
    """A named group of tracepoints."""

    def __init__(self, name: str) -> None:
        self.name = name

    def tracepoint(self, name: str) -> AbstractContextManager[None]:
        """A context that does nothing."""
        return nullcontext()

    def instrument(self, obj: Instrumented, *methods: str) -> Instrumented:
        """Gives the object back as it is."""
        return obj
