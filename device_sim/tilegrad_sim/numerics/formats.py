"""Rewrites a graph so that it gives the values that an IPU would.

The graph keeps its types. A 64-bit value stays in 64 bits, but holds only what 32 can.
"""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import NamedTuple

import onnx_ir as ir

from tilegrad_compiler.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS, INT64
from tilegrad_compiler.core.routines import Routine, Tracer
from tilegrad_compiler.core.values import (
    Array,
    Attributes,
    Inputs,
    Interpreter,
    Operator,
    Step,
    Value,
    full,
    interpreting,
    op,
)
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.graph.nodes import steps_of, value_of
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.random import folded_in
from tilegrad_sim.costs.classes import CostClass, cost_class
from tilegrad_sim.costs.products import has_half_partials
from tilegrad_sim.lowering.storage import Widths
from tilegrad_sim.numerics.partials import with_half_partials
from tilegrad_sim.numerics.rounding import (
    is_sound,
    narrowed,
    stochastically_rounded,
    through_float8,
)

_FIRST_STREAM = 2**24  # beyond those of the model's own random operators
_SLICE = ("slice", True)  # the hint on a part of a product, which is not rounded by itself
_CHOOSING = frozenset({"Where", "Max", "Min"})
_EXACT = _CHOOSING | {"Neg", "Abs", "Relu", "ReluGrad", "Gather", "GatherElements", "MaxPooling"}
_EXACT |= {"ReduceMax", "ReduceMin", "TopK", "After"}
_SHOWING = frozenset({"Cast", "Reshape", "Expand", "Transpose", "Slice"})
_MOVING = (CostClass.VIEW, CostClass.COPY)
_GROWING = frozenset({"Add", "Sub", "Mul", "Pow", "Cast", "ReduceSum", "ReduceProd", "MatMul"})


class Formats(NamedTuple):
    stochastic_rounding: bool = False
    half_partials: Collection[str] = ()
    exceptions: bool = False
    float8: str | None = None


def in_device_formats(graph: ir.Graph, formats: Formats, arguments: Collection[str]) -> ir.Graph:
    """A new graph with the same inputs and outputs. Stochastic rounding reads `RANDOM_STATE`."""
    builder = GraphBuilder()
    inputs = {str(x.name): builder.input(str(x.name), value_of(x)) for x in graph.inputs}
    device = _Device(builder, formats, inputs.get(RANDOM_STATE), count(_FIRST_STREAM))
    device.weights.update(x for name, x in inputs.items() if name not in arguments)
    given: dict[Value, Value] = {}
    with interpreting(builder):
        for x, (name, new) in zip(graph.inputs, inputs.items(), strict=True):
            is_ours = name == RANDOM_STATE or name.startswith("optimizer.")
            given[value_of(x)] = narrowed(new) if _is_wide(new) and not is_ours else new
        outputs = device.replay(steps_of(graph), given, [value_of(y) for y in graph.outputs])
    for y, result in zip(graph.outputs, outputs, strict=True):
        builder.output(str(y.name), result)
    return builder.graph


def _is_wide(x: Value) -> bool:
    return x.dtype in (INT64, FLOAT64)


def _multiplies(step: Step) -> bool:
    """The matrix unit reads float16, however the graph has widened it."""
    is_product = cost_class(step.operator) is CostClass.PRODUCT and _SLICE not in step.origin.hints
    return is_product or step.operator.name == "ScaledAttention"


