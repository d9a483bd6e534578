"""Whether the host has changed something that a trace depends on. Every call asks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tilegrad.backends._native import Watch
from tilegrad.frontends.interface import Tensor
from tilegrad_compiler.capture.attributes import AttributeRead
from tilegrad_compiler.capture.trees import Constant

_PLAIN = (bool, int, float, str)


def traits(tensors: Sequence[Tensor]) -> list[Any]:
    """All that a trace can learn about tensors."""
    return [(x.shape, x.dtype, x.requires_grad, tuple(x._backward_hooks or ())) for x in tensors]


class TraceWatch:
    """The attributes that a trace read, and the traits of the model's tensors."""

    def __init__(self, reads: Sequence[AttributeRead], tensors: list[Tensor]) -> None:
        self._reads, self._tensors, self._traits = reads, tensors, traits(tensors)
        self._tables = list({id(read.module): vars(read.module) for read in reads}.values())
        self._untouched = self._watch()

    def holds(self) -> bool:
        if self._untouched.holds():
            return True
        if traits(self._tensors) != self._traits:
            return False
        if not all(_same(vars(module).get(name), old) for module, name, old in self._reads):
            return False
        self._untouched = self._watch()
        return True

    def _watch(self) -> Watch:
        return Watch(self._tables, self._tensors, ["requires_grad", "_backward_hooks"])


def _same(new: Any, old: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return all(map(_same, new, old))
    return new is old or (isinstance(old, _PLAIN) and Constant(new) == Constant(old))
