"""Random numbers from a counter-based generator.

An element's number is a hash of the state (seed, step), the node's stream and its own position.
So no state hides in a kernel, every back end draws the same, and a mask can be made again for
the backward pass. The hash keeps to 32 bits inside int64, which every provider has.
"""

from __future__ import annotations

from typing import Any

from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import Thunks, Value, constant, full, no_gradient, op
from tilegrad_compiler.operators.table import composite, gradient, same_type

_WORD = 2**32


def _mix(x: Value) -> Value:
    """Two rounds of multiply and xor-shift, with constants from Chris Wellons' hash prospector."""
    x = x & (_WORD - 1)
    x = ((x ^ (x / 2**16)) * 0x21F0AAAD) & (_WORD - 1)
    x = ((x ^ (x / 2**15)) * 0x735A2D97) & (_WORD - 1)
    return x ^ (x / 2**15)


def folded_in(state: Value, number: Value) -> Value:
    """Another generator for each `number`, such as each turn of a loop."""
    seed = op.Gather(state, 0, axis=0)
    return state ^ (_mix(_mix(_mix(seed) + number) + seed / _WORD) * constant([1, 0], INT64))


def _uniform(state: Value, shape: tuple[Dim, ...], stream: int) -> Value:
    seed, step = (op.Gather(state, i, axis=0) for i in range(2))
    offset = _mix(_mix(_mix(seed) + step) + stream)
    salt = _mix(_mix(_mix(seed / _WORD + stream + 1) + step) + step / _WORD)
    ones = full(shape, 1, INT64)
    positions = op.CumSum(ones.reshape(ones.size), axis=0, reverse=False)
    bits = _mix(_mix(positions + offset) ^ salt)
    return ((bits / 2**8).cast(FLOAT32) * 2.0**-24).reshape(*shape)


@composite("SeededUniform", infer=lambda like, state, stream: Value(like.shape, FLOAT32))
def _seeded_uniform(like: Value, state: Value, *, stream: int) -> Value:
    """float32 in [0, 1), in the shape of `like`."""
    return _uniform(state, like.shape, stream)


gradient("SeededUniform")(no_gradient)


@composite("SeededDropout", infer=same_type)
def _dropout(x: Value, state: Value, *, rate: float, stream: int) -> Value:
    kept = _uniform(state, x.shape, stream) >= rate
    return x * (kept.cast(x.dtype) / (1 - rate))


@gradient("SeededDropout")
def _dropout_gradient(g: Value, y: Value, x: Value, state: Value, **attributes: Any) -> Thunks:
    return [lambda: op.SeededDropout(g, state, **attributes)]
