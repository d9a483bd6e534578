"""Finds the values that the loss depends on only if a branch goes one way.

In other steps eager code has no gradient for them, and so neither decays nor moves such a weight.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from operator import or_

from tilegrad_compiler.autodiff.walk import upstream
from tilegrad_compiler.core.routines import Routine, Tracer, inner_steps
from tilegrad_compiler.core.values import Step, Value, constant, interpreting
from tilegrad_compiler.operators.branching import branch, saved_ways
from tilegrad_compiler.operators.control_flow import saved_turns, scan

Condition = Value | None
"""None stands for always."""
Reach = dict[Value, Condition]
Values = Sequence[Value]


def conditions_of_reach(steps: Sequence[Step], loss: Value) -> dict[Value, Value]:
    return {x: condition for x, condition in _reach(steps, [(loss, None)]).items() if condition}


def both(a: Condition, b: Condition) -> Condition:
    return a & b if a and b else a or b


def _reach(steps: Sequence[Step], seeds: Iterable[tuple[Value, Condition]]) -> Reach:
    reached: Reach = {}

    def add(pairs: Iterable[tuple[Value, Condition]]) -> None:
        for x, new in pairs:
            old = reached.get(x, new)
            reached[x] = old if old is new else old and new and old | new

    add(seeds)
    for step in reversed(steps):
        if seeded := {i: reached[y] for i, y in enumerate(step.outputs) if y in reached}:
            add((_through_routines if _hides_branch(step) else _passed_back)(step, seeded))
    return reached


def _hides_branch(step: Step) -> bool:
    return any(inner.operator.name == "Branch" for inner in inner_steps(step))


def _passed_back(step: Step, seeded: dict[int, Condition]) -> Iterator[tuple[Value, Condition]]:
    for position, condition in seeded.items():
        if step.operator.name != "Branch":
            sources = upstream([step], [step.outputs[position]])
            yield from ((x, condition) for x in step.inputs if x and x in sources)
            continue
        choice, *operands = filter(None, step.inputs)
        ways = step.attributes["then"], step.attributes["otherwise"]
        first, second = (upstream(way.steps, [way.outputs[position]]) for way in ways)
        for x, inner in zip(operands, ways[0].inputs, strict=True):
            if inner in first and inner in second:
                yield x, condition
            elif inner in first or inner in second:
                yield x, both(condition, choice if inner in first else ~choice)


def _through_routines(step: Step, seeded: dict[int, Condition]) -> Iterable[tuple[Value, Value]]:
    """An inner branch's choice is known only inside, so the routine runs again to give it."""
    inputs, attributes = list(filter(None, step.inputs)), step.attributes
    if step.operator.name == "Scan":
        return zip(inputs, _through_loop(inputs, step.outputs, seeded, **attributes), strict=True)
    choice, *operands = inputs
    saved = saved_ways(operands, step.outputs, **attributes)
    ways = (
        partial(_truths, way, saved, [(way.outputs[i], seed) for i, seed in seeded.items()])
        for way in (attributes["then"], attributes["otherwise"])
    )
    return zip(operands, branch(choice, *ways), strict=True)


def _through_loop(
    inputs: Values,
    outputs: Values,
    seeded: dict[int, Condition],
    body: Routine,
    carries: int,
    rows: int,
    reverse: bool,
) -> list[Value]:
    """Goes back over the turns as the gradient does, with truths in the place of gradients."""
    results = [*body.outputs, *body.inputs[:carries]]
    stacked = [(results[i], seed) for i, seed in seeded.items() if i >= carries]
    saved = saved_turns(inputs, outputs, body, carries, rows)
    given = dict(zip(body.inputs, inputs, strict=True))

    def turn(truths: list[Value], row: list[Value]) -> tuple[Values, Values]:
        seeds = [*zip(results[:carries], truths, strict=False), *stacked]
        found = _truths(body, given | dict(zip(saved, row, strict=True)), seeds)
        return [*found[:carries], *map(or_, truths[carries:], found[carries:])], []

    start = [i < carries and i in seeded for i in range(len(inputs))]
    truths = [(is_seeded and seeded[i]) or constant(is_seeded) for i, is_seeded in enumerate(start)]
    return scan(turn, truths, list(saved.values()), reverse=not reverse)[0]


def _truths(
    routine: Routine, actual: dict[Value, Value], seeds: Iterable[tuple[Value, Condition]]
) -> list[Value]:
    """For each input, whether the seeds reach it."""
    with interpreting(tracer := Tracer()):
        reached = _reach(routine.steps, seeds)
        truths = [reached.get(x) or constant(x in reached) for x in routine.inputs]
    extended = Routine([], [*routine.repeatable_steps, *tracer.steps], truths)
    return extended(*(actual.get(x, x) for x in extended.captured))
