"""Large results lie in the arena, since malloc would fetch fresh pages for them at each step."""

from __future__ import annotations

import ctypes
import math
from collections import deque
from collections.abc import Iterator, Sequence
from weakref import ref

import numpy as np

from tilegrad.backends.cpu.library import kernel_library
from tilegrad.backends.ports import Port
from tilegrad_compiler.core.dtypes import NDArray

_LEAST_FROM_THE_ARENA = 1 << 17  # bytes
_RECENT = 3


class _Run:
    """It lives while the run is among its program's latest."""


class LargeResults:
    def __init__(self, instruction_set: str | None) -> None:
        self._library, self._recent = kernel_library(instruction_set), deque[_Run](maxlen=_RECENT)

    def for_a_run(self, ports: Sequence[Port]) -> Iterator[tuple[Port, NDArray]]:
        self._recent.append(run := _Run())
        for y in ports:
            if (size := math.prod(y.shape) * y.dtype.itemsize) < _LEAST_FROM_THE_ARENA:
                yield y, np.empty(y.shape, y.dtype)
            else:
                yield y, np.ndarray(y.shape, y.dtype, np.asarray(_Loan(self._library, size, run)))


class _Loan:
    """What a loop drops as it goes serves the next step. What it has collected is the system's."""

    def __init__(self, library: ctypes.CDLL, size: int, run: _Run) -> None:
        self._give_back, self._size, self._run = library.GiveBack, size, ref(run)
        self._address = library.Borrow(size)
        if not self._address:
            raise MemoryError

    @property
    def __array_interface__(self) -> dict[str, object]:
        return {"data": (self._address, False), "shape": (self._size,), "typestr": "|u1"}

    def __del__(self) -> None:
        if self._address:
            self._give_back(self._address, 0 if self._run() else self._size)
