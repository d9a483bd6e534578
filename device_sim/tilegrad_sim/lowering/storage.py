"""How many bytes each element takes on the device.

A graph widens float16 around a norm or a sum, to say in what precision it is computed. An IPU
kernel does that in registers, so such float32 values are stored, and costed, as float16.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS, HALVES
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Array, Step, Value
from tilegrad_sim.costs.classes import CostClass, cost_class

_CARRIERS = (CostClass.VIEW, CostClass.ELEMENTWISE, CostClass.FUSED)
_SINKS = (CostClass.REDUCTION, CostClass.UPDATE)


class Widths:
    def __init__(self, steps: Sequence[Step] = (), outputs: Collection[Value] = ()) -> None:
        wide = _needed_wide(steps, outputs)
        self._half: set[Value] = set()
        for step in steps:
            kind, y = cost_class(step.operator), step.outputs[0]
            if kind is CostClass.UPDATE:
                self._half.update(y for y in step.outputs if y.dtype == FLOAT32 and y not in wide)
            elif y.dtype == FLOAT32 and y not in wide and kind in _CARRIERS:
                floats = [x for x in step.inputs if x and x.dtype in FLOATS]
                floats = [x for x in floats if not isinstance(x, Array)]
                most = max((fixed(x.size) for x in floats), default=0)
                if floats and all(self(x) == 2 for x in floats if x.size == most):
                    self._half.add(y)

    def __call__(self, x: Value) -> int:
        return 2 if x in self._half else min(x.dtype.itemsize, 4)


def _needed_wide(steps: Sequence[Step], outputs: Collection[Value]) -> set[Value | None]:
    wide: set[Value | None] = set(outputs)
    for step in reversed(steps):
        kind, y = cost_class(step.operator), step.outputs[0]
        narrows = step.operator.name == "Cast" and y.dtype in HALVES
        if not (narrows or kind in _SINKS or (kind in _CARRIERS and y not in wide)):
            wide.update(step.inputs)
    return wide
