"""Drops the steps that mattered only while gradients were being derived."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from tilegrad_compiler.core.values import Step, Value
from tilegrad_compiler.operators.gradient_flow import MARKERS


class Tidying:
    """Leaves out identities and gradient markers, and remembers what stands in their place."""

    def __init__(self) -> None:
        self._replacements: dict[Value, Value] = {}

    def value(self, x: Value) -> Value:
        return self._replacements.get(x, x)

    def __call__(self, steps: Iterable[Step]) -> list[Step]:
        kept = []
        for step in steps:
            inputs = [x and self.value(x) for x in step.inputs]
            if step.operator.name == "Identity" or step.operator.name in MARKERS:
                self._replacements.update(zip(step.outputs, filter(None, inputs), strict=False))
            else:
                kept.append(step._replace(inputs=inputs))
        return kept


def live_steps(steps: Sequence[Step], needed: Iterable[Value]) -> list[Step]:
    wanted, kept = set[Value | None](needed), []
    for step in reversed(steps):
        if not wanted.isdisjoint(step.outputs):
            wanted.update(step.inputs)
            kept.append(step)
    return kept[::-1]
