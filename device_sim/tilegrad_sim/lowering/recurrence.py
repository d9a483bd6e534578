"""Recurrent layers as an IPU's library runs them, where that is not how the graph does.

The graph suits a CPU: it multiplies the inputs of all time steps at once, and its backward pass
runs the layer again. The library does all its products step by step, and keeps the gates.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Step, Value, op
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.recurrent import CELLS
from tilegrad_sim.costs.classes import PRODUCTS
from tilegrad_sim.costs.kernel import Cycles, Kernel
from tilegrad_sim.costs.tiles import compute
from tilegrad_sim.lowering.tasks import Task, Tensor
from tilegrad_sim.targets.target import Target

OWN_CELL = ("own_cell", True)
"""The hint of a loop whose cell the library has written out, not put together from operators."""
_PASSING = ("Reshape", "Cast", "Identity")


def with_stepwise_products(steps: Sequence[Step]) -> Iterator[Step]:
    """Hints the products that make a layer's gates, or take their gradients, with its length."""
    lengths: dict[Value | None, int] = {}
    for step in reversed(steps):
        if step.operator.name == "Recurrence":
            lengths[step.inputs[0]] = fixed(step.outputs[0].shape[0])
        elif step.operator.name in _PASSING and step.outputs[0] in lengths:
            lengths[step.inputs[0]] = lengths[step.outputs[0]]
    gradients: dict[Value | None, int] = {}
    for step in steps:
        name = step.operator.name
        if name == "RecurrenceGrad":
            gradients.update({y: fixed(y.shape[0]) for y in step.outputs if y.ndim == 3})
        elif name in _PASSING and step.inputs[0] in gradients:
            gradients[step.outputs[0]] = gradients[step.inputs[0]]
        elif name == "Gemm" and (n := lengths.get(step.outputs[0], gradients.get(step.inputs[0]))):
            hints = (*step.origin.hints, ("time_steps", n))
            step = step._replace(origin=step.origin._replace(hints=hints))
        if name.startswith("Recurrence") and step.attributes["cell"] == "lstm":
            step = step._replace(origin=step.origin._replace(hints=(*step.origin.hints, OWN_CELL)))
        yield step


def as_own_cell(tasks: Sequence[Task], target: Target) -> Kernel:
    """One turn of an LSTM. Its gates lie alike, and are worked on together wherever they can be."""
    depths: dict[Tensor, int] = {}
    kernel = Kernel()
    for task in tasks:
        depth = max((depths.get(x, 0) for x in task.reads), default=0) + task.in_place
        depths.update(dict.fromkeys(task.writes, depth))
        if task.name in PRODUCTS:
            kernel = kernel.then(task.kernel)
        else:
            kernel = kernel.then(Kernel(Cycles(task.kernel.cycles.compute - target.launch_cycles)))
    return kernel.then(compute(target, 0).repeated(max(depths.values(), default=0)))


def gradient_from_gates(
    outputs: Value, gates: Value, *rest: Any, cell: str, reverse: bool
) -> Sequence[Value]:
    """Has the costs and the types of `RecurrenceGrad`, but not its values.

    The inputs' share of the gates stands for the kept gates, and the outputs for the kept states.
    """
    weight, (of_outputs, *of_last) = rest[0], rest[1 + len(rest) // 2 :]

    def step(carried: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        kept, seeds = (
            [row[0], row[0], *[row[1]] * len(carried)],
            [carried[0] + row[2], *carried[1:]],
        )
        of_driven, of_fed_back, direct, *others = pull_back_function(
            lambda xs: CELLS[cell](*xs), kept, seeds, [True] * len(kept)
        )
        assert of_driven and of_fed_back
        hidden = op.Gemm(of_fed_back, weight, transA=False, transB=False)
        new = [hidden + direct if direct else hidden, *filter(None, others)]
        return new, [of_driven, of_fed_back][: 1 + (cell == "gru")]

    first, stacked = scan(step, of_last, [gates, outputs, of_outputs], reverse=not reverse)
    return *stacked, *first
