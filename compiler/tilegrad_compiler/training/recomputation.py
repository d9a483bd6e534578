"""Trades time for memory: the backward pass computes again what lies between checkpoints."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.dataflow import live_steps, makers_in_order
from tilegrad_compiler.core.routines import calls_host
from tilegrad_compiler.core.values import OPERATORS, Array, Step, Value
from tilegrad_compiler.operators.gradient_flow import FORGOTTEN


def with_recomputation(
    forward: Sequence[Step], backward: Sequence[Step], needed: Sequence[Value]
) -> list[Step]:
    """All live steps. Random numbers come from counters, so a second dropout has the same mask."""
    backward = live_steps(backward, needed)
    makers, steps = _forgotten(forward), list(forward)
    again: dict[Value | None, Value] = {}

    def repeat(step: Step, after: Value) -> None:
        origin = step.origin._replace(phase="recomputation")
        inputs = [again.get(x, x) for x in step.inputs]
        if inputs == list(step.inputs) and (first := inputs[0]):  # or the two would be merged
            inputs[0] = held_back = _like(first)
            steps.append(Step(OPERATORS["After"], [first, after], {}, [held_back], origin))
        outputs = list(map(_like, step.outputs))
        again.update(zip(step.outputs, outputs, strict=True))
        steps.append(Step(step.operator, inputs, step.attributes, outputs, origin))

    for previous, step in zip([None, *backward], backward, strict=False):
        if previous:
            for maker in makers_in_order(
                step.inputs, lambda x: None if x in again else makers.get(x)
            ):
                repeat(maker, previous.outputs[0])
        steps.append(step._replace(inputs=[again.get(x, x) for x in step.inputs]))
    return live_steps(steps, needed)


def _like(x: Value) -> Value:
    return Value(x.shape, x.dtype)


def _forgotten(forward: Sequence[Step]) -> dict[Value | None, Step]:
    """The values that are not kept, and the steps that make them: those before the last checkpoint
    that no checkpoint keeps, and those inside a stretch that is marked as forgotten.

    Whatever else passes from one stretch to a later one is kept too, as are constants and what the
    host computes.
    """
    makers: dict[Value | None, Step] = {}
    stretch: dict[Value | None, Step] = {}
    fixed: set[Value] = set()
    for step in forward:
        mark = _mark(step)
        for x in step.inputs:
            if x in makers and (mark is None or mark != _mark(makers[x])):
                del makers[x]
        if step.operator.name == "Checkpoint":
            makers |= {y: maker for y, maker in stretch.items() if y not in step.inputs}
            stretch = {}
        elif all(x is None or isinstance(x, Array) or x in fixed for x in step.inputs):
            fixed.update(step.outputs)
        elif not calls_host(step):
            (stretch if mark is None else makers).update(dict.fromkeys(step.outputs, step))
    return makers


def _mark(step: Step) -> object:
    return dict(step.origin.hints).get(FORGOTTEN)
