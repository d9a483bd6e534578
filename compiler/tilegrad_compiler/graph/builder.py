"""The interpreter that makes `op` append ONNX nodes."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterable, Sequence
from functools import reduce
from operator import mul
from typing import Any

import numpy as np
import onnx_ir as ir

from tilegrad_compiler.autodiff.walk import Hooks, backward
from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.core.routines import Evaluator, Routine
from tilegrad_compiler.core.shapes import Symbol
from tilegrad_compiler.core.values import (
    Array,
    Attributes,
    Inputs,
    Interpreter,
    Operator,
    Origin,
    Step,
    Value,
    constant,
    interpreting,
    op,
)
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import (
    DOMAIN,
    OPSET,
    GraphValue,
    attribute_of,
    domain_of,
    producer,
    steps_of,
    value_of,
)
from tilegrad_compiler.interrupts import answer_ctrl_c

RANDOM_STATE = "random_state"
_SMALL_CONSTANT = 1024  # bytes up to which equal constants are found by content


class GraphBuilder(Interpreter):
    def __init__(self, graph: ir.Graph | None = None) -> None:
        if graph is None:
            graph = ir.Graph((), (), nodes=(), name="step", opset_imports={"": OPSET, DOMAIN: 1})
        self.graph = graph
        self.origin = Origin()
        self.cursor: ir.Node | None = None
        """New nodes go after this one, or at the end."""
        self.random_state: Value | None = None
        self.streams = 0
        self.reached: set[Value] = set()
        """What the steps that were differentiated take and give."""
        self._evaluate = Evaluator(producer)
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
        sources = [None if x is None else self.lift(x) for x in inputs]
        stored = {**attributes, **operator.fixed_attributes}
        for position, name in operator.static_inputs.items():
            sources.insert(position, self.lift(self._integers(stored.pop(name))))
        encoded = [attribute_of(name, _encoded(x)) for name, x in stored.items() if x is not None]
        node = ir.Node(domain_of(operator), operator.name, sources, encoded, num_outputs=len(types))
        node.meta.update(operator=operator, attributes=attributes, origin=self.origin)
        if self.cursor is None:
            self.graph.append(node)
        else:
            self.graph.insert_after(self.cursor, node)
            self.cursor = node
        return [GraphValue(y, like) for y, like in zip(node.outputs, types, strict=True)]

    def known(self, value: Value) -> NDArray | None:
        return self._evaluate(value)

    def size_of(self, symbol: Symbol) -> Value:
        return reduce(mul, map(self._measure, symbol.names), constant(symbol.factor, INT64))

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

    def _measure(self, name: str) -> Value:
        for x in map(value_of, self.graph.inputs):
            if Symbol((name,)) in x.shape:
                axis = x.shape.index(Symbol((name,)))
                return op.Shape(x, start=axis, end=axis + 1).reshape()
        raise Error(f"No input has the size {name}.")

    def _integers(self, numbers: Any) -> Value:
        if isinstance(numbers, tuple) and any(isinstance(n, Symbol) for n in numbers):
            return op.Concat(*(constant(n, INT64).reshape(1) for n in numbers), axis=0)
        return constant(numbers, INT64)

    def _unique(self, name: str) -> str:
        while name in self._names or name in self.graph.initializers:
            name += "_"
        self._names.add(name)
        return name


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
