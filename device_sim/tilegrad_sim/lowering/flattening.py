"""Reduces a step to operators that have a cost class, without what is repeated or unused."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Sequence
from itertools import compress
from typing import NamedTuple

import onnx_ir as ir

from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.values import (
    Array,
    Attributes,
    Inputs,
    Interpreter,
    Operator,
    Step,
    Value,
    interpreting,
)
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.graph.nodes import steps_of, value_of
from tilegrad_compiler.training.program import NEXT
from tilegrad_sim.costs.classes import cost_class
from tilegrad_sim.lowering.boxes import unboxed
from tilegrad_sim.lowering.recurrence import gradient_from_gates, with_stepwise_products


class FlatStep(NamedTuple):
    """One micro-batch's forward pass, backward pass and update."""

    steps: Sequence[Step]
    arguments: dict[Value, str]
    state: dict[Value, str]
    results: Sequence[Value]
    successors: dict[Value, Value]
    """The next value of the state that changes."""


def flatten(graph: ir.Graph, arguments: Collection[str]) -> FlatStep:
    """Inputs other than `arguments` are state. The graph is left as it is."""
    flattener = Flattener()
    outputs = flattener.replay([*unboxed(steps_of(graph))], [*map(value_of, graph.outputs)])
    named = {str(y.name): value for y, value in zip(graph.outputs, outputs, strict=True)}
    inputs = {value_of(x): str(x.name) for x in graph.inputs}
    state = {x: name for x, name in inputs.items() if name not in arguments}
    successors = {x: named.pop(name + NEXT) for x, name in state.items() if name + NEXT in named}
    given = {x: name for x, name in inputs.items() if name in arguments}
    return FlatStep(
        live_steps(flattener.steps, outputs), given, state, [*named.values()], successors
    )


def one_turn(body: Routine, wanted: Sequence[bool]) -> FlatStep:
    """A loop's body, with the outputs that are wanted. All that it reads counts as state."""
    flattener = Flattener()
    results = flattener.replay(body.steps, list(compress(body.outputs, wanted)))
    state = dict.fromkeys(body.inputs, "operand")
    return FlatStep(live_steps(flattener.steps, results), {}, state, results, {})


class Flattener(Interpreter):
    """Collects in `steps` the operators with a cost class that its input comes to."""

    def __init__(self) -> None:
        self.steps: list[Step] = []
        self._seen: dict[Hashable, Sequence[Value]] = {}
        self._makers: dict[Value | None, Step] = {}
        self._constants: dict[Hashable, Value] = {}

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        """Adds one step of an expansion."""
        return self._add(operator, inputs, attributes, None)

    def replay(self, steps: Sequence[Step], outputs: Sequence[Value]) -> list[Value]:
        """Flattens the steps, and gives what stands for `outputs` afterwards."""
        renamed: dict[Value, Value] = {}
        with interpreting(self):
            for step in with_stepwise_products(steps):
                self.origin = step.origin
                inputs = [x and renamed.get(x, x) for x in step.inputs]
                results = self._add(step.operator, inputs, step.attributes, step.outputs)
                renamed.update(zip(step.outputs, results, strict=True))
        return [renamed.get(y, y) for y in outputs]

    def _add(
        self,
        operator: Operator,
        inputs: Inputs,
        attributes: Attributes,
        types: Sequence[Value] | None,
    ) -> Sequence[Value]:
        if operator.name == "After":  # merges the CPU's recomputation away: the IPU has its own
            return [x for x in inputs[:1] if x]
        if operator.name == "RecurrenceGrad":
            return gradient_from_gates(*inputs, **attributes)  # type: ignore[arg-type]
        if cost_class(operator) is None:
            if operator.expansion is None:
                raise UnsupportedError(
                    f"The simulator has no cost for {operator.name}. Give the operator an "
                    "expansion, or a class in tilegrad_sim/costs/classes.py.",
                    str(self.origin),
                )
            return operator.expand(inputs, attributes)
        types = types or operator.output_types(inputs, attributes)
        inputs, attributes = self._as_in_the_library(operator.name, inputs, attributes)
        inputs = [self._shared(x) if isinstance(x, Array) else x for x in inputs]
        if (same := _unchanged(operator.name, inputs, types[0])) is not None:
            return [same]
        key = (operator, *inputs, *sorted(attributes.items()))
        if key not in self._seen:
            self._seen[key] = outputs = [Value(y.shape, y.dtype) for y in types]
            self.steps.append(step := Step(operator, inputs, attributes, outputs, self.origin))
            self._makers.update(dict.fromkeys(outputs, step))
        return self._seen[key]

    def _as_in_the_library(
        self, name: str, inputs: Inputs, attributes: Attributes
    ) -> tuple[Inputs, Attributes]:
        """A sum squares as it reads, and the gradient of a maximum goes through the windows."""
        if name == "ReduceSum" and (maker := self._makers.get(inputs[0])):
            if maker.operator.name == "Mul" and maker.inputs[0] is maker.inputs[1]:
                return maker.inputs[:1], attributes
        elif name == "MaxPoolingGrad":
            pooling = self._makers.get(inputs[1])
            ones = (1,) * len(attributes["sizes"])
            windows = {
                key: pooling.attributes.get(key, ones) if pooling else ones
                for key in ("kernel_shape", "strides")
            }
            return inputs, {**attributes, **windows}
        return inputs, attributes

    def _shared(self, x: Array) -> Value:
        return self._constants.setdefault((x.dtype, x.shape, hash(x.data.tobytes())), x)


def _unchanged(name: str, inputs: Inputs, y: Value) -> Value | None:
    if name == "Identity" or (name == "Concat" and len(inputs) == 1):
        return inputs[0]
    if (neutral := {"Mul": 1, "Add": 0}.get(name)) is not None:
        for x, other in (inputs, inputs[::-1]):
            is_neutral = isinstance(other, Array) and other.size == 1 and other.data == neutral
            if is_neutral and x and x.shape == y.shape:
                return x
    return None
