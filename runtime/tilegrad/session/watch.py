"""Cheap checks, made at every call, for whether the host has changed something."""

from __future__ import annotations

from collections.abc import Collection
from operator import is_
from typing import Any

from tilegrad.backends._native import ContentWatch
from tilegrad_compiler.capture.attributes import AttributeRead
from tilegrad_compiler.capture.trees import Constant

__all__ = ["AttributeWatch", "ContentWatch"]

_PLAIN = (bool, int, float, str)


class AttributeWatch:
    """Whether the attributes that a trace read still have their values."""

    def __init__(self, reads: Collection[AttributeRead]) -> None:
        self._tables = [vars(read.module) for read in reads]
        self._names = [read.name for read in reads]
        self._values = [read.value for read in reads]

    def holds(self) -> bool:
        values = list(map(dict.get, self._tables, self._names))
        return all(map(is_, values, self._values)) or all(map(_same, values, self._values))


def _same(new: Any, old: Any) -> bool:
    if isinstance(old, tuple) and isinstance(new, tuple) and len(old) == len(new):
        return all(map(_same, new, old))
    return new is old or (isinstance(old, _PLAIN) and Constant(new) == Constant(old))
