"""The interpreter that makes `op` append ONNX nodes."""

from __future__ import annotations

from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from tilegrad_compiler.autodiff.walk import Hooks, backward
from tilegrad_compiler.core.assumptions import Assumptions
from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.core.routines import Evaluator, Numbering, Routine
from tilegrad_compiler.core.shapes import Dim, Symbol, has_symbols, with_symbols
from tilegrad_compiler.core.symbols import settled
from tilegrad_compiler.core.values import (
    SIZE,
    Array,
    Attributes,
    Inputs,
    Operator,
    Origin,
    Step,
    Value,
    constant,
    interpreting,
    op,
    size_named_by,
)
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import (
    DOMAIN,
    OPSET,
    START,
    GraphValue,
    attribute_of,
    domain_of,
    producer,
    steps_of,
    value_of,
)
from tilegrad_compiler.graph.sizes import Appender, Sizes
from tilegrad_compiler.interrupts import answer_ctrl_c

RANDOM_STATE = "random_state"
_SMALL_CONSTANT = 1024  # bytes up to which equal constants are found by content


class GraphBuilder(Appender):
    def __init__(self, graph: ir.Graph | None = None) -> None:
        if graph is None:
            graph = ir.Graph((), (), nodes=(), name="step", opset_imports={"": OPSET, DOMAIN: 1})
        self.graph = graph
        self.origin = Origin()
        self.cursor = None
        self.random_state: Value | None = None
        self.streams = 0
        self.reached: set[Value] = set()
        """What the steps that were differentiated take and give."""
        self.sizes, self.assumptions = Sizes(self), Assumptions()
        self.named_sizes: list[Value] = []
        """The values of the unknowns that `symbol_for` has made."""
        self.example_of: Callable[[Value], NDArray] = _without_example
        """A value's elements in the call that is being traced."""
        self.size_as_number: Callable[[Value], int] | None = None
        """Takes the place of `symbol_for` where data is to make no symbols."""
        self._symbols: dict[object, Symbol] = {}
        self._evaluate, self._numbering = Evaluator(producer), Numbering(producer)
        self._names = {value.name for value in (*graph.inputs, *graph.outputs)}
        self._constants = {_content(value_of(c)): c for c in graph.initializers.values()}

    def input(self, name: str, like: Value) -> GraphValue:
        """A new graph input. A name that is taken gets a suffix."""
        value = GraphValue(ir.Value(name=self._unique(name)), like)
        self.graph.inputs.append(value.source)
        return value

    def output(self, name: str, value: Value) -> str:
        """Makes `value` an output, behind an Identity that holds the name while passes run."""
        with interpreting(self):
            source = self.lift(op.Identity(value))
        source.name = name = self._unique(name)
        self.graph.outputs.append(source)
        return name

    def lift(self, value: Value) -> ir.Value:
        if isinstance(value, GraphValue) and value.source.graph is self.graph:
            return value.source
        if not isinstance(value, Array):
            raise Error("A tensor from an earlier trace was used. Don't keep tensors of `forward`.")
        key = _content(value)
        if key not in self._constants:
            source = ir.Value(const_value=ir.Tensor(np.asarray(value.data, order="C")))
            GraphValue(source, value)
            source.meta["value"] = Array(value.data)
            self.graph.meta["constants"] = count = self.graph.meta.get("constants", 0) + 1
            source.name = self._unique(f"constant_{count}")
            self.graph.register_initializer(source)
            self._constants[key] = source
        return self._constants[key]

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        answer_ctrl_c()
        types = operator.output_types(inputs, attributes)
        if any(map(has_symbols, attributes.values())):
            attributes = {name: with_symbols(settled, x) for name, x in attributes.items()}
        sources = [None if x is None else self.lift(x) for x in inputs]
        stored = {**attributes, **operator.fixed_attributes}
        for position, name in operator.static_inputs.items():
            sources.insert(position, self.lift(self._integers(stored.pop(name))))
        encoded = [attribute_of(name, _encoded(x)) for name, x in stored.items() if x is not None]
        node = ir.Node(domain_of(operator), operator.name, sources, encoded, num_outputs=len(types))
        node.meta.update(operator=operator, attributes=attributes, origin=self.origin)
        if self.cursor is None:
            self.graph.append(node)
        elif self.cursor is START:
            self.graph.insert_before(self.graph[0], node)
        else:
            self.graph.insert_after(self.cursor, node)
        self.cursor = self.cursor and node
        if size := size_named_by(self.origin):
            self.sizes.namers.setdefault(size, node)
        return [GraphValue(y, like) for y, like in zip(node.outputs, types, strict=True)]

    def known(self, value: Value) -> NDArray | None:
        return self._evaluate(value)

    def size_of(self, symbol: Symbol) -> Value:
        with interpreting(self):
            return self.sizes.single(symbol).reshape()

    def symbol_for(self, number: Value, low: float = 0) -> Dim:
        if (data := self.known(number)) is not None:
            return int(data)
        if self.size_as_number:
            return self.size_as_number(number)
        if (key := self._numbering(number)) not in self._symbols:
            self._symbols[key] = symbol = self.assumptions.data(
                lambda: int(self.example_of(number)), low
            )
            origin = self.origin._replace(hints=((SIZE, str(symbol)),), is_deliberate=True)
            with interpreting(self), self.attributing(origin):
                self.named_sizes.append(op.Identity(number))
        return settled(self._symbols[key])

    def random_stream(self) -> tuple[Value, int]:
        if self.random_state is None:
            self.random_state = self.input(RANDOM_STATE, Value((2,), INT64))
        self.streams += 1
        return self.random_state, self.streams

    def continue_random_streams(self, taken: int) -> Value:
        """The generator's state, for steps that were traced with these many streams."""
        state, _ = self.random_stream()
        self.streams = taken
        return state

    def backward(
        self,
        seeds: Iterable[tuple[Value, Value]],
        wrt: Collection[Value],
        hooks: Hooks | None = None,
    ) -> dict[Value, Value]:
        """Appends the backward pass of the graph so far."""

        def attribute(step: Step) -> None:
            self.origin = step.origin._replace(phase="backward")
            self.reached.update(step.outputs, filter(None, step.inputs))

        with interpreting(self):
            return backward(steps_of(self.graph), seeds, wrt, hooks, attribute)

    def _integers(self, numbers: Any) -> Value:
        return self.sizes.vector(numbers) if has_symbols(numbers) else constant(numbers, INT64)

    def _unique(self, name: str) -> str:
        while name in self._names or name in self.graph.initializers:
            name += "_"
        self._names.add(name)
        return name


def _without_example(_: Value) -> NDArray:
    raise Error("An operator needs to know a size that depends on the data.")


def _content(value: Value) -> Hashable:
    assert isinstance(value, Array)
    small = value.data.nbytes <= _SMALL_CONSTANT
    return value.dtype, value.shape, value.data.tobytes() if small else id(value.data)


def _encoded(attribute: Any) -> Any:
    if isinstance(attribute, np.dtype):
        return int(ir.DataType.from_numpy(attribute))
    if callable(attribute):  # gone before a graph is saved
        return repr(attribute) if isinstance(attribute, Routine) else "function"
    return int(attribute) if isinstance(attribute, bool) else attribute
