"""The reverse walk. It does the chores that gradient rules would otherwise repeat."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence

from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.shapes import Dim, Symbol, agree, broadcast
from tilegrad_compiler.core.values import (
    Attributes,
    Inputs,
    Interpreter,
    Operator,
    Step,
    Value,
    current_interpreter,
    in_full_precision,
    interpreting,
    no_gradient,
    op,
)
from tilegrad_compiler.errors import Error

Hooks = Mapping[Value, Callable[[Value], Value]]


def backward(
    steps: Sequence[Step],
    seeds: Iterable[tuple[Value, Value]],
    wrt: Collection[Value],
    hooks: Hooks | None = None,
    visit: Callable[[Step], None] = lambda step: None,
) -> dict[Value, Value]:
    """The gradients of those of `wrt` that the seeded values depend on. No others are built.

    A hook replaces the whole gradient of its value. `visit` sees each step that is differentiated.
    """
    active, waiting = downstream(steps, wrt), dict(hooks or {})
    totals: dict[Value, Value] = {}

    def add(value: Value, g: Value) -> None:
        totals[value] = totals[value] + g if value in totals else g

    def finished(value: Value) -> Value | None:
        if value in totals and value in waiting:
            totals[value] = waiting.pop(value)(totals[value])
        return totals.get(value)

    for value, seed in seeds:
        if value in active:
            add(value, seed)
    for step in reversed(steps):
        needed = [x in active for x in step.inputs]
        if any(needed) and any(y in totals for y in step.outputs):
            visit(step)
            gradients = pull_back(step, [finished(y) for y in step.outputs], needed)
            for x, g in zip(step.inputs, gradients, strict=True):
                if x is not None and g is not None:
                    add(x, g)
    return {x: g for x in wrt if (g := finished(x)) is not None}


def downstream(steps: Iterable[Step], sources: Iterable[Value]) -> set[Value]:
    """The values from which a gradient can flow back to one of `sources`, and those."""
    reached = set(sources)
    for step in steps:
        if step.operator.gradient is not no_gradient and not reached.isdisjoint(step.inputs):
            reached.update(y for y in step.outputs if y.dtype in FLOATS)
    return reached


def upstream(steps: Sequence[Step], seeded: Iterable[Value]) -> set[Value]:
    """The values to which a gradient can flow back from one of `seeded`, and those."""
    reached = set(seeded)
    for step in reversed(steps):
        if step.operator.gradient is not no_gradient and not reached.isdisjoint(step.outputs):
            reached.update(x for x in step.inputs if x and x.dtype in FLOATS)
    return reached


def pull_back(step: Step, gradients: Inputs, needed: Sequence[bool]) -> list[Value | None]:
    """Turns the gradients of a step's outputs into those of its needed inputs."""
    rule = step.operator.gradient
    if rule is None:
        return _through_expansion(step, gradients, needed)
    if len(step.outputs) == 1:
        thunks = rule(gradients[0], step.outputs[0], *step.inputs, **step.attributes)
    else:
        thunks = rule(gradients, step.outputs, *step.inputs, **step.attributes)
    results: list[Value | None] = [None] * len(step.inputs)
    for i, (x, thunk, wanted) in enumerate(zip(step.inputs, thunks, needed, strict=False)):
        if x is not None and thunk and wanted and (g := thunk()) is not None:
            results[i] = sum_to(g, x, step.operator.name)
    return results


def sum_to(g: Value, x: Value, culprit: str) -> Value:
    """Undoes the broadcasting of `x`."""
    if g.shape != x.shape and g.ndim >= x.ndim and broadcast(g.shape, x.shape) == g.shape:
        sizes = (1,) * (g.ndim - x.ndim) + x.shape
        g = g.sum([axis for axis, size in enumerate(sizes) if size != g.shape[axis]])
        g = g.reshape(*x.shape)
    if g.dtype != x.dtype or not agree(g.shape, x.shape):
        raise Error(f"The gradient rule of {culprit} gave {g} for an input that is {x}.")
    return g


class Tape(Interpreter):
    """Notes the steps that pass through it to the interpreter that was current."""

    def __init__(self) -> None:
        self.inner = current_interpreter()
        self.steps: list[Step] = []

    def apply(self, operator: Operator, inputs: Inputs, attributes: Attributes) -> Sequence[Value]:
        with interpreting(self.inner):
            outputs = self.inner.apply(operator, inputs, attributes)
        self.steps.append(Step(operator, inputs, attributes, outputs))
        return outputs

    def size_of(self, symbol: Symbol) -> Value:
        with interpreting(self.inner):
            return self.inner.size_of(symbol)

    def symbol_for(self, number: Value, low: float = 0) -> Dim:
        with interpreting(self.inner):
            return self.inner.symbol_for(number, low)


def pull_back_function(
    function: Callable[[Inputs], Sequence[Value]],
    inputs: Inputs,
    gradients: Inputs,
    needed: Sequence[bool],
) -> list[Value | None]:
    """Runs `function` again and differentiates what it did."""
    # Copies keep apart the gradients of a value that is passed twice.
    inputs = [op.Identity(x) if wanted else x for x, wanted in zip(inputs, needed, strict=True)]
    with interpreting(tape := Tape()):
        outputs = function(inputs)
    seeds = [(y, g) for y, g in zip(outputs, gradients, strict=True) if g is not None]
    wrt = [x for x, wanted in zip(inputs, needed, strict=True) if x and wanted]
    totals = backward(tape.steps, seeds, wrt)
    return [totals.get(x) if x else None for x in inputs]


def _through_expansion(step: Step, gradients: Inputs, needed: Sequence[bool]) -> list[Value | None]:
    def expand(inputs: Inputs) -> Sequence[Value]:
        return in_full_precision(step.operator, inputs, step.attributes, step.operator.expand)

    return pull_back_function(expand, step.inputs, gradients, needed)
