"""Follows a file's arithmetic on shapes, which our operators need as numbers or symbols."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from operator import le, lt
from typing import Any

import numpy as np

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INT64, NDArray
from tilegrad_compiler.core.shapes import Dim, Symbol, equal, fixed_shape, has_symbols
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import (
    NUMPY,
    Array,
    Attributes,
    Inputs,
    Interpreter,
    Operator,
    Origin,
    Value,
    constant,
    current_interpreter,
    interpreting,
    op,
)
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.graph.nodes import GraphValue, ancestors, value_of
from tilegrad_compiler.operators import positions as unlimited

Integers = Value | Sequence[int] | int
"""A setting that old opsets give as an attribute, and new ones as an input."""

_SMALL = 64  # elements; no shape is longer
_FEW = 8  # comparisons that are worth an assumption each; more are a mask
_KERNELS = frozenset(
    {"Reshape", "Expand", "Transpose", "Slice", "Concat", "Identity"}
    | {"Add", "Sub", "Mul", "Neg", "ReduceProd"}
)
"""Those that numpy runs on symbols as they are."""


class SizeFollower(Interpreter):
    """Computes small integer results at once, and remembers those that hold symbols."""

    def __init__(self, outer: Interpreter | None = None) -> None:
        self.inner = current_interpreter()
        self.default_float = self.inner.default_float
        self.symbolic: dict[Value, NDArray] = (
            outer.symbolic if isinstance(outer, SizeFollower) else {}
        )

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        is_plain = operator.is_standard and not any(map(has_symbols, attributes.values()))
        if is_plain and all(map(self._is_followed, inputs)):
            types = operator.output_types(inputs, attributes)
            if all(map(_could_be_sizes, types)):
                if all(isinstance(x, Array) for x in inputs):
                    return NUMPY.apply(operator, inputs, attributes)
                with suppress(Error, TypeError):  # a result that no symbol can express
                    found = _on_symbols(operator, list(map(self.elements, inputs)), attributes)
                    return [self._holding(np.asarray(found, object), types[0])]
        with interpreting(self.inner):
            results = self.inner.apply(operator, inputs, attributes)
        for y in results:  # a broadcast takes no memory yet, but whatever reads it would never end
            limits.check_tensor(y, is_computed=isinstance(y, Array))
        return results

    def elements(self, value: Value | None) -> NDArray:
        assert value is not None
        return self.symbolic[value] if value in self.symbolic else elements(value).astype(object)

    def size_of(self, symbol: Symbol) -> Value:
        return self._holding(np.array(symbol, object), Value((), INT64))

    def symbol_for(self, number: Value, low: float = 0) -> Dim:
        with interpreting(self.inner):
            return self.inner.symbol_for(number, low)

    def known(self, value: Value) -> NDArray | None:
        nodes = ancestors([value.source]) if isinstance(value, GraphValue) else ()
        for y in (y for node in nodes for y in node.outputs):  # finding out may compute them
            limits.check_tensor(value_of(y), is_computed=True)
        return self.inner.known(value)

    def random_stream(self) -> tuple[Value, int]:
        with interpreting(self.inner):
            return self.inner.random_stream()

    @contextmanager
    def attributing(self, origin: Origin) -> Iterator[None]:
        with super().attributing(origin), self.inner.attributing(origin):
            yield

    def _is_followed(self, x: Value | None) -> bool:
        return x in self.symbolic or (isinstance(x, Array) and _could_be_sizes(x))

    def _holding(self, sizes: NDArray, like: Value) -> Value:
        if not any(isinstance(size, Symbol) for size in sizes.flat):
            return constant(sizes, like.dtype)
        with interpreting(self.inner):
            value = op.Identity(
                unlimited.vector(list(sizes.flat)).cast(like.dtype).reshape(*sizes.shape)
            )
        self.symbolic[value] = sizes
        return value


def _could_be_sizes(x: Value) -> bool:
    return x.dtype not in FLOATS and isinstance(x.size, int) and x.size <= _SMALL


def _on_symbols(operator: Operator, arrays: list[NDArray], attributes: Attributes) -> Any:
    name = operator.name
    if name == "Cast":
        return _asking(bool, *arrays) if attributes["to"] == BOOL else arrays[0]
    if name == "Gather":
        return np.take(arrays[0], arrays[1].astype(INT64), attributes["axis"])
    if name == "Where":
        return np.where(arrays[0].astype(BOOL), *arrays[1:])
    if name in _QUESTIONS:
        return _asking(_QUESTIONS[name], *arrays)
    if operator.kernel and name in _KERNELS:
        return operator.kernel(*arrays, **attributes)
    raise TypeError


def _asking(question: Callable[..., Any], *arrays: NDArray) -> Any:
    if np.broadcast(*arrays).size > _FEW:
        raise TypeError
    return np.frompyfunc(question, len(arrays), 1)(*arrays)


def _quotient(a: Dim, b: Dim) -> Dim:
    """Towards zero."""
    if not b:
        raise TypeError
    return abs(a) // abs(b) * (1 if (a >= 0) == (b >= 0) else -1)


_QUESTIONS: dict[str, Callable[..., Any]] = {
    "Div": _quotient,
    "Mod": lambda a, b: a - _quotient(a, b) * b,
    "Equal": equal,
    "Less": lt,
    "LessOrEqual": le,
    "Max": max,
    "Min": min,
    "Abs": abs,
}
"""Their answers may be assumptions."""


def elements(x: Value | Any) -> NDArray:
    """Of a setting, such as a `Resize`'s scales."""
    if not isinstance(x, Value):
        return np.asarray(x)
    if (sizes := _followed(x)) is not None:
        return np.reshape(fixed_shape(sizes.flat), sizes.shape).astype(x.dtype)
    if (data := current_interpreter().known(x)) is None:
        raise UnsupportedError(
            "A shape or setting depends on the data or on a free dimension, and must be known "
            "when the model is compiled."
        )
    return data


def _followed(x: Integers) -> NDArray | None:
    follower = current_interpreter()
    is_followed = isinstance(follower, SizeFollower) and isinstance(x, Value)
    return follower.symbolic.get(x) if is_followed else None  # type: ignore[attr-defined]


def dims(x: Integers) -> list[Dim]:
    if (sizes := _followed(x)) is not None:
        return list(map(settled, sizes.flat))
    limits.at_most(limits.TURNS, (sizes := elements(x)).size, "numbers in a setting")
    return [int(n) for n in sizes.flat]


def integers(x: Integers) -> tuple[int, ...]:
    return fixed_shape(dims(x))


def positions(count: Dim, trailing: int = 0) -> Value:
    """Within the limits of what a file may ask for."""
    limits.table(count)
    return unlimited.positions(count, trailing)
