"""Stacked, bidirectional recurrent layers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from tilegrad_compiler.core.values import Value, apply
from tilegrad_compiler.functions.linear import linear
from tilegrad_compiler.functions.random import dropout
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import cat, select, stack
from tilegrad_compiler.operators.recurrent import CELLS


def recurrent(
    cell: str,
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> Sequence[Value]:
    """The last layer's outputs, then each kind of final state."""
    initial, directions = [hx] if isinstance(hx, Value) else hx, 1 + bidirectional
    count = len(params) // (num_layers * directions)
    x, finals = x.swap(0, 1) if batch_first else x, []
    for layer in range(num_layers):
        x, sides = dropout(x, rate, train and layer > 0), []
        for direction in range(directions):
            number = layer * directions + direction
            of_input, of_state, *rest = params[number * count :][:count]
            biases = rest[:2] if has_biases else (None, None)
            outputs, *final = apply(
                "Recurrence",
                *(linear(x, of_input, biases[0]), of_state, biases[1]),
                rest[-1] if count % 2 else None,  # an LSTM's projection
                *(select(state, 0, number) for state in initial),
                cell=cell,
                reverse=bool(direction),
            )
            sides.append(outputs)
            finals.append(final)
        x = cat(sides, 2)
    return x.swap(0, 1) if batch_first else x, *map(stack, zip(*finals, strict=True))


for _cell in CELLS:
    function(f"{_cell}.input")(partial(recurrent, _cell))
