"""Reuses a module's graph when it is asked for the same one again."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from tilegrad.xl import signatures
from tilegrad.xl.graph import gir
from tilegrad.xl.tensor import Tensor, TensorSpec

Built = TypeVar("Built")


class GraphCache:
    """Modules may share one. Each keeps its own graphs, as its attributes may differ."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, Any] = {}

    def _get(
        self,
        fn: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        build: Callable[[], Built],
    ) -> Built:
        call = signatures.bind(fn, args, kwargs)
        call.apply_defaults()
        key = (gir(), fn, _frozen(call.arguments))
        if key not in self._entries:
            self._entries[key] = build()
        built: Built = self._entries[key]
        return built


def _frozen(value: Any) -> Hashable:
    """Equal for arguments that give the same graph."""
    if isinstance(value, Tensor | TensorSpec):
        return TensorSpec(value.shape, value.dtype), value.meta_shape
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.tobytes()
    if isinstance(value, list | tuple):
        return type(value), *map(_frozen, value)
    if isinstance(value, dict):
        return dict, *map(_frozen, value.items())
    return (type(value), value) if isinstance(value, Hashable) else object()
