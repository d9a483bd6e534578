"""Finds the values that the loss depends on only if a branch goes one way.

In other steps eager code has no gradient for them, and so neither decays nor moves such a weight.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from tilegrad_compiler.autodiff.walk import upstream
from tilegrad_compiler.core.values import Step, Value

Condition = Value | None
"""None stands for always."""


def conditions_of_reach(steps: Sequence[Step], loss: Value) -> dict[Value, Value]:
    """A branch inside a loop or another branch counts as going both ways."""
    reached: dict[Value, Condition] = {loss: None}
    for step in reversed(steps):
        for x, new in _passed_back(step, reached):
            old = reached.get(x, new)
            reached[x] = old if old is new else old and new and old | new
    return {x: condition for x, condition in reached.items() if condition}


def _passed_back(step: Step, reached: dict[Value, Condition]) -> Iterator[tuple[Value, Condition]]:
    for position, y in enumerate(step.outputs):
        if y not in reached:
            continue
        if step.operator.name != "Branch":
            sources = upstream([step], [y])
            yield from ((x, reached[y]) for x in step.inputs if x and x in sources)
            continue
        choice, *operands = filter(None, step.inputs)
        ways = step.attributes["then"], step.attributes["otherwise"]
        first, second = (upstream(way.steps, [way.outputs[position]]) for way in ways)
        for x, inner in zip(operands, ways[0].inputs, strict=True):
            if inner in first and inner in second:
                yield x, reached[y]
            elif inner in first or inner in second:
                yield x, both(reached[y], choice if inner in first else ~choice)


def both(a: Condition, b: Condition) -> Condition:
    return a & b if a and b else a or b
