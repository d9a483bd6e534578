"""Frees what compiling leaves behind, before the first step needs the memory."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_return_free_pages = getattr(ctypes.CDLL(None), "malloc_trim", bool)  # only glibc keeps them


@contextmanager
def collecting_at_the_end() -> Iterator[None]:
    """Graphs are full of cycles. Kept young, they go in a quick pass, not in a rare full one."""
    was_enabled = gc.isenabled()
    try:
        gc.disable()
        yield
    finally:
        if was_enabled:
            gc.enable()
        gc.collect(0)
        _return_free_pages(0)
