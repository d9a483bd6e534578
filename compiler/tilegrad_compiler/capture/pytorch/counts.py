"""An integer of the graph, such as an optimizer's count of steps, inside a `SymInt`.

It becomes a symbol only if it is used as a size, which few back ends could take.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from functools import cached_property
from typing import Any

from tilegrad_compiler.capture.pytorch.numbers import Integer, Real, Truth, integer_of, recording
from tilegrad_compiler.core.dtypes import FLOAT64, INT64
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions.arithmetic import remainder


def _arithmetic(operation: Callable[..., Value]) -> Callable[..., Any]:
    return lambda *nodes: Count(lambda: operation(*(x.value() for x in nodes)))


def _comparison(compare: Callable[[Value, Value], Value]) -> Callable[..., Truth]:
    return lambda a, b: Truth.of(recording().reader.truth(compare(a.value(), b.value())))


class Count(Integer):
    def __init__(self, value: Callable[[], Value]) -> None:
        self._value = value

    def value(self) -> Value:
        return self._value()

    @cached_property
    def dim(self) -> Dim:  # type: ignore[override]
        return integer_of(self.value()).dim

    def maybe_as_int(self) -> None:
        return None

    def wrap_int(self, number: int) -> Count:
        return Count(lambda: constant(number, INT64))

    def sym_float(self) -> Real:
        return Real(lambda: self.value().cast(FLOAT64))

    def mod(self, other: Integer) -> Count:
        return Count(lambda: remainder(self.value(), other.value()))

    def floordiv(self, other: Integer) -> Count:
        return Count(lambda: (self.value() - self.mod(other).value()) / other.value())

    int_floordiv = floordiv
    add, sub, mul = _arithmetic(operator.add), _arithmetic(operator.sub), _arithmetic(operator.mul)
    neg = _arithmetic(operator.neg)
    eq, ne = _comparison(lambda a, b: op.Equal(a, b)), _comparison(lambda a, b: ~op.Equal(a, b))
    lt, le = _comparison(operator.lt), _comparison(operator.le)
    gt, ge = _comparison(operator.gt), _comparison(operator.ge)
