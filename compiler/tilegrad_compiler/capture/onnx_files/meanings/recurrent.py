"""Recurrent layers, as our own where PyTorch has the same formulas, and else as a loop."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilegrad_compiler.capture.onnx_files.meanings.table import covers, meaning
from tilegrad_compiler.capture.onnx_files.sizes import positions
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, apply, full, op
from tilegrad_compiler.functions.linear import linear
from tilegrad_compiler.functions.shaping import cat, select, split, stack
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.recurrent import CELLS

_KINDS = {
    ("LSTM", "sigmoid", "tanh", "tanh"): "lstm",
    ("GRU", "sigmoid", "tanh"): "gru",
    ("RNN", "tanh"): "rnn_tanh",
    ("RNN", "relu"): "rnn_relu",
}
_GATES = {"LSTM": (0, 2, 3, 1), "GRU": (1, 0, 2), "RNN": (0,)}
"""Where ONNX keeps each of PyTorch's gates."""


def _in_our_order(name: str, x: Value) -> Value:
    gates = split(x, fixed(x.shape[0]) // len(_GATES[name]))
    return cat([gates[i] for i in _GATES[name]])


def _turn(
    cell: str, driven: Value, weight: Value, bias: Value, peepholes: Value | None, *old: Value
) -> list[Value]:
    fed_back, width = linear(old[0], weight, bias), fixed(old[0].shape[1])
    if cell == "gru_reset_first":
        reset, keep, _ = split(op.Sigmoid(driven + fed_back), width, 1)
        fed_back = linear(reset * old[0], split(weight, width)[2], split(bias, width)[2])
        candidate = op.Tanh(split(driven, width, 1)[2] + fed_back)
        return [candidate + keep * (old[0] - candidate)]
    if peepholes is None:
        return CELLS[cell](driven, fed_back, *old)
    write, keep, candidate, read = split(driven + fed_back, width, 1)
    to_write, to_read, to_keep = split(peepholes, width)
    memory = op.Sigmoid(keep + to_keep * old[1]) * old[1]
    memory = memory + op.Sigmoid(write + to_write * old[1]) * op.Tanh(candidate)
    return [op.Sigmoid(read + to_read * memory) * op.Tanh(memory), memory]


def _one_direction(
    cell: str,
    driven: Value,
    weight: Value,
    bias: Value,
    peepholes: Value | None,
    lengths: Value | None,
    state: Sequence[Value],
    reverse: bool,
) -> Sequence[Value]:
    if cell in CELLS and not (peepholes or lengths):
        return apply("Recurrence", driven, weight, bias, None, *state, cell=cell, reverse=reverse)
    count, batch = driven.shape[:2]
    ends = lengths.cast(INT64) if lengths else full((batch,), count, INT64)
    is_real = positions(count).reshape(count, 1, 1) < ends.reshape(batch, 1)

    def step(old: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        new = _turn(cell, row[0], weight, bias, peepholes, *old)
        kept = [op.Where(row[1], a, b) for a, b in zip(new, old, strict=True)]
        return kept, [op.Where(row[1], new[0], 0)]

    last, outputs = scan(step, state, [driven, is_real], reverse=reverse)
    return *outputs, *last


def _recurrent(
    name: str,
    x: Value,
    of_input: Value,
    of_state: Value,
    biases: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    activations: Sequence[str] = (),
    hidden_size: int = 0,
    layout: int = 0,
    linear_before_reset: int = 1,
) -> Sequence[Value]:
    directions, gates, width = of_state.shape
    x = x.swap(0, 1) if layout else x
    zeros = full((directions, x.shape[1], width), 0, x.dtype)
    given = (hidden, memory)[: 1 + (name == "LSTM")]
    initial = [zeros if s is None else s.swap(0, 1) if layout else s for s in given]
    usual = next(kind for kind in _KINDS if kind[0] == name)[1:]
    sides = []
    for side in range(fixed(directions)):
        kind = (name, *map(str.lower, activations[side * len(usual) :][: len(usual)] or usual))
        covers(kind in _KINDS, f"the activations {activations}")
        both = select(biases, 0, side) if biases else full((2 * gates,), 0, x.dtype)
        weights = select(of_input, 0, side), select(of_state, 0, side), *split(both, fixed(gates))
        w, r, w_bias, r_bias = (_in_our_order(name, weight) for weight in weights)
        sides.append(
            _one_direction(
                _KINDS[kind] if linear_before_reset else "gru_reset_first",
                *(linear(x, w, w_bias), r, r_bias),
                peepholes and select(peepholes, 0, side),
                lengths,
                [select(state, 0, side) for state in initial],
                reverse=bool(side) or direction == "reverse",
            )
        )
    outputs, *last = (stack(parts) for parts in zip(*sides, strict=True))
    if layout:
        return outputs.permute(2, 1, 0, 3), *(state.swap(0, 1) for state in last)
    return outputs.swap(0, 1), *last


for _name in _GATES:
    meaning(_name)(partial(_recurrent, _name))
