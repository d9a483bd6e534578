"""Replaces parts of a library for the thread that is tracing, and for no other."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias
from unittest.mock import patch

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.recorder import Recorder

Patch: TypeAlias = tuple[Any, str, Callable[..., Any]]
"""An owner, the name of its function, and `ours(recorder, original, *args, **kwargs)`."""


@contextmanager
def patched(recorder: Recorder, patches: Iterable[Patch]) -> Iterator[None]:
    owner_of_trace = weakref.ref(recorder)  # a guard may keep a function that it saw called

    def in_this_thread(original: Any, ours: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            if (active := active_recorder.get()) and active is owner_of_trace():
                return ours(active, original, *args, **kwargs)
            return original(*args, **kwargs)

        return call

    with ExitStack() as stack:
        for owner, name, ours in patches:
            stack.enter_context(
                patch.object(owner, name, in_this_thread(getattr(owner, name), ours))
            )
        yield
