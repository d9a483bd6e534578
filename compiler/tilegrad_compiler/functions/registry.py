"""The functions by ATen name, which is `add` for all overloads or `max.dim` for one."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

Body = TypeVar("Body", bound=Callable[..., Any])


class Function(NamedTuple):
    body: Callable[..., Any]
    writes: tuple[int, ...]
    """Arguments that it updates. Their new values, or None, follow its other results."""


FUNCTIONS: dict[str, Function] = {}


def function(*names: str, writes: tuple[int, ...] = ()) -> Callable[[Body], Body]:
    """Registers a function under the given names, or else its own less a trailing underscore."""

    def register(body: Body) -> Body:
        for name in names or (body.__name__.rstrip("_"),):
            assert name not in FUNCTIONS, name
            FUNCTIONS[name] = Function(body, writes)
        return body

    return register
