"""A choice at run time between two routines, of which only one runs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache, partial

from tilegrad_compiler.autodiff.walk import backward
from tilegrad_compiler.core.dtypes import BOOL, FLOATS
from tilegrad_compiler.core.routines import Routine, Tracer, host_results
from tilegrad_compiler.core.shapes import agree
from tilegrad_compiler.core.values import (
    Inputs,
    Thunks,
    Value,
    apply,
    current_interpreter,
    interpreting,
    op,
    zeros_like,
)
from tilegrad_compiler.operators.table import are_alike, composite, gradient, require

Values = Sequence[Value]
Way = Callable[[], Values]


def branch(condition: Value, then: Way, otherwise: Way) -> list[Value]:
    """Both functions are traced. They use values from outside, and give results alike."""
    require(agree(condition.size, 1), f"A condition must have one element, but is {condition}.")
    ways = []
    for way in (then, otherwise):
        with interpreting(tracer := Tracer()):
            ways.append(Routine([], tracer.steps, way()))
    first, second = (list(way.outputs) for way in ways)
    complaint = f"The results of two branches must correspond: {first}, {second}."
    require(are_alike(first, second), complaint)
    return _run(condition.cast(BOOL).reshape(), ways, {}) if first else []


def _run(condition: Value, ways: Sequence[Routine], actual: dict[Value, Value]) -> list[Value]:
    """Gives both ways the same inputs, for which `actual` may have other values."""
    count, kept = len(ways[0].outputs), [y for way in ways for y in host_results(way.steps)]
    ways = [_giving_also(way, kept) for way in ways]
    shared = list(dict.fromkeys(x for way in ways for x in way.captured))
    then, otherwise = (Routine(shared, way.steps, way.outputs) for way in ways)
    operands = (actual.get(x, x) for x in shared)
    return list(apply("Branch", condition, *operands, then=then, otherwise=otherwise))[:count]


def _giving_also(way: Routine, kept: Values) -> Routine:
    """Zeros stand for what the host gives on the other way."""
    own = set(host_results(way.steps))
    with interpreting(tracer := Tracer()):
        more = [y if y in own else zeros_like(y) for y in kept]
    return Routine([], [*way.steps, *tracer.steps], [*way.outputs, *more])


def saved_ways(
    operands: Values, outputs: Values, then: Routine, otherwise: Routine
) -> dict[Value, Value]:
    """The values that the repeatable steps of either way need to run again."""
    saved = dict(zip(then.inputs, operands, strict=True))
    return saved | then.host_results_among(outputs) | otherwise.host_results_among(outputs)


def _branch_type(*_: Value, then: Routine, otherwise: Routine) -> Values:
    return [Value(y.shape, y.dtype) for y in then.outputs]


@composite("Branch", infer=_branch_type, widens=False)
def _both_ways(condition: Value, *inputs: Value, then: Routine, otherwise: Routine) -> Values:
    if (known := current_interpreter().known(condition)) is not None:
        return (then if known else otherwise)(*inputs)
    pairs = zip(then(*inputs), otherwise(*inputs), strict=True)
    return [op.Where(condition, *pair) for pair in pairs]


@gradient("Branch")
def _branch_gradient(
    g: Value | Inputs,
    y: Value | Values,
    condition: Value,
    *inputs: Value,
    then: Routine,
    otherwise: Routine,
) -> Thunks:
    floats, reached = [x for x in then.inputs if x.dtype in FLOATS], set[Value]()

    def backwards(way: Routine) -> Routine:
        pairs = zip(way.outputs, [g] if isinstance(g, Value) else g, strict=True)
        with interpreting(tracer := Tracer()):
            found = backward(way.steps, [(y, seed) for y, seed in pairs if seed], floats)
            gradients = [found.get(x) or zeros_like(x) for x in floats]
        reached.update(found)
        return Routine([], [*way.repeatable_steps, *tracer.steps], gradients)

    @cache
    def gradients() -> dict[Value, Value]:
        actual = saved_ways(inputs, [y] if isinstance(y, Value) else y, then, otherwise)
        results = _run(condition, [backwards(then), backwards(otherwise)], actual)
        return {x: result for x, result in zip(floats, results, strict=True) if x in reached}

    return [None, *(partial(lambda x: gradients().get(x), x) for x in then.inputs)]
