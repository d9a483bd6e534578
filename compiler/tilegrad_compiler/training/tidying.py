"""Drops the steps that mattered only while gradients were being derived."""

from __future__ import annotations

from collections.abc import Iterable

from tilegrad_compiler.core.values import Step, Value
from tilegrad_compiler.operators.gradient_flow import PASSING, passed_on


class Tidying:
    """Leaves out identities and gradient markers, and remembers what stands in their place."""

    def __init__(self) -> None:
        self._replacements: dict[Value, Value] = {}

    def value(self, x: Value) -> Value:
        return self._replacements.get(x, x)

    def __call__(self, steps: Iterable[Step]) -> list[Step]:
        kept = []
        for step in steps:
            step = step._replace(inputs=[x and self.value(x) for x in step.inputs])
            if step.operator.name in PASSING and not step.origin.is_deliberate:
                self._replacements.update(zip(step.outputs, passed_on(step), strict=True))
            else:
                kept.append(step)
        return kept
