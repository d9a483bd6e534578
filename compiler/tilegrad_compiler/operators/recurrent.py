"""One direction of one recurrent layer, with PyTorch's formulas and order of gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilegrad_compiler.autodiff.walk import pull_back, pull_back_function
from tilegrad_compiler.core.values import (
    OPERATORS,
    Inputs,
    Step,
    Thunks,
    Value,
    apply,
    op,
    zeros_like,
)
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.table import composite, computed, gradient, same_type


def _gates(x: Value, count: int) -> list[Value]:
    width = x.shape[1] // count
    return [narrow(x, 1, i * width, (i + 1) * width) for i in range(count)]


def _lstm(driven: Value, fed_back: Value, hidden: Value, cell: Value) -> list[Value]:
    write, keep, candidate, read = _gates(driven + fed_back, 4)
    cell = op.Sigmoid(keep) * cell + op.Sigmoid(write) * op.Tanh(candidate)
    return [op.Sigmoid(read) * op.Tanh(cell), cell]


def _gru(driven: Value, fed_back: Value, hidden: Value) -> list[Value]:
    ours, theirs = _gates(driven, 3), _gates(fed_back, 3)
    reset, keep = op.Sigmoid(ours[0] + theirs[0]), op.Sigmoid(ours[1] + theirs[1])
    candidate = op.Tanh(ours[2] + reset * theirs[2])
    return [candidate + keep * (hidden - candidate)]


CELLS: dict[str, Callable[..., list[Value]]] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda driven, fed_back, hidden: [op.Tanh(driven + fed_back)],
    "rnn_relu": lambda driven, fed_back, hidden: [op.Relu(driven + fed_back)],
}


def _run(
    driven: Value,
    nudges: Value | None,
    weight: Value,
    bias: Value | None,
    projection: Value | None,
    *state: Value,
    cell: str,
    reverse: bool,
) -> Sequence[Value]:
    """`nudges` are added to the state's share of the gates, to find the gradient of that."""

    def step(old: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        fed_back = op.Gemm(old[0], weight, *([bias] if bias else []), transA=False, transB=True)
        new = CELLS[cell](row[0], fed_back + row[1] if nudges else fed_back, *old)
        if projection:
            new[0] = op.Gemm(new[0], projection, transA=False, transB=True)
        return new, new[:1]

    last, outputs = scan(step, state, [driven, *filter(None, [nudges])], reverse=reverse)
    return *outputs, *last


@composite("Recurrence")
def _recurrence(driven: Value, *rest: Any, **attributes: Any) -> Sequence[Value]:
    """Takes the inputs' share of the gates as [time, batch, gates], the weight, the bias, the
    projection and the first states. Gives all outputs and the last states."""
    return _run(driven, None, *rest, **attributes)


@gradient("Recurrence")
def _recurrence_gradient(
    g: Inputs, y: Sequence[Value], *inputs: Any, cell: str, reverse: bool
) -> Thunks:
    driven, weight, bias, projection, *state = inputs
    if projection:
        operator, attributes = OPERATORS["Recurrence"], {"cell": cell, "reverse": reverse}
        step = Step(replace(operator, gradient=None), inputs, attributes, y)
        return computed(pull_back(step, g, [x is not None for x in inputs]))
    seeds = [seed or zeros_like(output) for seed, output in zip(g, y, strict=True)]
    found = apply(
        "RecurrenceGrad", y[0], driven, weight, bias, *state, *seeds, cell=cell, reverse=reverse
    )
    time, batch, width = y[0].shape
    of_fed_back = found[-len(state) - 1].reshape(time * batch, weight.shape[0])

    def of_weight() -> Value:
        parts = [
            state[0].reshape(1, batch, width),
            narrow(y[0], 0, int(reverse), time - 1 + reverse),
        ]
        before = op.Concat(*parts[:: -1 if reverse else 1], axis=0).reshape(time * batch, width)
        return op.Gemm(of_fed_back, before, transA=True, transB=False)

    return lambda: found[0], of_weight, lambda: of_fed_back, None, *computed(found[-len(state) :])


def _recurrence_grad_type(
    outputs: Value, driven: Value, *rest: Value, cell: str, reverse: bool
) -> Sequence[Value]:
    states = rest[2 : 1 + len(rest) // 2]
    return list(map(same_type, (driven, *[driven] * (cell == "gru"), *states)))


@composite("RecurrenceGrad", infer=_recurrence_grad_type)
def _recurrence_grad(
    outputs: Value, driven: Value, *rest: Any, cell: str, reverse: bool
) -> Sequence[Value]:
    """Takes the outputs, the operands less the projection, and the gradients of all results.

    Gives those of the inputs' share of the gates, of the state's share where that differs, which it
    does in a GRU, and of the first states. The weight's then takes one large product.
    """
    (weight, bias, *state), seeds = rest[: 1 + len(rest) // 2], rest[1 + len(rest) // 2 :]

    def run(xs: Sequence[Any]) -> Sequence[Value]:
        return _run(xs[0], xs[1], weight, bias, None, *xs[2:], cell=cell, reverse=reverse)

    inputs = [driven, zeros_like(driven) if cell == "gru" else None, *state]
    return list(
        filter(None, pull_back_function(run, inputs, seeds, [x is not None for x in inputs]))
    )