class _Device(Interpreter):
    """Hands each step on to `outer`, with what the device would do to its results."""

    def __init__(
        self, outer: Interpreter, formats: Formats, state: Value | None, streams: Iterator[int]
    ) -> None:
        self._outer, self._formats, self._state, self._streams = outer, formats, state, streams
        self._seen: dict[Hashable, Sequence[Value]] = {}
        self._constants: set[Value] = set()  # computed when compiling, so they cannot trap
        self._is_guarded = self._is_plain = False
        self.drawn: set[Value | None] = {state} - {None}
        """The generator's own arithmetic, which needs its 64 bits."""
        self.weights: set[Value | None] = set()
        """State, and what only shows it in another shape or type."""

    def replay(
        self, steps: Sequence[Step], given: dict[Value, Value], outputs: Sequence[Value]
    ) -> list[Value]:
        # What is only chosen from may be a branch that a rule of ours computes and discards.
        exposed = {
            *outputs,
            *(x for s in steps if s.operator.name not in _CHOOSING for x in s.inputs),
        }
        width = Widths(steps, outputs)
        with interpreting(self):
            for step in steps:
                self.origin, self._is_guarded = step.origin, exposed.isdisjoint(step.outputs)
                inputs = [x and given.get(x, x) for x in step.inputs]
                if (
                    _multiplies(step)
                    and step.outputs[0].dtype == FLOAT32
                    and width(step.outputs[0]) == 2
                ):
                    inputs = [x.cast(FLOAT16) if x and x.dtype == FLOAT32 else x for x in inputs]
                results = self.apply(step.operator, inputs, step.attributes)
                results = [y.cast(t.dtype) for y, t in zip(results, step.outputs, strict=True)]
                given.update(zip(step.outputs, results, strict=True))
        return [given.get(y, y) for y in outputs]

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        if self._is_plain:
            with self._outer.attributing(self.origin):
                outputs = self._outer.apply(operator, inputs, attributes)
            if inputs and inputs[0] in self.weights and operator.name in _SHOWING:
                self.weights.update(outputs)
            self._constants.update(outputs if self._is_constant(inputs) else ())
            return outputs
        if operator.name == "Identity":
            return list(filter(None, inputs))
        key = (operator, *inputs, *sorted(attributes.items()))  # so that a repeat rounds alike
        if key not in self._seen:
            types = operator.output_types(inputs, attributes)
            self._seen[key] = self._compute(Step(operator, inputs, attributes, types, self.origin))
        return self._seen[key]

    def _is_constant(self, inputs: Inputs) -> bool:
        return all(x is None or isinstance(x, Array) or x in self._constants for x in inputs)

    @contextmanager
    def _plainly(self) -> Iterator[None]:
        self._is_plain = True
        try:
            yield
        finally:
            self._is_plain = False

    def _compute(self, step: Step) -> Sequence[Value]:
        operator, inputs, attributes, types, origin = step
        name, kind = operator.name, cost_class(operator)
        if any(x and x.dtype == BFLOAT16 for x in (*inputs, *types)):
            message = "An IPU has no bfloat16. Use float16 or float32, as model.half() gives."
            raise UnsupportedError(message, str(origin))
        if name in ("Scan", "Branch"):
            return self._loop(step) if name == "Scan" else self._branch(step)
        is_exact = name in _EXACT or kind in _MOVING
        has_half = any(y.dtype == FLOAT16 for y in types)
        if has_half and kind is None and not is_exact and operator.expansion:
            return operator.expand(inputs, attributes)  # several kernels, each of which rounds
        is_product = kind is CostClass.PRODUCT and all(x.size for x in filter(None, inputs))
        if has_half and is_product and self._formats.float8 and _SLICE not in origin.hints:
            step = step._replace(
                inputs=(inputs := [*map(self._as_operand, inputs[:2]), *inputs[2:]])
            )
        if has_half and is_product and has_half_partials(step, self._formats.half_partials):
            with self.attributing(origin._replace(hints=(*origin.hints, _SLICE))):
                return [with_half_partials(step)]
        with self._plainly():
            if is_exact or kind is CostClass.HOST:
                results = self.apply(operator, inputs, attributes)
            else:
                results = self._arithmetic(step, has_half)
            is_drawn = name == "SeededUniform" or not self.drawn.isdisjoint(inputs)
            if is_drawn and any(map(_is_wide, results)):
                self.drawn.update(y for y in results if _is_wide(y))
                return results
            if name == "SeededUniform":
                self.drawn.update(results)
            return [y if is_exact or _is_kept(step, y) else narrowed(y) for y in results]

    def _as_operand(self, x: Value | None) -> Value | None:
        is_narrow = self._formats.float8 == "products" or x in self.weights
        with self._plainly():
            return through_float8(x) if x and is_narrow else x

    def _arithmetic(self, step: Step, has_half: bool) -> Sequence[Value]:
        operator, inputs, attributes, types, _ = step
        traps = self._formats.exceptions and not (self._is_guarded or self._is_constant(inputs))
        if has_half and self._formats.stochastic_rounding:
            wide = [x.cast(FLOAT32) if x and x.dtype == FLOAT16 else x for x in inputs]
            exact = self.apply(
                operator, wide, {**attributes, "to": FLOAT32} if "to" in attributes else attributes
            )
            pairs = zip(exact, types, strict=True)
            results: Sequence[Value] = [
                self._rounded(y) if t.dtype == FLOAT16 else y for y, t in pairs
            ]
        elif traps and cost_class(operator) is CostClass.UPDATE:
            results = operator.expand(inputs, attributes)  # its native kernel writes unchecked
        else:
            results = self.apply(operator, inputs, attributes)
        if traps and any(y.dtype in FLOATS for y in results):
            complaint = (
                f"Floating-point exception in {operator.name}: an overflow, a division by zero "
                "or an invalid operation."
            )
            condition = is_sound(list(filter(None, inputs)), results)
            return [checked(y, condition, complaint) if y.dtype in FLOATS else y for y in results]
        return results

    def _rounded(self, x: Value) -> Value:
        assert self._state, "stochastic rounding needs the random state"
        uniform = op.SeededUniform(x, self._state, stream=next(self._streams))
        return stochastically_rounded(x, uniform)

    def _traced(
        self, body: Routine, actual: Inputs, turn: Value | None
    ) -> tuple[list[Step], list[Value]]:
        with interpreting(tracer := Tracer()):
            state = self._state
            if state and turn and self._formats.stochastic_rounding:
                state = folded_in(state, turn)
        inner = _Device(tracer, self._formats, state, self._streams)
        inner.drawn.update(x for x, y in zip(body.inputs, actual, strict=True) if y in self.drawn)
        inner.weights.update(
            x for x, y in zip(body.inputs, actual, strict=True) if y in self.weights
        )
        return tracer.steps, inner.replay(body.steps, {}, body.outputs)

    def _loop(self, step: Step) -> Sequence[Value]:
        """Gives it one more row, the number of the turn, so that each turn rounds differently."""
        body, attributes = step.attributes["body"], step.attributes
        split, turn = attributes["carries"] + attributes["rows"], Value((), INT64)
        parameters = [*body.inputs[:split], turn, *body.inputs[split:]]
        routine = Routine(parameters, *self._traced(body, step.inputs, turn))
        with self._plainly():
            length = next(filter(None, step.inputs[attributes["carries"] :])).shape[0]
            turns = op.CumSum(full((length,), -1, INT64), axis=0, reverse=False)
            inputs = [*step.inputs[:split], turns, *step.inputs[split:], *routine.captured]
            changed = {"body": routine, "rows": attributes["rows"] + 1}
            return self.apply(step.operator, inputs, {**attributes, **changed})

    def _branch(self, step: Step) -> Sequence[Value]:
        ways = {key: step.attributes[key] for key in ("then", "otherwise")}
        traced = {key: self._traced(way, step.inputs[1:], None) for key, way in ways.items()}
        extra = [x for key in ways for x in Routine(ways[key].inputs, *traced[key]).captured]
        extra = list(dict.fromkeys(extra))
        routines = {key: Routine([*ways[key].inputs, *extra], *traced[key]) for key in ways}
        with self._plainly():
            return self.apply(step.operator, [*step.inputs, *extra], routines)


def _is_kept(step: Step, y: Value) -> bool:
    """Whether a result needs no narrowing. The update's scalars are the host's to compute."""
    if y.dtype == INT64:
        return step.operator.name not in _GROWING
    return y.dtype != FLOAT64 or (step.origin.phase == "update" and not y.shape)
