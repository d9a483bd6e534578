"""Functions of values that are traced once and kept as data, such as the body of a loop."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import Symbol
from tilegrad_compiler.core.values import (
    NUMPY,
    Array,
    Attributes,
    Inputs,
    Interpreter,
    Operator,
    Origin,
    Step,
    Value,
    current_interpreter,
    interpreting,
)


class Routine:
    """Calling it applies its steps again. Whatever they use from outside follows `parameters`."""

    def __init__(
        self, parameters: Sequence[Value], steps: Sequence[Step], outputs: Sequence[Value]
    ) -> None:
        used = [x for step in steps for x in step.inputs if x is not None]
        own = {*parameters, *(y for step in steps for y in step.outputs)}
        self.captured = [x for x in dict.fromkeys((*used, *outputs)) if x not in own]
        self.inputs = [*parameters, *self.captured]
        self.steps, self.outputs = steps, outputs

    def __call__(self, *arguments: Value) -> list[Value]:
        interpreter = current_interpreter()
        values = dict(zip(self.inputs, arguments, strict=True))
        for step in self.steps:
            with interpreter.attributing(step.origin):
                inputs = [x and values[x] for x in step.inputs]
                results = interpreter.apply(step.operator, inputs, step.attributes)
            values.update(zip(step.outputs, results, strict=True))
        return [values[y] for y in self.outputs]

    @property
    def repeatable_steps(self) -> list[Step]:
        """A second run, as for a gradient, takes the others' results from the first one."""
        return [step for step in self.steps if not calls_host(step)]

    def host_results_among(self, results: Sequence[Value]) -> dict[Value, Value]:
        """Loops and branches put them last among their routines' outputs."""
        by_output = dict(zip(self.outputs, results, strict=False))
        return {y: by_output[y] for y in host_results(self.steps)}

    def __repr__(self) -> str:
        return f"<{len(self.steps)} steps>"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Routine) and self._structure == other._structure

    def __hash__(self) -> int:
        return hash(self._structure)

    @cached_property
    def _structure(self) -> Hashable:
        values = (*self.inputs, *(y for step in self.steps for y in step.outputs))
        number = {value: i for i, value in enumerate((None, *values))}.get
        steps = tuple(
            (s.operator, *map(number, s.inputs), *sorted(s.attributes.items())) for s in self.steps
        )
        return tuple(map(repr, self.inputs)), steps, tuple(map(number, self.outputs))


def inner_steps(step: Step) -> Iterator[Step]:
    """Those of its routines, at any depth."""
    for routine in step.attributes.values():
        for inner in routine.steps if isinstance(routine, Routine) else ():
            yield inner
            yield from inner_steps(inner)


def calls_host(step: Step) -> bool:
    """Such a step may print, count or draw, so it runs as often as the user's code says."""
    return any(s.operator.name == "HostCall" for s in (step, *inner_steps(step)))


def host_results(steps: Iterable[Step]) -> list[Value]:
    return [y for step in steps if calls_host(step) for y in step.outputs]


class Tracer(Interpreter):
    """Collects steps instead of running them. `vary` gives the routine its own random state."""

    def __init__(self, vary: Callable[[Value], Value] = lambda state: state) -> None:
        self.outer, self._vary = current_interpreter(), vary
        self.default_float = self.outer.default_float
        self.steps: list[Step] = []

    @property
    def origin(self) -> Origin:
        return self.outer.origin

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self.outer.origin = origin

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        outputs = [Value(y.shape, y.dtype) for y in operator.output_types(inputs, attributes)]
        self.steps.append(Step(operator, inputs, attributes, outputs, self.origin))
        return outputs

    def known(self, value: Value) -> NDArray | None:
        step = next((step for step in reversed(self.steps) if value in step.outputs), None)
        if step is None:
            return self.outer.known(value)
        inputs: list[Value | None] = []
        for x in step.inputs:
            data = self.known(x) if x and step.operator.widens else None
            if x and data is None:
                return None
            inputs.append(None if data is None else Array(data))
        return NUMPY.known(
            NUMPY.apply(step.operator, inputs, step.attributes)[step.outputs.index(value)]
        )

    def size_of(self, symbol: Symbol) -> Value:
        with interpreting(self.outer):
            return self.outer.size_of(symbol)

    def random_stream(self) -> tuple[Value, int]:
        with interpreting(self.outer):
            state, stream = self.outer.random_stream()
        return self._vary(state), stream
