"""Stacked, bidirectional recurrent layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import float_limits
from tilegrad_compiler.core.values import Value, apply, constant
from tilegrad_compiler.functions.linear import linear
from tilegrad_compiler.functions.packing import Packing
from tilegrad_compiler.functions.random import dropout
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import cat, select, stack
from tilegrad_compiler.operators.recurrent import CELLS


def _layers(
    run: Callable[..., Sequence[Value]],
    x: Value,
    hx: Value | Sequence[Value],
    params: Sequence[Value],
    has_biases: bool,
    num_layers: int,
    rate: float,
    train: bool,
    bidirectional: bool,
) -> Sequence[Value]:
    """The last layer's outputs, then each kind of final state. `run` is like `Recurrence`."""
    initial, directions = [hx] if isinstance(hx, Value) else hx, 1 + bidirectional
    count, finals = len(params) // (num_layers * directions), []
    for layer in range(num_layers):
        x, sides = dropout(x, rate, train and layer > 0), []
        for direction in range(directions):
            number = layer * directions + direction
            of_input, of_state, *rest = params[number * count :][:count]
            biases = rest[:2] if has_biases else (None, None)
            outputs, *final = run(
                *(linear(x, of_input, biases[0]), of_state, biases[1]),
                rest[-1] if count % 2 else None,  # an LSTM's projection
                *(select(state, 0, number) for state in initial),
                reverse=bool(direction),
            )
            sides.append(outputs)
            finals.append(final)
        x = cat(sides, -1)
    return x, *map(stack, zip(*finals, strict=True))


def recurrent(cell: str, x: Value, *rest: Any) -> Sequence[Value]:
    *settings, batch_first = rest
    run = partial(apply, "Recurrence", cell=cell)
    y, *finals = _layers(run, x.swap(0, 1) if batch_first else x, *settings)
    return y.swap(0, 1) if batch_first else y, *finals


def recurrent_on_packed(
    cell: str, data: Value, batch_sizes: Value, hx: Value | Sequence[Value], *rest: Any
) -> Sequence[Value]:
    packing = Packing(batch_sizes, (hx if isinstance(hx, Value) else hx[0]).shape[1], data.shape[0])

    def run(driven: Value, *operands: Value | None, reverse: bool) -> Sequence[Value]:
        """Each sequence starts at time 0, backwards or not, so that only padding follows it."""
        padded = packing.padded(driven, _idle(cell, driven), reverse)
        outputs, _, *memory = apply("Recurrence", padded, *operands, cell=cell, reverse=False)
        return packing.packed(outputs, reverse), packing.last(outputs), *memory

    return _layers(run, data, hx, *rest)


def _idle(cell: str, driven: Value) -> Value:
    """Gates for the padding, under which an LSTM keeps its memory and no state can grow."""
    signs = [-1, 1, 0, 0] if cell == "lstm" else [-1]
    gates = constant(np.multiply(signs, float(float_limits(driven.dtype).max) / 4), driven.dtype)
    count, width = len(signs), driven.shape[1]
    return gates.reshape(count, 1).expand(count, width // count).reshape(1, width)


for _cell in CELLS:
    function(f"{_cell}.input")(partial(recurrent, _cell))
    function(f"{_cell}.data")(partial(recurrent_on_packed, _cell))
