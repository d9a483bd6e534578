"""The layers that onnxruntime's optimizers and quantisers write, as what they were fused from."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad_compiler.capture.onnx_files.meanings import quantization
from tilegrad_compiler.capture.onnx_files.meanings.table import MEANINGS, covers, meaning
from tilegrad_compiler.capture.onnx_files.meanings.windows import convolution
from tilegrad_compiler.capture.onnx_files.sizes import positions
from tilegrad_compiler.core.dtypes import INT32, UINT8
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions import activations, normalization
from tilegrad_compiler.functions.linear import linear, matmul
from tilegrad_compiler.functions.shaping import slice_


def plus(x: Value, *others: Value | None) -> Value:
    for other in filter(None, others):
        x = x + other
    return x


meaning("com.microsoft.Gelu")(lambda x: activations.gelu(x))
meaning("com.microsoft.BiasGelu")(lambda x, bias: activations.gelu(x + bias))
meaning("com.microsoft.FastGelu")(lambda x, bias=None: activations.gelu(plus(x, bias), "tanh"))
meaning("com.microsoft.QuickGelu")(lambda x, alpha=1.702: x * op.Sigmoid(x * alpha))
meaning("com.microsoft.BiasAdd")(lambda x, bias, skip: x + bias + skip)
meaning("com.microsoft.QuantizeLinear")(quantization.quantize)
meaning("com.microsoft.DequantizeLinear")(quantization.dequantize)


def _layer_norm(x: Value, gain: Value, shift: Value | None, epsilon: float) -> Value:
    return normalization.native_layer_norm(x, x.shape[-1:], gain, shift, epsilon)[0]


@meaning("SimplifiedLayerNormalization")
def _rms_norm(
    x: Value, gain: Value, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    return normalization.rms_norm(x, x.shape[axis:], None, epsilon).cast(gain.dtype) * gain


@meaning("com.microsoft.SkipLayerNormalization")
def _skip_norm(
    x: Value,
    skip: Value,
    gain: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    epsilon: float = 1e-12,
) -> Sequence[Value | None]:
    total = plus(x, skip, bias)
    return _layer_norm(total, gain, shift, epsilon), None, None, total


@meaning("com.microsoft.SkipSimplifiedLayerNormalization")
def _skip_rms_norm(
    x: Value, skip: Value, gain: Value, bias: Value | None = None, epsilon: float = 1e-12
) -> Sequence[Value | None]:
    total = plus(x, skip, bias)
    return _rms_norm(total, gain, epsilon=epsilon), None, None, total


@meaning("com.microsoft.EmbedLayerNormalization")
def _embed(
    ids: Value,
    segments: Value | None,
    words: Value,
    places: Value,
    kinds: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None = None,
    at: Value | None = None,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    def rows(table: Value, index: Value) -> Any:
        return MEANINGS["Gather"](table, index, axis=0)

    total = rows(words, ids) + rows(places, at or positions(ids.shape[1]))
    total = total + rows(kinds, segments) if kinds and segments else total
    lengths = (op.Equal(mask, 1).cast(INT32) if mask else ids * 0).sum((1,), keepdims=False)
    return _layer_norm(total, gain, shift, epsilon), lengths, total


@meaning("com.microsoft.FusedMatMul")
def _fused_matmul(
    a: Value,
    b: Value,
    alpha: float = 1,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch: int, matrix: int) -> Value:
        x = x.permute(*range(1, x.ndim - 1), 0, x.ndim - 1) if batch else x
        return x.swap(-1, -2) if matrix and x.ndim > 1 else x

    return matmul(arranged(a, transBatchA, transA), arranged(b, transBatchB, transB)) * alpha


def _activated(x: Value, name: str, settings: Sequence[float]) -> Any:
    counts = {"Relu": 0, "Tanh": 0, "Sigmoid": 0, "Softplus": 0, "Softsign": 0, "HardSwish": 0}
    counts |= {"LeakyRelu": 1, "Elu": 1, "ThresholdedRelu": 1, "Clip": 2, "HardSigmoid": 2}
    covers(not name or len(settings) >= counts.get(name, 3), f"the activation {name}")
    return MEANINGS[name](x, *settings[: counts[name]]) if name else x


@meaning("com.microsoft.FusedGemm")
def _fused_gemm(
    *inputs: Value,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    **given: Any,
) -> Any:
    y = MEANINGS["Gemm"](*inputs, **{"alpha": 1, "beta": 1, "transA": 0, "transB": 0} | given)
    settings = [x for x in (activation_alpha, activation_beta) if x is not None]
    return _activated(y, activation, settings)


@meaning("com.microsoft.FusedConv")
def _fused_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    skip: Value | None = None,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str = "NOTSET",
    group: int = 1,
    **given: Any,
) -> Any:
    y = convolution(x, weight, bias, auto_pad=auto_pad, group=group, **given)
    return _activated(plus(y, skip), activation, activation_params)


def _unpacked(packed: Value, rows: int, bits: int) -> Value:
    """The lowest bits of a byte come first."""
    places = constant(2 ** np.arange(0, 8, bits), INT32)
    shifted = packed.reshape(rows, packed.size // rows, 1).cast(INT32) / places
    return op.BitwiseAnd(shifted, 2**bits - 1).reshape(rows, shifted.size // rows)


@meaning("com.microsoft.MatMulNBits")
def _packed_matmul(
    x: Value,
    packed: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Value:
    covers(bits in (2, 4, 8) and groups is None, "this packing")
    blocks = fixed(scales.size) // N
    steps = _unpacked(packed, N, bits).cast(x.dtype).reshape(N, blocks, block_size)
    if zeros and zeros.dtype == UINT8:
        zeros = slice_(_unpacked(zeros, N, bits), 1, 0, blocks)
    steps = steps - (zeros.cast(x.dtype).reshape(N, blocks, 1) if zeros else 2 ** (bits - 1))
    weight = (steps * scales.reshape(N, blocks, 1)).reshape(N, blocks * block_size)
    return linear(x, slice_(weight, 1, 0, K), bias)
