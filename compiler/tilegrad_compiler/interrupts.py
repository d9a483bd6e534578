"""Makes Ctrl-C wait while global state is switched.

Python raises `KeyboardInterrupt` anywhere, also halfway into or out of a `with` block. That could
leave gradients off, or a model's weights replaced by stand-ins, for the rest of the process.
"""

from __future__ import annotations

import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from threading import current_thread, main_thread
from types import FrameType
from typing import Any

_waiting: list[Callable[[], Any]] = []


def answer_ctrl_c() -> None:
    """Call it often, at places where an ordinary exception could be raised too."""
    if _waiting and current_thread() is main_thread():
        _waiting.pop()()


class _Holder:
    def __init__(self, handler: Callable[[int, FrameType | None], Any]) -> None:
        self._handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _waiting:
            answer_ctrl_c()
        else:
            _waiting.append(partial(self._handler, number, frame))


@contextmanager
def holding_ctrl_c() -> Iterator[None]:
    """It waits for `answer_ctrl_c` or the end. A second one does not, and so ends endless code."""
    usual = signal.getsignal(signal.SIGINT)
    if current_thread() is not main_thread() or not callable(usual) or isinstance(usual, _Holder):
        yield
        return
    signal.signal(signal.SIGINT, _Holder(usual))
    try:
        yield
    finally:
        try:
            signal.signal(signal.SIGINT, usual)
        finally:
            answer_ctrl_c()
