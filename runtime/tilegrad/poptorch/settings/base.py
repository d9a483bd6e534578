"""A set of named values that chainable setters change until it is frozen."""

from __future__ import annotations

import copy
import math
import os
from collections.abc import Iterable
from numbers import Integral, Real
from typing import Any, Self

from tilegrad_compiler.core.dtypes import BY_NAME, FLOAT16, FLOAT32, DType
from tilegrad_compiler.errors import FrozenError, InvalidValueError, UsageError


class Settings:
    """The base of `Options` and its groups. Values are read as attributes."""

    def __init__(self, **defaults: Any) -> None:
        self._frozen = False
        self._values = defaults

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_values"][name]
        except KeyError:
            raise AttributeError(f"The options have no setter or value {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        if not name.startswith("_"):
            self._require_editable()
            raise AttributeError(f"Options are changed by their setters, not by assigning {name}")
        super().__setattr__(name, value)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Values that the pickle's release did not have get their defaults."""
        type(self).__init__(self)
        self._frozen = state["_frozen"]
        self._values |= state["_values"]

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A copy is in use by no one, so it is editable."""
        memo[id(self)] = twin = object.__new__(type(self))
        vars(twin).update(copy.deepcopy(vars(self), memo), _frozen=False)
        return twin

    def __repr__(self) -> str:
        values = ", ".join(f"{name}={value!r}" for name, value in self._values.items())
        return f"{type(self).__name__}({values})"

    def _require_editable(self) -> None:
        if self._frozen:
            raise FrozenError("Can't modify frozen Options: they are in use. Edit a clone().")

    def _set(self, name: str, value: Any, kind: Any = object) -> Self:
        self._require_editable()
        self._values[name] = typed(name, value, kind)
        return self

    def _set_count(self, name: str, count: int) -> Self:
        self._require_editable()
        if typed(name, count, int) < 1:
            raise UsageError(f"{name} must be at least 1, not {count}.")
        return self._set(name, count, int)

    def _set_frozen(self, frozen: bool) -> None:
        self._frozen = frozen
        for group in self._values.values():
            if isinstance(group, Settings):
                group._set_frozen(frozen)


def typed(name: str, value: Any, kind: Any) -> Any:
    """The value, which must be of this kind. Any integer but a bool counts as an `int`."""
    if kind is int and isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if kind is int or not isinstance(value, kind):
        expected = getattr(kind, "__name__", kind)
        raise UsageError(f"Unexpected type {type(value)} for {name}: expected {expected}.")
    return value


def half_or_single(dtype: Any, kind: type[Exception] = InvalidValueError) -> DType:
    """Takes any library's float16 or float32, or its name."""
    found = BY_NAME.get(getattr(dtype, "__name__", str(dtype)).rpartition(".")[2])
    if found is None or found not in (FLOAT16, FLOAT32):
        raise kind(f"The type must be float16 or float32, not {dtype}.")
    return found


def proportion(name: str, value: Any) -> float:
    """A share of a tile's memory."""
    if not 0 <= typed(name, value, Real) < math.inf:
        raise InvalidValueError(f"{name} must be a share of the memory, such as 0.3, not {value}.")
    return float(value)


def strings(name: str, values: Iterable[str]) -> list[str]:
    """As a list. A lone string is refused, for it would be taken letter by letter."""
    if isinstance(values, str):
        raise UsageError(f"Unexpected type {str} for {name}: expected a list, as [{values!r}].")
    return [typed(name, value, str) for value in values]


def environment_number(variable: str, default: int, least: int = 1) -> int:
    """The whole number in an environment variable, if that is set."""
    text = os.environ.get(variable, str(default)).strip()
    if not (text.isdecimal() and int(text) >= least):
        raise InvalidValueError(f"{variable} must be a whole number from {least}, not {text!r}.")
    return int(text)
