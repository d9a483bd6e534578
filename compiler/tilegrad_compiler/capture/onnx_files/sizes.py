"""Follows a file's arithmetic on shapes, which our operators need as numbers or symbols."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INT64, NDArray
from tilegrad_compiler.core.shapes import Dim, Symbol, fixed_shape
from tilegrad_compiler.core.symbols import bounds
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
    full,
    interpreting,
    op,
)
from tilegrad_compiler.errors import Error, UnsupportedError
from tilegrad_compiler.graph.nodes import GraphValue, ancestors, value_of

Integers = Value | Sequence[int] | int
"""A setting that old opsets give as an attribute, and new ones as an input."""

_SMALL = 64  # elements; no shape is longer
_MOVES = frozenset({"Reshape", "Expand", "Transpose", "Slice", "Concat", "Identity"})


class SizeFollower(Interpreter):
    """Computes small integer results at once, and remembers those that hold symbols."""

    def __init__(self, outer: Interpreter | None = None) -> None:
        self.inner = current_interpreter()
        self.default_float = self.inner.default_float
        self.symbolic: dict[Value, NDArray] = (
            outer.symbolic if isinstance(outer, SizeFollower) else {}
        )

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        if operator.is_standard and all(map(self._is_followed, inputs)):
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
            parts = [constant(size, like.dtype).reshape(1) for size in sizes.flat]
            value = (op.Concat(*parts, axis=0) if parts[1:] else parts[0]).reshape(*sizes.shape)
        self.symbolic[value] = sizes
        return value


def _could_be_sizes(x: Value) -> bool:
    return x.dtype not in FLOATS and isinstance(x.size, int) and x.size <= _SMALL


def _on_symbols(operator: Operator, arrays: list[NDArray], attributes: Attributes) -> Any:
    name = operator.name
    if name == "Cast" and attributes["to"] != BOOL:
        return arrays[0]
    if name == "Gather":
        return np.take(arrays[0], arrays[1].astype(INT64), attributes["axis"])
    if name == "Where":
        return np.where(arrays[0].astype(BOOL), *arrays[1:])
    if name in _ON_PAIRS:
        return np.frompyfunc(_ON_PAIRS[name], 2, 1)(*arrays)
    if operator.kernel and name in (*_MOVES, "ReduceProd"):
        return operator.kernel(*arrays, **attributes)
    raise TypeError


def _equal(a: Dim, b: Dim) -> bool:
    if type(a) is type(b) is int or a == b or any(isinstance(n, int) and n < 0 for n in (a, b)):
        return a == b
    raise TypeError


def _quotient(a: Dim, b: Dim) -> Dim:
    if isinstance(a, int) and isinstance(b, int) and (a < 0 or b <= 0):
        raise TypeError
    return a // b


def _product(a: Dim, b: Dim) -> Dim:
    if isinstance(product := a * b, Symbol) and bounds(product)[0] < 0:  # a symbol is a size
        raise TypeError
    return product


_ON_PAIRS = {"Equal": _equal, "Div": _quotient, "Mul": _product}


def elements(x: Value | Any) -> NDArray:
    """Of a setting, such as a `Resize`'s scales."""
    if not isinstance(x, Value):
        return np.asarray(x)
    if (data := current_interpreter().known(x)) is None:
        raise UnsupportedError(
            "A shape or setting depends on the data or on a free dimension, and must be known "
            "when the model is compiled."
        )
    return data


def dims(x: Integers) -> list[Dim]:
    follower = current_interpreter()
    if isinstance(follower, SizeFollower) and isinstance(x, Value) and x in follower.symbolic:
        return list(follower.symbolic[x].flat)
    limits.at_most(limits.TURNS, (sizes := elements(x)).size, "numbers in a setting")
    return [int(n) for n in sizes.flat]


def integers(x: Integers) -> tuple[int, ...]:
    return fixed_shape(dims(x))


def as_value(sizes: Sequence[Dim]) -> Value:
    if all(isinstance(size, int) for size in sizes):
        return constant(sizes, INT64)
    return op.Concat(*(constant(size, INT64).reshape(1) for size in sizes), axis=0)


def positions(count: Dim) -> Value:
    """0, 1, ... below `count`."""
    if isinstance(count, int):
        limits.table(count)
        return constant(np.arange(count))
    return op.CumSum(full((count,), 1, INT64), axis=0, reverse=False) - 1
