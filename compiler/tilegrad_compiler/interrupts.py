"""Keeps Ctrl-C from leaving global state switched.

Python raises `KeyboardInterrupt` anywhere, also halfway into or out of a `with` block. That could
leave gradients off, or a model's weights replaced by stand-ins, for the rest of the process.
"""

from __future__ import annotations

import signal
from _thread import RLock
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from functools import partial
from threading import current_thread, main_thread
from types import FrameType
from typing import Any, Generic, TypeVar
from weakref import ref

T = TypeVar("T")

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


@contextmanager
def before_signals(act: Callable[[Callable[[], Any]], object]) -> Iterator[None]:
    """Hands each call of the user's own signal handlers to `act`, which is to make it."""
    numbers = signal.valid_signals() if current_thread() is main_thread() else ()
    handlers = {n: x for n in numbers if callable(x := signal.getsignal(n))}
    handlers = {
        n: x
        for n, x in handlers.items()
        if x is not signal.default_int_handler and not isinstance(x, _Holder)
    }

    def handle(number: int, frame: FrameType | None) -> None:
        act(partial(handlers[number], number, frame))  # type: ignore[index]

    try:
        for number in handlers:
            signal.signal(number, handle)
        yield
    finally:
        for number, handler in handlers.items():
            if signal.getsignal(number) is handle:
                signal.signal(number, handler)


@contextmanager
def holding_signals() -> Iterator[None]:
    """Other handlers than Ctrl-C's, which may use tensors, wait for the end or a second signal."""
    waiting: list[Callable[[], Any]] = []
    try:
        with (
            holding_ctrl_c(),
            before_signals(lambda call: call() if waiting else waiting.append(call)),
        ):
            yield
    finally:
        for call in waiting:
            call()


class _Block(RLock):  # type: ignore[misc]
    """A lock is entered and left in C, so it is held exactly while its `with` block runs."""

    value: Any


class Scoped(Generic[T]):
    """A thread's variable with a value for each `with` block. It has nothing to put back."""

    def __init__(self, default: T) -> None:
        self._default = default
        self._blocks: ContextVar[tuple[ref[Any], ...]] = ContextVar("blocks", default=())

    def get(self) -> T:
        for weak in self._blocks.get():
            if (block := weak()) and block._is_owned():
                return block.value  # type: ignore[no-any-return]
        return self._default

    def using(self, value: T) -> AbstractContextManager[Any]:
        (block := _Block()).value = value
        self._blocks.set((ref(block), *[weak for weak in self._blocks.get() if weak()]))
        return block
