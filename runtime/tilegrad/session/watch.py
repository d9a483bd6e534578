"""Whether the host has changed something that a trace depends on. Every call asks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from tilegrad._native import watch
from tilegrad.frontends.interface import Tensor
from tilegrad_compiler.capture.attributes import Read


def traits(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a trace can learn about tensors."""
    return [(x.shape, x.dtype, x.requires_grad, tuple(x._backward_hooks or ())) for x in tensors]


class TraceWatch:
    """The attributes that a trace read, and the traits of the model's tensors."""

    def __init__(self, reads: Sequence[Read], tensors: list[Tensor]) -> None:
        self._reads, self._tensors, self._traits = reads, tensors, traits(tensors)
        self._tables = list({id(read.table): read.table for read in reads}.values())
        self._untouched = self._watch()

    def holds(self) -> bool:
        if self._untouched():
            return True
        if traits(self._tensors) != self._traits:
            return False
        if not all(read.holds() for read in self._reads):
            return False
        self._untouched = self._watch()
        return True

    def _watch(self) -> Callable[[], bool]:
        return watch(self._tables, self._tensors, ["requires_grad", "_backward_hooks"])
