"""Lets traced steps pass through assembly as one node. An estimate has no use for their graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace

from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.values import OPERATORS, Array, Operator, Step, Value
from tilegrad_compiler.training.step import TracedStep


def _types(*_: Value, body: Routine) -> list[Value]:
    return [Value(y.shape, y.dtype) for y in body.outputs]


_BOX = Operator("Box", _types)


def boxed(step: TracedStep) -> TracedStep:
    """Only `unboxed` can read the graph that is assembled from it."""
    if step.boundary:  # assembly cuts such a step in two
        return step
    made = {y for one in step.steps for y in one.outputs}
    tables = step.outputs, step.changed, step.gradients, step.conditions
    results = list(dict.fromkeys(y for table in tables for y in table.values() if y in made))
    read = (x for x in Routine([], step.steps, results).captured if not isinstance(x, Array))
    body = Routine(inputs := list(read), step.steps, results)
    return replace(step, steps=[Step(_BOX, inputs, {"body": body}, results)] * bool(results))


def unboxed(steps: Iterable[Step]) -> Iterator[Step]:
    """With an Identity for each value that enters or leaves a box."""

    def passing(sources: Iterable[Value | None], names: Iterable[Value]) -> Iterator[Step]:
        pairs = zip(sources, names, strict=False)
        return (Step(OPERATORS["Identity"], [x], {}, [y]) for x, y in pairs)

    for step in steps:
        if step.operator is _BOX:
            body = step.attributes["body"]
            yield from passing(step.inputs, body.inputs)
            yield from body.steps
            yield from passing(body.outputs, step.outputs)
        else:
            yield step
