"""Follows the arithmetic that `forward` does on Python numbers, to repeat it on other values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial, partialmethod
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.core.dtypes import NDArray

NUMBERS = (int, float, np.float64)


class Feed(NamedTuple):
    """A number that meets a tensor, and so is an input of the program."""

    place: int
    host: Tensor
    array: NDArray


class Tape:
    """Its first places hold the numbers that it starts from."""

    def __init__(self, numbers: Sequence[Any], frontend: Frontend) -> None:
        self._frontend, self._values = frontend, list(numbers)
        self._lines: list[tuple[Callable[..., Any], Sequence[Any]]] = []
        self.feeds: list[Feed] = []
        self.latest = self._values
        """The values for the call that is being made."""
        self.is_open, self.is_whole = True, True
        """It is not whole once a value has been used in a way that it cannot follow."""

    def replay(self, numbers: Sequence[Any]) -> bool:
        """Whether all comparisons come out as they did. If so, the feeds have the new values."""
        values = list(numbers)
        try:
            for function, operands in self._lines:
                values.append(function(*(_resolved(x, values) for x in operands)))
        except (ArithmeticError, TypeError):
            return False
        for new, old in zip(values, self._values, strict=True):
            if type(new) is not type(old) or (type(old) not in NUMBERS and new != old):
                return False
        for place, _, array in self.feeds:
            array[...] = values[place]
        self.latest = values
        return True

    def value(self, number: Number) -> Any:
        return self._values[number.place]

    def apply(self, function: Callable[..., Any], *operands: Any) -> Any:
        if not (self._is_following() and all(x.__class__ in NUMBERS for x in operands)):
            return self.leave(function, *operands)
        result = function(*(_resolved(x, self._values) for x in operands))
        self._lines.append((function, operands))
        self._values.append(result)
        return Number(self, len(self._values) - 1) if type(result) in NUMBERS else result

    def leave(self, function: Callable[..., Any], *operands: Any) -> Any:
        self.is_whole &= not self._is_following()
        return function(*(_resolved(x, self._values) for x in operands))

    def beside(self, number: Number, other: Any) -> Any:
        """What stands for a number in an operation with `other`."""
        library = self._frontend.library
        types = {library.float32: np.float32, library.float64: np.float64}
        if not (
            self._is_following() and isinstance(other, library.Tensor) and other.dtype in types
        ):
            return number
        return self.as_tensor(number, types[other.dtype])

    def as_tensor(self, number: Number, dtype: type) -> Tensor:
        array: NDArray = np.array(self.value(number), dtype)
        with self._frontend.outside_trace():
            self.feeds.append(Feed(number.place, self._frontend.from_numpy(array), array))
        return self.feeds[-1].host

    def _is_following(self) -> bool:
        """Only in the user's own code. To other threads and later code, a number is its value."""
        recorder = active_recorder.get()
        return self.is_open and recorder is not None and recorder.watcher.is_watching


def _resolved(x: Any, values: Sequence[Any]) -> Any:
    return values[x.place] if type(x) is Number else x


class Number:
    """No subclass of `float`, since C code would read the value of that unseen."""

    __slots__ = ("place", "tape")

    def __init__(self, tape: Tape, place: int) -> None:
        self.tape, self.place = tape, place

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.tape.value(self))

    def as_tensor(self, dtype: type) -> Tensor:
        return self.tape.as_tensor(self, dtype)

    def _followed(self, function: Callable[..., Any], *others: Any) -> Any:
        return self.tape.apply(function, self, *others)

    def _not_followed(self, function: Callable[..., Any], *others: Any) -> Any:
        return self.tape.leave(function, self, *others)

    def _on_the_left(self, name: str, other: Any) -> Any:
        if (host := self.tape.beside(self, other)) is not self:
            return getattr(other, f"__r{name}__")(host)
        return self.tape.apply(getattr(operator, name), self, other)

    def _on_the_right(self, name: str, other: Any) -> Any:
        if (host := self.tape.beside(self, other)) is not self:
            return getattr(other, f"__{name}__")(host)
        return self.tape.apply(getattr(operator, name), other, self)


@contextmanager
def following_math() -> Iterator[None]:
    """Its functions would ask a `Number` for a real float."""

    def followed(function: Callable[..., Any], *operands: Any) -> Any:
        tape = next((x.tape for x in operands if type(x) is Number), None)
        return tape.apply(function, *operands) if tape else function(*operands)

    names = "ceil", "cos", "exp", "floor", "log", "pow", "sin", "sqrt", "tanh"
    with patch.multiple(math, **{k: partial(followed, getattr(math, k)) for k in names}):  # type: ignore[call-overload]
        yield


_METHODS: dict[str, Any] = {"bool": partialmethod(Number._followed, bool)}
for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow"):
    _METHODS[_name] = partialmethod(Number._on_the_left, _name)
    _METHODS[f"r{_name}"] = partialmethod(Number._on_the_right, _name)
for _name in ("abs", "neg", "pos", "eq", "ne", "lt", "le", "gt", "ge"):
    _METHODS[_name] = partialmethod(Number._followed, getattr(operator, _name))
for _function in (float, int, operator.index, round, hash, repr, format):
    _METHODS[_function.__name__] = partialmethod(Number._not_followed, _function)
for _name, _method in _METHODS.items():
    setattr(Number, f"__{_name}__", _method)
