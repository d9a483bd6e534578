"""Recurrent layers, as our own where PyTorch has the same formulas, and else as a loop."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from tilegrad_compiler.capture.onnx_files.meanings.table import MEANINGS, covers, meaning
from tilegrad_compiler.capture.onnx_files.sizes import positions
from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, apply, full, op
from tilegrad_compiler.functions.linear import linear
from tilegrad_compiler.functions.shaping import cat, select, split, stack
from tilegrad_compiler.operators.control_flow import scan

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


_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    **dict.fromkeys(("Relu", "Tanh", "Sigmoid", "Softsign", "Softplus"), ()),
    "LeakyRelu": (0.01,),
    "ThresholdedRelu": (1,),
    "Elu": (1,),
    "HardSigmoid": (0.2, 0.5),
    "Affine": (1, 0),
    "ScaledTanh": (1, 1),
}
"""With the defaults of their alpha and beta."""

Activation = Callable[[Value], Value]


def _activation(given: str, alphas: Iterator[float], betas: Iterator[float]) -> Activation:
    """Only those that have an alpha or a beta take one from the lists."""
    name = next((name for name in _ACTIVATIONS if name.lower() == given), "")
    covers(name, f"the activation {given}")
    settings = list(map(next, (alphas, betas), _ACTIVATIONS[name]))
    if name == "ScaledTanh":
        return lambda x: op.Tanh(x * settings[1]) * settings[0]
    if name in ("Relu", "Tanh", "Sigmoid"):
        return lambda x: apply(name, x)[0]
    return lambda x: MEANINGS[name](x, *settings)


class _Cell(NamedTuple):
    """One turn of any variant. Gates are in PyTorch's order."""

    name: str
    activations: Sequence[Activation]
    clip: float | None
    resets_first: bool
    couples_gates: bool
    peepholes: Value | None

    def turn(self, driven: Value, weight: Value, bias: Value, *old: Value) -> list[Value]:
        fed_back, width = linear(old[0], weight, bias), fixed(old[0].shape[1])
        sums = split(driven + fed_back, width, 1)
        if self.name == "RNN":
            return [self._activated(0, sums[0])]
        if self.name == "GRU":
            reset, keep = (self._activated(0, x) for x in sums[:2])
            if self.resets_first:
                echo = linear(reset * old[0], split(weight, width)[2], split(bias, width)[2])
            else:
                echo = reset * split(fed_back, width, 1)[2]
            candidate = self._activated(1, split(driven, width, 1)[2] + echo)
            return [candidate + keep * (old[0] - candidate)]

        def gate(total: Value, peephole: int, memory: Value) -> Value:
            seen = self.peepholes and split(self.peepholes, width)[peephole] * memory
            return self._activated(0, total + seen if seen else total)

        write = gate(sums[0], 0, old[1])
        keep = 1 - write if self.couples_gates else gate(sums[1], 2, old[1])
        memory = keep * old[1] + write * self._activated(1, sums[2])
        return [gate(sums[3], 1, memory) * self.activations[2](memory), memory]

    def _activated(self, which: int, x: Value) -> Value:
        return self.activations[which](
            MEANINGS["Clip"](x, -self.clip, self.clip) if self.clip else x
        )


def _one_direction(
    cell: _Cell,
    ours: str | None,
    driven: Value,
    weight: Value,
    bias: Value,
    lengths: Value | None,
    state: Sequence[Value],
    reverse: bool,
) -> Sequence[Value]:
    if ours and not (
        cell.peepholes or cell.clip or cell.resets_first or cell.couples_gates or lengths
    ):
        return apply("Recurrence", driven, weight, bias, None, *state, cell=ours, reverse=reverse)
    count, batch = driven.shape[:2]
    ends = lengths.cast(INT64) if lengths else full((batch,), count, INT64)
    is_real = positions(count).reshape(count, 1, 1) < ends.reshape(batch, 1)

    def step(old: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        new = cell.turn(row[0], weight, bias, *old)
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
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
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
    sides, settings = [], (iter(activation_alpha), iter(activation_beta))
    for side in range(fixed(directions)):
        kind = (name, *map(str.lower, activations[side * len(usual) :][: len(usual)] or usual))
        functions = [_activation(given, *settings) for given in kind[1:]]
        own = peepholes and select(peepholes, 0, side)
        cell = _Cell(name, functions, clip, not linear_before_reset, bool(input_forget), own)
        both = select(biases, 0, side) if biases else full((2 * gates,), 0, x.dtype)
        weights = select(of_input, 0, side), select(of_state, 0, side), *split(both, fixed(gates))
        w, r, w_bias, r_bias = (_in_our_order(name, weight) for weight in weights)
        sides.append(
            _one_direction(
                *(cell, _KINDS.get(kind), linear(x, w, w_bias), r, r_bias),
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
