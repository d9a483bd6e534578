"""The nodes that compute a graph's symbolic sizes while it runs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import Any

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.symbols import (
    Dim,
    Quotient,
    Symbol,
    Unknown,
    bounds,
    substituted,
    text_of,
)
from tilegrad_compiler.core.values import (
    Interpreter,
    Origin,
    Value,
    constant,
    interpreting,
    op,
    size_named_by,
)
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import START, GraphValue, is_in, origin_of, value_of

BORROWED = "borrowed"
"""In the `meta` of a loop's or a branch's graph: by unknown, the input for its value."""


def namers_in(graph: ir.Graph) -> dict[str, ir.Node]:
    """By name, the nodes that give the unknowns of data, in order."""
    found: dict[str, ir.Node] = {}
    for node in graph:
        if node.op_type == "Identity" and (name := size_named_by(origin_of(node))):
            found.setdefault(name, node)
    return found


class Appender(Interpreter, ABC):
    """What sizes need of a graph's builder."""

    graph: ir.Graph
    cursor: ir.Node | None
    """New nodes go after this one, or at the end."""

    @abstractmethod
    def input(self, name: str, like: Value) -> GraphValue: ...


class Sizes:
    """Each is computed once, from the shape of an input or from the step that names it."""

    def __init__(self, builder: Appender) -> None:
        self._builder, self._graph = builder, builder.graph
        self._found: dict[str, Value] = {}
        self._latest: dict[ir.Node | None, ir.Node] = {}

    @cached_property
    def namers(self) -> dict[str, ir.Node]:
        return namers_in(self._graph)

    def vector(self, dims: Sequence[Dim]) -> Value:
        def joined() -> Value:
            parts = [
                self.single(x) if isinstance(x, Symbol) else constant([x], INT64) for x in dims
            ]
            with self._early(dims):
                return op.Concat(*parts, axis=0) if parts[1:] else parts[0]

        return self._once(f"[{','.join(map(text_of, dims))}]", joined)

    def single(self, dim: Symbol) -> Value:
        """As int64[1]."""

        def computed() -> Value:
            values = {unknown: self.measured(unknown) for unknown in dim.unknowns}
            with self._early([dim]):
                result: Value = substituted(dim, values.__getitem__, _floor_divide)
            return result

        return self._once(f"({dim.text})", computed)

    def measured(self, unknown: Unknown) -> Value:
        def computed() -> Value:
            with self._early([Symbol({(unknown,): 1})]):
                if namer := self.namers.get(unknown.text):
                    return value_of(namer.outputs[0]).reshape(1)
                return self._from_inputs(unknown)

        return self._once(unknown.text, computed)

    def measure_in(self, x: Value, axis: int, name: str, multiple: int = 1) -> None:
        """Says where to find an unknown that no shape shows any more."""
        size = op.Shape(x, start=axis, end=axis + 1)
        self._found[name] = size if multiple == 1 else size / multiple

    def _once(self, key: str, compute: Callable[[], Value]) -> Value:
        old = self._found.get(key)
        if old is None or (isinstance(old, GraphValue) and self._is_gone(old.source)):
            self._found[key] = compute()
        return self._found[key]

    def _is_gone(self, x: ir.Value) -> bool:
        return not (x.is_graph_input() or is_in(x.producer(), self._graph))

    def _from_inputs(self, unknown: Unknown) -> Value:
        for x in map(value_of, sorted(self._graph.inputs, key=lambda x: not x.uses())):
            for axis, dim in enumerate(x.shape):
                if isinstance(dim, Symbol) and list(dim.terms) == [(unknown,)]:
                    size, factor = op.Shape(x, start=axis, end=axis + 1), dim.terms[unknown,]
                    return size if factor == 1 else size / factor
        if (borrowed := self._graph.meta.get(BORROWED)) is None:
            raise Error(f"No input has the size {unknown.text}.")
        if unknown not in borrowed:
            borrowed[unknown] = self._builder.input(f"size_{unknown.text}", Value((1,), INT64))
        found: Value = borrowed[unknown]
        return found

    @contextmanager
    def _early(self, dims: Sequence[Dim]) -> Iterator[None]:
        """A pass may ask in any order, so its nodes go as near to the start as they can."""
        builder, cursor = self._builder, self._builder.cursor
        names = {x.text for dim in dims if isinstance(dim, Symbol) for x in dim.unknowns}
        after = next((node for k, node in reversed(self.namers.items()) if k in names), None)
        origin, builder.origin = builder.origin, _origin_for(builder.origin)
        if cursor is not None:
            latest = self._latest.get(after)
            builder.cursor = latest if latest and latest.graph is self._graph else after or START
        try:
            with interpreting(builder):
                yield
        finally:
            if cursor is not None and builder.cursor is not None:
                self._latest[after] = builder.cursor
            builder.cursor, builder.origin = cursor, origin


def _origin_for(origin: Origin) -> Origin:
    return Origin(origin.module, origin.source, origin.phase, placement=origin.placement)


def _floor_divide(a: Any, b: Any, atom: Quotient) -> Value:
    """ONNX rounds towards zero. A size over an empty one is 0, as for `substituted`."""
    (least, _), (divisor, _) = bounds(atom.numerator), bounds(atom.denominator)
    if divisor < 1:
        is_zero = op.Equal(b, 0).cast(INT64)
        a, b = a * (1 - is_zero), b + is_zero
    quotient: Value = a / b
    if least >= 0 and divisor >= 0:
        return quotient
    rest: Value = a - quotient * b
    return quotient - op.Less(rest * b, 0).cast(INT64)
