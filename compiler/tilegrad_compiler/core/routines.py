"""Functions of values that are traced once and kept as data, such as the body of a loop."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import count
from typing import NamedTuple

from tilegrad_compiler.core.dataflow import makers_in_order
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
        return describe(self.inputs, self.steps, self.outputs).structure


class Description(NamedTuple):
    structure: Hashable
    """Equal, and equal in `repr`, for steps that differ only in origins and constants' elements."""
    constants: list[Array]
    """One for each use, in order, so that it makes no difference which are one object."""


def describe(
    inputs: Sequence[Value], steps: Iterable[Step], outputs: Iterable[Value]
) -> Description:
    """A routine has no constants of its own: they are operands of the step that holds it."""
    numbers: dict[Value | None, int] = {x: i for i, x in enumerate((None, *inputs))}
    constants: list[Array] = []

    def name(x: Value | None) -> int | str:
        if x in numbers or not isinstance(x, Array):
            return numbers[x]
        constants.append(x)
        return repr(x)

    rows, counter = [], count(len(inputs) + 1)
    for step in steps:
        attributes = (
            (key, describe(x.inputs, x.steps, x.outputs).structure if isinstance(x, Routine) else x)
            for key, x in sorted(step.attributes.items())
        )
        rows.append((step.operator.name, *map(name, step.inputs), *attributes))
        numbers.update(zip(step.outputs, counter, strict=False))
    return Description((*map(repr, inputs), tuple(rows), *map(name, outputs)), constants)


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


class Evaluator:
    """Computes the values that depend on constants alone, and remembers its answers."""

    def __init__(
        self, maker_of: Callable[[Value], Step | None], outer: Interpreter = NUMPY
    ) -> None:
        """`outer` is asked about the values that no step makes."""
        self._maker_of, self._outer = maker_of, outer
        self._varies: dict[Value | None, bool] = {None: False}
        self._answers: dict[Value | None, Value | None] = {None: None}

    def __call__(self, value: Value) -> NDArray | None:
        if self._depends_on_the_run(value):
            return None
        found = ChainMap({}, self._answers)  # what lies on the way may be large, and is not kept
        for step in makers_in_order([value], lambda x: None if x in found else self._maker_of(x)):
            results = NUMPY.apply(step.operator, [found[x] for x in step.inputs], step.attributes)
            found.update(zip(step.outputs, results, strict=True))
        self._answers[value] = answer = found[value]
        return None if answer is None else NUMPY.known(answer)

    def _depends_on_the_run(self, value: Value) -> bool:
        for step in makers_in_order([value], self._undecided_maker):
            varies = (
                calls_host(step) or step.is_symbolic or any(self._varies[x] for x in step.inputs)
            )
            self._varies.update(dict.fromkeys(step.outputs, varies))
        return self._varies[value]

    def _undecided_maker(self, x: Value) -> Step | None:
        if x in self._varies:
            return None
        if (step := self._maker_of(x)) is None:
            data = self._outer.known(x)
            self._varies[x], self._answers[x] = data is None, None if data is None else Array(data)
        return step


class Numbering:
    """Gives one key to values that like steps make of the same inputs, as two uses of a mask."""

    def __init__(self, maker_of: Callable[[Value], Step | None]) -> None:
        self._maker_of = maker_of
        self._keys: dict[Value | None, Hashable] = {}
        self._numbers: dict[Hashable, int] = {}

    def __call__(self, value: Value) -> Hashable:
        keys = self._keys
        for step in makers_in_order(
            [value], lambda x: None if x in keys or not x else self._maker_of(x)
        ):
            inputs = [keys.get(x, x) for x in step.inputs]
            if step.operator.name in ("Identity", "StopGradient"):
                keys[step.outputs[0]] = inputs[0]
                continue
            whole = step.operator, *inputs, *sorted(step.attributes.items())
            number = self._numbers.setdefault(whole, len(self._numbers))
            keys.update({y: (number, i) for i, y in enumerate(step.outputs)})
        return keys.get(value, value)


class Tracer(Interpreter):
    """Collects steps instead of running them. `vary` gives the routine its own random state."""

    def __init__(self, vary: Callable[[Value], Value] = lambda state: state) -> None:
        self.outer, self._vary = current_interpreter(), vary
        self.default_float = self.outer.default_float
        self.steps: list[Step] = []
        self._makers: dict[Value, Step] = {}
        self._evaluate = Evaluator(self._makers.get, self.outer)

    @property
    def origin(self) -> Origin:
        return self.outer.origin

    @origin.setter
    def origin(self, origin: Origin) -> None:
        self.outer.origin = origin

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        outputs = [Value(y.shape, y.dtype) for y in operator.output_types(inputs, attributes)]
        self.steps.append(Step(operator, inputs, attributes, outputs, self.origin))
        self._makers.update(dict.fromkeys(outputs, self.steps[-1]))
        return outputs

    def known(self, value: Value) -> NDArray | None:
        return self._evaluate(value)

    def size_of(self, symbol: Symbol) -> Value:
        with interpreting(self.outer):
            return self.outer.size_of(symbol)

    def random_stream(self) -> tuple[Value, int]:
        with interpreting(self.outer):
            state, stream = self.outer.random_stream()
        return self._vary(state), stream
