"""What a traced `forward` gets for a Python number that is known only when the step runs.

Arithmetic gives another such number. Any question is answered as in the call that is being traced,
and the answer is guarded or checked in later calls.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from tilegrad_compiler.capture.active import active_recorder
from tilegrad_compiler.capture.trees import Opaque
from tilegrad_compiler.core.dtypes import BOOL, FLOAT64, INT64
from tilegrad_compiler.core.shapes import Dim, Symbol, equal, fixed
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import RunTimeFloat, Value, constant, current_interpreter, op
from tilegrad_compiler.errors import Error

if TYPE_CHECKING:  # it brings in onnx
    from tilegrad_compiler.capture.reading import Reader


class Free(Opaque):
    __array_ufunc__ = None  # makes `numpy_scalar * free` call our `__rmul__`

    def plain(self) -> Any:
        """The Python number, which the program is then for."""
        raise NotImplementedError

    def value(self) -> Value:
        raise NotImplementedError

    def __hash__(self) -> int:
        return hash(self.plain())

    def __bool__(self) -> bool:
        return bool(_combined("ne", self, 0))

    def __int__(self) -> int:
        return int(self.plain())

    def __float__(self) -> float:
        return float(self.plain())

    def __round__(self, digits: int | None = None) -> Any:
        return round(self.plain(), digits)

    def __neg__(self) -> Any:
        return -1 * self

    def __abs__(self) -> Any:
        return self if self >= 0 else -self

    def __format__(self, pattern: str) -> str:
        return format(self._shown(), pattern)

    def __repr__(self) -> str:
        return repr(self._shown())

    def _shown(self) -> Any:
        return self.plain()

    if TYPE_CHECKING:

        def __rmul__(self, other: Any) -> Any: ...
        def __ge__(self, other: Any) -> bool: ...


class FreeInt(Free):
    def __init__(self, dim: Dim) -> None:
        self.dim = dim

    def plain(self) -> int:
        return fixed(self.dim)

    __index__ = plain

    def value(self) -> Value:
        return constant(self.dim, INT64)

    def _shown(self) -> Any:
        """The model may use a text as a key. Our own texts are complaints, made just in case."""
        frame: Any = sys._getframe(2)
        frame = frame.f_back if frame.f_code.co_name == "__repr__" else frame
        return settled(self.dim) if _is_ours(frame) else self.plain()


class FreeCount(FreeInt):
    """It becomes a symbol when it is first computed with."""

    def __init__(self, value: Value) -> None:
        self._value = value

    @cached_property
    def dim(self) -> Dim:  # type: ignore[override]
        return current_interpreter().symbol_for(self._value, -math.inf)


class FreeFloat(Free):
    def __init__(self, value: Value) -> None:
        self._value = value

    def plain(self) -> float:
        return float(_reader().elements(self._value))

    def value(self) -> Value:
        return self._value


def _reader() -> Reader:
    if (recorder := active_recorder.get()) is None:
        raise Error("A number from an earlier trace was used. Don't keep values of `forward`.")
    return recorder.reader


def _is_ours(frame: Any) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] in (
        "tilegrad",
        "tilegrad_compiler",
    )


def shown(dim: Dim) -> Any:
    """A bare symbol's `==` would say "not known to be equal", so the model never sees one."""
    return FreeInt(dim) if isinstance(dim := settled(dim), Symbol) else dim


def whole(number: Any) -> Any:
    """`operator.index`, which leaves free what is."""
    return number if isinstance(number, FreeInt) else operator.index(number)


def converted(argument: Any, size: Callable[[Dim], Dim] = settled) -> Any:
    """As the compiler's functions take it."""
    if isinstance(argument, (tuple, list)):
        items = (converted(item, size) for item in argument)
        return list(items) if isinstance(argument, list) else tuple(items)
    if isinstance(argument, FreeFloat):
        return RunTimeFloat(argument.value())
    return size(argument.dim) if isinstance(argument, FreeInt) else argument


_COMMON = {name: getattr(operator, name) for name in ("add", "sub", "mul", "lt", "le", "gt", "ge")}
_ON_SIZES: dict[str, Callable[[Any, Any], Any]] = {
    **_COMMON,
    "floordiv": operator.floordiv,
    "mod": operator.mod,
    "eq": equal,
    "ne": lambda a, b: not equal(a, b),
}
_ON_FLOATS: dict[str, Callable[[Value, Value], Value]] = {
    **_COMMON,
    "truediv": operator.truediv,
    "eq": lambda a, b: op.Equal(a, b),
    "ne": lambda a, b: ~op.Equal(a, b),
}


def _combined(name: str, a: Any, b: Any) -> Any:
    a, b = (x.item() if isinstance(x, np.generic) else x for x in (a, b))
    if not all(isinstance(x, (Free, int, float)) for x in (a, b)):
        return NotImplemented
    if name in ("truediv", "floordiv", "mod") and not b:
        raise ZeroDivisionError("division by zero")
    if name in _ON_SIZES and all(type(x) in (FreeInt, FreeCount, int, bool) for x in (a, b)):
        return shown(_ON_SIZES[name](converted(a), converted(b)))
    if name not in _ON_FLOATS:
        apply = divmod if name == "divmod" else getattr(operator, name)
        return apply(*(x.plain() if isinstance(x, Free) else x for x in (a, b)))
    result = _ON_FLOATS[name](*(constant(converted(x), FLOAT64) for x in (a, b)))
    return _reader().truth(result) if result.dtype == BOOL else FreeFloat(result)


def _define(name: str, reflects: bool) -> None:
    setattr(Free, f"__{name}__", lambda self, other: _combined(name, self, other))
    if reflects:
        setattr(Free, f"__r{name}__", lambda self, other: _combined(name, other, self))


for _name in (
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "divmod",
    "pow",
    "lshift",
    "rshift",
):
    _define(_name, reflects=True)
for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _define(_name, reflects=False)

_ISINSTANCE, _LIKE = isinstance, {FreeInt: 0, FreeCount: 0, FreeFloat: 0.0}


def passes_for(x: Any, kinds: Any, /) -> bool:
    """`isinstance`, for a model that has free numbers."""
    is_like = type(x) in _LIKE and _ISINSTANCE(_LIKE[type(x)], kinds)
    return (is_like and not _is_ours(sys._getframe(1))) or _ISINSTANCE(x, kinds)
