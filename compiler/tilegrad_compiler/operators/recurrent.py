"""One direction of one recurrent layer, with PyTorch's formulas and order of gates."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.table import composite


def _gates(x: Value, count: int) -> list[Value]:
    width = fixed(x.shape[1]) // count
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


@composite("Recurrence")
def _recurrence(
    driven: Value,
    weight: Value,
    bias: Value | None,
    projection: Value | None,
    *state: Value,
    cell: str,
    reverse: bool,
) -> Sequence[Value]:
    """From the inputs' share of the gates, [time, batch, gates]: all outputs and the last state."""

    def step(old: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        fed_back = op.Gemm(old[0], weight, *([bias] if bias else []), transA=False, transB=True)
        new = CELLS[cell](row[0], fed_back, *old)
        if projection:
            new[0] = op.Gemm(new[0], projection, transA=False, transB=True)
        return new, new[:1]

    last, outputs = scan(step, state, [driven], reverse=reverse)
    return *outputs, *last
