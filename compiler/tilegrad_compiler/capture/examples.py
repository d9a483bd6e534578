"""Computes what a value is in the call that is being traced."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tilegrad_compiler.core.dataflow import makers_in_order
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.shapes import Symbol, with_symbols
from tilegrad_compiler.core.symbols import example
from tilegrad_compiler.core.values import NUMPY, Array, Step, Value
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import producer

Compute = Callable[[Sequence[Step], Mapping[Value, NDArray]], Mapping[Value, NDArray]]
"""Runs steps of fixed sizes on their inputs, and gives all their results."""


def with_numpy(steps: Sequence[Step], inputs: Mapping[Value, NDArray]) -> dict[Value, NDArray]:
    found: dict[Any, Any] = {x: Array(data) for x, data in inputs.items()}
    for step in steps:
        try:
            results = NUMPY.apply(step.operator, list(map(found.get, step.inputs)), step.attributes)
        except Error as error:
            error.location = error.location or str(step.origin)
            raise
        found.update(zip(step.outputs, results, strict=True))
    return {y: found[y].data for step in steps for y in step.outputs}


class Examples:
    """Keeps all that lies on the way, so that many reads cost one forward pass."""

    def __init__(self, of_input: Callable[[Value], NDArray], compute: Compute) -> None:
        self._of_input, self._compute = of_input, compute
        self._arrays: dict[Value, NDArray] = {}

    def __call__(self, value: Value) -> NDArray:
        for step in self._missing(value):  # sizes first, which may need some of the same steps
            Concrete().step(step)
        twins = Concrete()
        steps = list(map(twins.step, self._missing(value)))
        made = {y for step in steps for y in step.outputs}
        given = {twin: self._at_hand(x) for x, twin in twins.items() if twin not in made}
        found = self._compute(steps, given) if steps else {}
        self._arrays |= {x: found[twin] for x, twin in twins.items() if twin in made}
        return self._at_hand(value)

    def _missing(self, value: Value) -> list[Step]:
        steps, planned = [], set[Value]()

        def maker_of(x: Value | None) -> Step | None:
            return None if x in planned or x in self._arrays else producer(x)

        for step in makers_in_order([value], maker_of):
            steps.append(step)
            planned.update(step.outputs)
        return steps

    def _at_hand(self, x: Value) -> NDArray:
        if isinstance(x, Array):
            return x.data
        return self._arrays[x] if x in self._arrays else self._of_input(x)


class Concrete(dict[Value, Value]):
    """Gives values and steps with numbers in the place of symbols."""

    def __init__(self, number: Callable[[Symbol], int] = example) -> None:
        self._number = number

    def __missing__(self, x: Value) -> Value:
        self[x] = Value(with_symbols(self._number, x.shape), x.dtype)
        return self[x]

    def step(self, step: Step) -> Step:
        return step._replace(
            inputs=[x and self[x] for x in step.inputs],
            attributes={name: self._setting(x) for name, x in step.attributes.items()},
            outputs=[self[y] for y in step.outputs],
        )

    def _setting(self, x: Any) -> Any:
        if not isinstance(x, Routine):
            return with_symbols(self._number, x)
        own = Concrete(self._number)
        steps = list(map(own.step, x.steps))
        return Routine([own[v] for v in x.inputs], steps, [own[y] for y in x.outputs])
