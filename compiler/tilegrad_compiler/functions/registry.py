"""The functions by ATen name, which is `add` for all overloads or `max.dim` for one."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeVar

Body = TypeVar("Body", bound=Callable[..., Any])


class Function(NamedTuple):
    body: Callable[..., Any]
    writes: tuple[int, ...]
    """Arguments that it updates. Their new values, or None, follow its other results."""

    def accepts(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """False for an overload of the same name that it was not written for."""
        try:
            _signature(self.body).bind(*args, **kwargs)
        except TypeError:
            return False
        return True


_signature = cache(inspect.signature)

FUNCTIONS: dict[str, Function] = {}
FAMILIES: dict[str, str] = {}
"""The module that registers each, for the manual."""


def function(*names: str, writes: tuple[int, ...] = ()) -> Callable[[Body], Body]:
    """Registers a function under the given names, or else its own less a trailing underscore."""
    family = sys._getframe(1).f_globals["__name__"].rpartition(".")[2]

    def register(body: Body) -> Body:
        for name in names or (body.__name__.rstrip("_"),):
            assert name not in FUNCTIONS, name
            FUNCTIONS[name], FAMILIES[name] = Function(body, writes), family
        return body

    return register


def function_for(name: str, overload: str) -> Function | None:
    """An in-place form such as `add_` has the function of `add`, unless it has its own."""
    plain = name if name.endswith("__") else name.removesuffix("_")
    keys = (name, f"{plain}.{overload or 'default'}", plain)
    return next((FUNCTIONS[key] for key in keys if key in FUNCTIONS), None)
