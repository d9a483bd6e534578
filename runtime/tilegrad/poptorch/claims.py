"""A model's latest training executor lends it two methods. On an IPU, there can be no other."""

from __future__ import annotations

import gc
from typing import Any
from weakref import WeakValueDictionary, ref

from tilegrad_compiler.errors import Error

_LENT = ("destroy", "copyWeightsToHostIfNeeded")
_trainers: WeakValueDictionary[int, Any] = WeakValueDictionary()


class _LentMethod:
    """Keeps no executor alive. It is None in copies, so a pickle loads without tilegrad."""

    def __init__(self, executor: Any, name: str) -> None:
        self._executor, self._name = ref(executor), name

    def __call__(self) -> Any:
        executor = self._executor()
        return None if executor is None else getattr(executor, self._name)()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()


def claim(model: Any, executor: Any, is_exclusive: bool) -> None:
    key = id(model)
    if _trainers.get(key) is executor:
        return
    if is_exclusive and key in _trainers:
        gc.collect()  # the other one may be garbage already
    if is_exclusive and key in _trainers:
        raise Error(
            "Model has already been wrapped in trainingModel. Call destroy() on that "
            "executor first, or give it the new optimizer with setOptimizer."
        )
    _trainers[key] = executor
    for name in _LENT:
        if isinstance(getattr(model, name, None), _LentMethod | None):  # the model's own stays
            vars(model)[name] = _LentMethod(executor, name)


def release(model: Any, executor: Any) -> None:
    if _trainers.get(id(model)) is executor:
        del _trainers[id(model)]
        for name in _LENT:
            if isinstance(vars(model).get(name), _LentMethod):
                del vars(model)[name]
