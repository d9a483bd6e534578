"""What holds of a step wherever it is placed, and so serves every placement that is tried."""

from __future__ import annotations

from collections.abc import Collection, Hashable

from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import Array, Step, Value
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.lowering.flattening import FlatStep
from tilegrad_sim.lowering.operators import operands
from tilegrad_sim.lowering.storage import Widths


class Survey:
    """With `halves`, the inputs that are stored narrow, the step's results may be so too."""

    def __init__(self, step: FlatStep, halves: Collection[Value] = ()) -> None:
        needed = [] if halves else [*step.results, *step.successors.values()]
        self.width = Widths(step.steps, needed, halves)
        self.kernels: dict[Hashable, Kernel] = {}
        self.sources: dict[Value, Value] = {}
        """For each value that is only another shape or type of one, that one."""
        for one in filter(self._renames, step.steps):
            x = operands(one)[0]
            self.sources[one.outputs[0]] = self.sources.get(x, x)
        self._codes, self._signatures = dict[Value, int](), dict[Hashable, int]()

    def code_of(self, step: Step) -> int:
        """Equal for steps that agree in all that a kernel depends on, besides layouts."""
        if (y := step.outputs[0]) not in self._codes:
            values = (*operands(step), *step.outputs)
            types = [(x.shape, self.width(x), isinstance(x, Array) and id(x)) for x in values]
            attributes = sorted(item for item in step.attributes.items() if item[0] != "stream")
            signature = step.operator.name, *types, *attributes
            self._codes[y] = self._signatures.setdefault(signature, len(self._signatures))
        return self._codes[y]

    def _renames(self, step: Step) -> bool:
        if step.operator.name != "Cast":
            return step.operator.name == "Reshape"
        x, y = operands(step)[0], step.outputs[0]
        return self.width(x) == self.width(y) and (x.dtype in FLOATS) == (y.dtype in FLOATS)
