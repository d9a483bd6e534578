"""Lets traces that differ only in numbers share a program, by making those numbers inputs."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Collection, Hashable
from dataclasses import replace
from typing import Any, NamedTuple, TypeGuard

from tilegrad_compiler.capture.tracing import State
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.routines import Tracer, describe
from tilegrad_compiler.core.values import Array, Step, Value, in_full_precision, interpreting
from tilegrad_compiler.operators.host import host_functions
from tilegrad_compiler.training.step import TracedStep

Place = tuple[int, int]
"""A step and one of its operands. The outputs count as the operands of one more step."""
_SETTINGS = -1  # in an operand's place: the floats among a step's attributes, such as a rate


class Outline(NamedTuple):
    form: Hashable
    """All that decides a program, but for its numbers."""
    numbers: dict[Place, Hashable]

    def varying(self, other: Outline) -> set[Place]:
        return {place for place, x in self.numbers.items() if other.numbers[place] != x}


def outline_of(step: TracedStep) -> Outline:
    numbers, plain = dict[Place, Hashable](), list[Step]()
    for i, s in enumerate(step.steps):
        if floats := s.operator.expansion and [
            k for k, x in s.attributes.items() if type(x) is float
        ]:
            numbers[i, _SETTINGS] = tuple(repr(s.attributes[key]) for key in floats)
            s = s._replace(attributes={**s.attributes, **dict.fromkeys(floats)})
        for function in host_functions([s]):  # each trace puts its own in the program
            s = s._replace(attributes={"function": (function.name, repr(function.types))})
        plain.append(s)
    outputs = _outputs(step)
    for i, operands in enumerate((*(s.inputs for s in step.steps), outputs)):
        numbers |= {(i, j): _digest(x) for j, x in enumerate(operands) if isinstance(x, Array)}
    inputs = {**step.arguments, **{name: x.value for name, x in step.state.items()}}
    given = step.boundary.inputs if step.boundary else ()
    others = filter(None, (step.random_state, step.loss_scale, *given))
    tables: list[Any] = [step.arguments, step.state, *step.tables.values()]
    names = {id(x.host): name for name, x in step.state.items()}
    groups, *whole = step.training or [()]
    form = (
        describe([*inputs.values(), *others], plain, outputs).structure,
        [s.origin for s in step.steps],
        [list(table) for table in tables],
        [(rule, [names.get(id(x)) for x in weights]) for rule, weights in groups],
        (whole, step.keeping, step.updated_anchors, step.overlaps, step.streams),
        (step.device, step.device_settings),
        list(map(str, step.assumptions.conditions)),
    )
    return Outline(form, numbers)  # type: ignore[arg-type]


def places_of(step: TracedStep, numbers: Collection[Array]) -> set[Place]:
    steps = step.steps if numbers else ()
    return {(i, j) for i, s in enumerate(steps) for j, x in enumerate(s.inputs) if x in numbers}


def lifted(step: TracedStep, places: Collection[Place], host: Callable[[Array], Any]) -> TracedStep:
    """The numbers at `places` become state. `host` makes a tensor of one."""
    state, renamed, steps = dict(step.state), dict[Value | None, Value](), list[Step]()

    def as_input(x: Array) -> Value:
        value = Value(x.shape, x.dtype)
        state[f"<number {len(state) - len(step.state)}>"] = State(host(x), value)
        return value

    def operand(place: Place, x: Any) -> Any:
        return as_input(x) if place in places else renamed.get(x, x)

    for i, s in enumerate(step.steps if places else ()):
        s = s._replace(inputs=[operand((i, j), x) for j, x in enumerate(s.inputs)])
        if (i, _SETTINGS) not in places:
            steps.append(s)
            continue
        with interpreting(tracer := Tracer()):
            results = in_full_precision(s.operator, s.inputs, s.attributes, s.operator.expand)
        renamed.update(zip(s.outputs, results, strict=True))
        for inner in tracer.steps:
            inputs = [as_input(x) if _is_number(x, s) else x for x in inner.inputs]
            steps.append(inner._replace(inputs=inputs, origin=s.origin))
    outputs = (operand((len(step.steps), j), y) for j, y in enumerate(_outputs(step)))
    tables: Any = {k: {name: next(outputs) for name in x} for k, x in step.tables.items()}
    return replace(step, steps=steps if places else step.steps, state=state, **tables)


def _is_number(x: Any, outer: Step) -> TypeGuard[Array]:
    return isinstance(x, Array) and x.dtype in FLOATS and not x.ndim and x not in outer.inputs


def _outputs(step: TracedStep) -> list[Value]:
    return [y for table in step.tables.values() for y in table.values()]


def _digest(x: Array) -> bytes:
    data = x.data.tobytes()
    return data if len(data) < 64 else hashlib.blake2b(data).digest()
