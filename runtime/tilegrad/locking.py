"""One thread at a time in an executor, also across a fork and at exit."""

from __future__ import annotations

import atexit
import os
import threading
from weakref import WeakSet

_LONGEST_WAIT = 10  # seconds


class Locked:
    def __init__(self) -> None:
        self._lock = threading.RLock()
        _all.add(self)


_all: WeakSet[Locked] = WeakSet()


def _unlock_all() -> None:
    """A forked child lacks the threads that held the locks."""
    for owner in _all:
        owner._lock = threading.RLock()


def _shut_out_other_threads() -> None:
    """Python aborts if it has to end a daemon thread that is inside onnxruntime."""
    ours = threading.RLock()
    ours.acquire()
    for owner in list(_all):
        theirs, owner._lock = owner._lock, ours
        theirs.acquire(timeout=_LONGEST_WAIT)


os.register_at_fork(after_in_child=_unlock_all)
atexit.register(_shut_out_other_threads)
