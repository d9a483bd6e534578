"""Sums and products that are as accurate as PyTorch's, where onnxruntime's own are not.

It adds floats one after the other, and takes integers through float64.
"""

from __future__ import annotations

from functools import reduce

import numpy as np

from tilegrad_compiler.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS
from tilegrad_compiler.core.shapes import Symbol, numel, replaced
from tilegrad_compiler.core.symbols import bounds
from tilegrad_compiler.core.values import Step, Value, full, op
from tilegrad_compiler.graph.nodes import producer
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import narrow

_MOST_TERMS, _BLOCK = 256, 16


def accurate_sum(step: Step, x: Value) -> Value | None:
    axes, y = step.attributes["axes"], step.outputs[0]
    terms = numel(x.shape[axis] for axis in axes)
    if x.dtype not in FLOATS:
        if x.size == 0 or _stays_small(x, terms if isinstance(terms, int) else 2**31 - 1):
            return None
        return reduce(_integer_sum, axes, x).reshape(*y.shape)
    if x.dtype != FLOAT32 or bounds(terms)[1] <= _MOST_TERMS or x.size == 0:
        return None
    if isinstance(terms, Symbol):  # the depth of the blocks would depend on it
        return op.ReduceSum(x.cast(FLOAT64), **step.attributes).cast(FLOAT32)
    return reduce(_in_blocks, [axis for axis in axes if x.shape[axis] != 1], x).reshape(*y.shape)


def accurate_product(step: Step, x: Value) -> Value | None:
    if x.dtype in FLOATS:
        return None
    return reduce(_integer_product, step.attributes["axes"], x).reshape(*step.outputs[0].shape)


def accurate_running_sum(step: Step, x: Value) -> Value | None:
    if x.dtype != FLOAT32:
        return None
    return op.CumSum(x.cast(FLOAT64), **step.attributes).cast(FLOAT32)


def _in_blocks(x: Value, axis: int) -> Value:
    """A block size that divides the axis spares a copy."""
    if (size := int(x.shape[axis])) <= 2 * _BLOCK:
        return x.sum([axis])
    block = next((n for n in range(_BLOCK, _BLOCK // 2, -1) if size % n == 0), _BLOCK)
    end = size - size % block
    blocks = narrow(x, axis, 0, end).reshape(*replaced(x.shape, axis, end // block, block))
    total = _in_blocks(blocks.sum([axis + 1], keepdims=False), axis)
    return total if end == size else total + narrow(x, axis, end, size).sum([axis])


def _stays_small(x: Value, terms: int) -> bool:
    """Most integer sums count booleans, and can neither round nor wrap around."""
    source = (cast := producer(x, "Cast")) and cast.inputs[0]
    if not source or source.dtype in FLOATS:
        return False
    largest = 1 if source.dtype == BOOL else np.iinfo(source.dtype).max + 1
    return largest * terms <= min(2**53, np.iinfo(x.dtype).max)


def lengthened(x: Value, axis: int, neutral: int) -> Value:
    return op.Concat(x, full(replaced(x.shape, axis, 1), neutral, x.dtype), axis=axis)


def _integer_sum(x: Value, axis: int) -> Value:
    if bounds(x.shape[axis])[0] < 1:
        x = lengthened(x, axis, 0)
    return narrow(op.CumSum(x, axis=axis, reverse=True), axis, 0, 1)


def _integer_product(x: Value, axis: int) -> Value:
    if isinstance(x.shape[axis], Symbol):
        rows = lengthened(x, axis, 1).swap(0, axis)
        ones = full(rows.shape[1:], 1, x.dtype)
        (total,), _ = scan(lambda so_far, row: ([so_far[0] * row[0]], []), [ones], [rows])
        return total.reshape(1, *total.shape).swap(0, axis)
    while (size := int(x.shape[axis])) > 1:
        half = size // 2
        pairs = narrow(x, axis, 0, half) * narrow(x, axis, half, 2 * half)
        x = op.Concat(pairs, narrow(x, axis, size - 1, size), axis=axis) if size % 2 else pairs
    return x if size else full(replaced(x.shape, axis, 1), 1, x.dtype)
