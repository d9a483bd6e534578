"""A model has one training executor at a time, which lends it two of its methods."""

from __future__ import annotations

import gc
from typing import Any
from weakref import WeakValueDictionary

from tilegrad_compiler.errors import Error

_trainers: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _LentMethod:
    """Exists only for a claimed model. It lives on the class, so no copy or pickle carries it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __get__(self, model: Any, kind: type) -> Any:
        if (executor := _trainers.get(id(model))) is None:
            raise AttributeError(self._name)
        return getattr(executor, self._name)


def lend_methods(module_type: type) -> None:
    for name in ("destroy", "copyWeightsToHostIfNeeded"):
        setattr(module_type, name, _LentMethod(name))


def claim(model: Any, executor: Any) -> None:
    key = id(model)
    if _trainers.get(key) is executor:
        return
    if key in _trainers:
        gc.collect()  # the other one may be garbage already
    if _trainers.setdefault(key, executor) is not executor:
        raise Error(
            "Model has already been wrapped in trainingModel. Call destroy() on that "
            "executor first, or give it the new optimizer with setOptimizer."
        )


def release(model: Any, executor: Any) -> None:
    if _trainers.get(id(model)) is executor:
        del _trainers[id(model)]
