"""The kernel of one step, once its operands lie where it wants them."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import reduce

from tilegrad_compiler.core.dataflow import live_steps
from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT32
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Array, Step, Value, interpreting, op
from tilegrad_sim.costs import tiles
from tilegrad_sim.costs.classes import APPROXIMATE_GELU, RATES, CostClass, cost_class
from tilegrad_sim.costs.kernel import Kernel
from tilegrad_sim.costs.products import as_pair
from tilegrad_sim.lowering.flattening import Flattener
from tilegrad_sim.lowering.storage import Widths
from tilegrad_sim.targets.target import Target

_IN_A_SCALED_ADD = frozenset({"Add", "Sub", "Mul", "Where", "Cast"})


def count(x: Value) -> int:
    """The number of elements."""
    return fixed(math.prod(x.shape))


def operands(step: Step) -> list[Value]:
    """The inputs that are given."""
    return [x for x in step.inputs if x is not None]


def in_turn(kernels: Iterable[Kernel]) -> Kernel:
    """One kernel after another."""
    return reduce(Kernel.then, kernels, Kernel())


class Costs:
    """Called with a step of any class but products and loops, it gives the kernel."""

    def __init__(self, target: Target, width: Widths) -> None:
        self._target, self._width = target, width
        self._rules: dict[CostClass | None, Callable[[Step], Kernel]] = {
            CostClass.VIEW: lambda _: Kernel(),
            CostClass.ELEMENTWISE: self.elementwise,
            CostClass.FUSED: self._fused,
            CostClass.UPDATE: self._update,
            CostClass.REDUCTION: self._reduction,
            CostClass.COPY: self._copy,
            CostClass.LOOKUP: self._lookup,
            CostClass.PICK: self._pick,
            CostClass.POOL: self._pool,
            CostClass.SWEEP: self._sweep,
            CostClass.HOST: self._host,
        }

    def __call__(self, step: Step) -> Kernel:
        return self._rules[cost_class(step.operator)](step)

    def size(self, x: Value) -> int:
        """In bytes, as it is stored."""
        return count(x) * self._width(x)

    def elementwise(self, step: Step, held_by: int = 0) -> Kernel:
        """On the `held_by` tiles of the result, or on as many as its size suggests."""
        target, y, name = self._target, step.outputs[0], step.operator.name
        held_by = held_by or tiles.spread(target, self.size(y))
        rates = RATES[name]
        if name.startswith("Gelu") and step.attributes["approximate"] == "tanh":
            rates = APPROXIMATE_GELU
        elif name == "Div" and count(operands(step)[1]) < count(y):
            rates = RATES["Mul"]  # by the reciprocal
        elif name == "Pow" and isinstance(n := step.inputs[1], Array) and n.size == 1:
            rates = RATES["Mul" if n.data.item() in (2, 3) else name]
        widest = max(self._width(x) for x in (y, *operands(step)) if count(x) == count(y))
        kernel = tiles.elementwise(target, count(y), held_by, rates[widest > 2])
        small = [x for x in operands(step) if count(x) < count(y) and not isinstance(x, Array)]
        size = sum(tiles.distinct(count(x), count(y), held_by) * self._width(x) for x in small)
        return tiles.receive(target, size, held_by).then(kernel) if size else kernel

    def _fused(self, step: Step) -> Kernel:
        if step.operator.name.startswith("Normalization"):
            return self._norm(step)
        kernel = in_turn(map(Costs(self._target, Widths()), self._expansion(step)))
        # A softmax wants whole rows on a tile, where products give and take square blocks.
        size = self.size(x := max(operands(step), key=count))
        there = back = tiles.rearrange(self._target, size, turned=True)
        if step.operator.name == "Softmax" and x.ndim > 2:
            there = tiles.into_rows(self._target, size, self._width(x))
        return in_turn((there, kernel, *[back] * (self.size(step.outputs[0]) == size)))

    def _norm(self, step: Step) -> Kernel:
        """The library keeps the statistics and the normalised input for the backward pass."""
        target, y = self._target, step.outputs[0]
        width, held_by = self._width(y), tiles.spread(target, self.size(y))
        groups = count(y) // math.prod(fixed(y.shape[axis]) for axis in step.attributes["axes"])
        rate = RATES["Add"][width > 2]
        new, in_place = (
            tiles.elementwise(target, count(y), held_by, pace * rate)
            for pace in (1, tiles.IN_PLACE)
        )
        handing_out = tiles.receive(target, 4 * tiles.distinct(groups, count(y), held_by), held_by)
        sums = tiles.reduction(target, count(y), groups, width)
        statistic = in_turn((sums, tiles.compute(target, 0), handing_out))
        if step.operator.name == "NormalizationGrad":
            return in_turn((new, new, statistic, statistic, in_place.repeated(3)))
        if step.origin.phase == "backward":
            return in_turn((handing_out, new, in_place))
        affine = sum(not isinstance(x, Array) for x in operands(step)[1:])
        return in_turn((statistic, new, statistic, in_place.repeated(1 + affine)))

    def _update(self, step: Step) -> Kernel:
        """One scaled add for the weight and each moment, and whatever else its rule needs."""
        weight, target = step.outputs[0], self._target
        adds = [RATES["Add"][self._width(y) > 2] for y in step.outputs if y.shape == weight.shape]
        held_by = tiles.spread(target, self.size(weight))
        rest = [s for s in self._expansion(step) if s.operator.name not in _IN_A_SCALED_ADD]
        kernel = tiles.elementwise(target, count(weight), held_by, sum(adds))
        return kernel.then(in_turn(map(Costs(target, Widths()), rest)))

    def _expansion(self, step: Step) -> Sequence[Step]:
        """Its steps in the types that are stored, without those on scalars."""
        half = self._width(max(operands(step), key=count)) == 2
        inputs = [
            Value(x.shape, FLOAT16) if x and half and x.dtype == FLOAT32 else x for x in step.inputs
        ]
        if cost_class(step.operator) is CostClass.UPDATE:
            inputs = list(step.inputs)
        with interpreting(flattener := Flattener()):
            if step.operator.expansion:
                results = step.operator.expand(inputs, step.attributes)
            else:
                results = [_softmax(*filter(None, inputs), **step.attributes)]
        steps = live_steps(flattener.steps, results)
        return [s for s in steps if any(count(x) > 1 for x in operands(s))]

    def _reduction(self, step: Step) -> Kernel:
        x, searches = operands(step)[0], step.operator.name.startswith("Arg")
        rate = RATES["Less"][self._width(x) > 2] if searches else 0
        sizes = count(x), count(step.outputs[0]), self._width(x)
        if step.operator.name == "ReduceSum":
            return tiles.summation(self._target, *sizes)
        return tiles.reduction(self._target, *sizes, rate)

    def _copy(self, step: Step) -> Kernel:
        return Kernel(tiles.rearrange(self._target, self.size(step.outputs[0])).cycles, exchanges=1)

    def _lookup(self, step: Step) -> Kernel:
        x, indices = operands(step)
        table = x if step.operator.name == "Gather" else step.outputs[0]
        if isinstance(indices, Array):  # known when compiling, so only an exchange
            return self._copy(step)
        rows = fixed(table.shape[step.attributes["axis"]])
        return tiles.lookup(self._target, rows, self.size(table) // rows, count(indices))

    def _pick(self, step: Step) -> Kernel:
        x, indices, *_ = operands(step)
        kernel = tiles.pick(self._target, count(indices), self._width(x))
        return kernel if step.operator.name == "GatherElements" else self._copy(step).then(kernel)

    def _pool(self, step: Step) -> Kernel:
        is_gradient = step.operator.name == "MaxPoolingGrad"
        taps, stride = (as_pair(step.attributes[key]) for key in ("kernel_shape", "strides"))
        results = self.size(operands(step)[0] if is_gradient else step.outputs[0])
        return tiles.pool(self._target, results, taps, stride, is_gradient)

    def _sweep(self, step: Step) -> Kernel:
        x, target, axis = operands(step)[0], self._target, step.attributes["axis"]
        rounds = max(1, fixed(x.shape[axis]) - 1).bit_length()
        sorts = step.operator.name == "TopK"
        if sorts:  # a bitonic network, which also moves the indices
            rounds *= (fixed(step.outputs[0].shape[axis]).bit_length() + 2) // 2
        rate = RATES["Less" if sorts else "Add"][self._width(x) > 2]
        work = tiles.elementwise(target, count(x), tiles.spread(target, self.size(x)), rate)
        move = tiles.rearrange(target, self.size(x) + 4 * count(x) * sorts)
        return move.then(work).repeated(rounds)

    def _host(self, step: Step) -> Kernel:
        sizes = (sum(map(self.size, values)) for values in (operands(step), step.outputs))
        return in_turn(tiles.host_transfer(self._target, size) for size in sizes)


def _softmax(x: Value, *, axis: int) -> Value:
    powers = op.Exp(x - op.ReduceMax(x, axes=(axis,), keepdims=True))
    return powers / powers.sum((axis,))
