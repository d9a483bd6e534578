"""Quantised arithmetic. Sums of products are taken in float64, where they are exact."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad_compiler.capture.onnx_files.meanings.table import covers, element_type, meaning
from tilegrad_compiler.capture.onnx_files.meanings.windows import convolution
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, UINT8, DType
from tilegrad_compiler.core.shapes import axis_of
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.functions import linear, reductions
from tilegrad_compiler.operators.positions import positions

QUANTISED = frozenset({"QuantizeLinear", "DynamicQuantizeLinear", "QLinearMatMul", "QLinearConv"})
"""These round floats to integers, and so cut the gradient."""


def _spread(factor: Value, x: Value, axis: int, block_size: int = 0) -> Value:
    """A scale or zero point for the whole tensor, each slice or each block, to broadcast."""
    if factor.size == 1:
        return factor.reshape()
    axis = axis_of(axis, x.ndim)
    if block_size:
        return op.Gather(factor, positions(x.shape[axis]) / block_size, axis=axis)
    return factor.reshape(factor.size, *[1] * (x.ndim - axis - 1)) if factor.ndim == 1 else factor


def _centred(x: Value, zero: Value | None, axis: int, dtype: DType, block_size: int = 0) -> Value:
    return x.cast(dtype) - _spread(zero, x, axis, block_size).cast(dtype) if zero else x.cast(dtype)


def _saturated(steps: Value, zero: Value | None, dtype: DType) -> Value:
    covers(dtype not in FLOATS, "quantising to floats")
    whole, limits = op.Round(steps).cast(FLOAT32), np.iinfo(dtype)
    shifted = whole + zero.cast(FLOAT32) if zero else whole
    return op.Min(op.Max(shifted, limits.min), limits.max).cast(dtype)


@meaning("QuantizeLinear")
def quantize(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
) -> Value:
    dtype = zero.dtype if zero else element_type(output_dtype) if output_dtype else UINT8
    steps = x.cast(scale.dtype) / _spread(scale, x, axis, block_size)
    return _saturated(steps, zero and _spread(zero, x, axis, block_size), dtype)


@meaning("DequantizeLinear")
def dequantize(
    x: Value, scale: Value, zero: Value | None = None, axis: int = 1, block_size: int = 0
) -> Value:
    factor = _spread(scale, x, axis, block_size).cast(FLOAT32)
    return (_centred(x, zero, axis, FLOAT32, block_size) * factor).cast(scale.dtype)


@meaning("tilegrad.QuantizeDequantize")
def _round_to_steps(
    x: Value,
    scale: Value,
    zero: Value | None,
    scale_back: Value,
    zero_back: Value | None = None,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    """The gradient goes straight through the rounding, and is zero where the range is left."""
    whole = quantize(op.StopGradient(x), scale, zero, axis, block_size)
    y = dequantize(whole, scale_back, zero_back, axis, block_size)
    steps = x.cast(scale.dtype) / _spread(scale, x, axis, block_size)
    is_inside = op.Equal(
        op.Round(steps).cast(FLOAT32), _centred(whole, zero, axis, FLOAT32, block_size)
    )
    smooth = op.Where(is_inside, steps * _spread(scale_back, x, axis, block_size), 0)
    return y + (smooth - op.StopGradient(smooth))


@meaning("DynamicQuantizeLinear")
def _quantize_dynamically(x: Value) -> Sequence[Value]:
    x = op.StopGradient(x)
    low, high = op.Min(reductions.amin(x), 0), op.Max(reductions.amax(x), 0)
    scale = op.Where(op.Equal(low, high), 1, (high - low) / 255)
    zero = _saturated(-low / scale, None, UINT8)
    return quantize(x, scale, zero), scale, zero


@meaning("MatMulInteger")
def _matmul(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    operands = _centred(a, a_zero, -2, FLOAT64), _centred(b, b_zero, -1, FLOAT64)
    return linear.matmul(*operands).cast(INT32)


@meaning("ConvInteger")
def _convolution(
    x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **attributes: Any
) -> Value:
    operands = _centred(x, x_zero, 1, FLOAT64), _centred(w, w_zero, 0, FLOAT64)
    return convolution(*operands, **attributes).cast(INT32)


@meaning("QLinearMatMul")
def _quantized_matmul(*inputs: Value) -> Value:
    a, a_scale, a_zero, b, b_scale, b_zero, scale, zero = inputs
    y = _matmul(a, b, a_zero, b_zero).cast(FLOAT32)
    factor = _spread(a_scale, y, -2).cast(FLOAT32) * b_scale.cast(FLOAT32) / scale.cast(FLOAT32)
    return _saturated(y * factor, zero, zero.dtype)


@meaning("QLinearConv")
def _quantized_convolution(*inputs: Value, **attributes: Any) -> Value:
    x, x_scale, x_zero, w, w_scale, w_zero, scale, zero, *bias = inputs
    y = _convolution(x, w, x_zero, w_zero, **attributes)
    y = y + _spread(bias[0], y, 1) if bias else y
    factor = x_scale * _spread(w_scale, y, 1) / scale
    return _saturated(y.cast(factor.dtype) * factor, zero, zero.dtype)
