"""How many bytes each element takes on the device.

A graph widens float16 around a product or a norm, to say in what precision it is computed. An IPU
kernel does that in registers, so such float32 values are stored, and costed, as float16.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence

from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS, HALVES
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Array, Step, Value
from tilegrad_sim.costs.classes import CostClass, cost_class

_SINKS = (CostClass.REDUCTION, CostClass.UPDATE)
"""These read float16 whatever they write."""


class Widths:
    """`outputs` are needed in full. `halves` are inputs that are known to be stored narrow."""

    def __init__(
        self,
        steps: Sequence[Step] = (),
        outputs: Collection[Value] = (),
        halves: Iterable[Value] = (),
    ) -> None:
        wide, self._half = _needed_wide(steps, outputs), set(halves)
        exact = set(self._half)  # float16 would hold them, though some reader wants float32
        for step in steps:
            kind = cost_class(step.operator)
            floats = [
                x for x in step.inputs if x and x.dtype in FLOATS and not isinstance(x, Array)
            ]
            if kind is CostClass.PRODUCT:
                large = floats[:2]
            else:
                most = max((fixed(x.size) for x in floats), default=0)
                large = [x for x in floats if x.size == most]
            is_narrow = bool(large) and all(x in exact or x.dtype in HALVES for x in large)
            if (is_narrow and kind is not CostClass.HOST) or kind is CostClass.UPDATE:
                narrow = [y for y in _results(step) if y.dtype == FLOAT32 and y not in wide]
                self._half.update(narrow)
                copies = kind is CostClass.VIEW or step.operator.name == "Cast"
                exact.update(step.outputs if copies else narrow)

    def __call__(self, x: Value) -> int:
        return 2 if x in self._half else min(x.dtype.itemsize, 4)


def _results(step: Step) -> Sequence[Value]:
    """Without a norm's statistics, which stay float32."""
    return step.outputs[:1] if cost_class(step.operator) is CostClass.FUSED else step.outputs


def _needed_wide(steps: Sequence[Step], outputs: Collection[Value]) -> set[Value | None]:
    wide: set[Value | None] = set(outputs)
    for step in reversed(steps):
        kind, results = cost_class(step.operator), _results(step)
        is_wanted = kind is CostClass.HOST or any(y in wide and y.dtype == FLOAT32 for y in results)
        if is_wanted and kind not in _SINKS:
            wide.update(step.inputs)
    return wide
