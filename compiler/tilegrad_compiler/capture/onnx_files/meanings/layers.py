"""Matrix products, norms and losses."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.capture.onnx_files.meanings.table import covers, element_type, meaning
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, widened
from tilegrad_compiler.core.shapes import axis_of
from tilegrad_compiler.core.values import Value, apply, constant, op
from tilegrad_compiler.functions import (
    activations,
    einsum,
    linear,
    linear_algebra,
    losses,
    normalization,
    reductions,
)
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.operators.layout import narrow, pad

meaning("MatMul")(linear.matmul)
meaning("Det")(linear_algebra.linalg_det)
meaning("Einsum")(lambda *inputs, equation: einsum.einsum(equation, inputs))

_REDUCTIONS = {"none": losses.NONE, "mean": losses.MEAN, "sum": losses.SUM}


@meaning("Gemm")
def _gemm(
    a: Value,
    b: Value,
    bias: Value | None = None,
    *,
    alpha: float,
    beta: float,
    transA: int,
    transB: int,
) -> Value:
    covers(a.dtype in FLOATS or alpha % 1 == beta % 1 == 0, "fractions of integers")
    if a.ndim != 2:
        a = a.swap(-1, -2) if transA and a.ndim > 1 else a
        product = linear.matmul(a, b.swap(0, 1) if transB else b) * alpha
        return product + bias * beta if bias and beta else product
    flags = {"transA": bool(transA), "transB": bool(transB)}
    if bias and alpha == beta == 1:
        return op.Gemm(a, b, bias, **flags)
    product = op.Gemm(a, b, **flags) * alpha
    return product + bias * beta if bias and beta else product


def _per_channel(factor: Value, x: Value) -> Value:
    return factor.cast(x.dtype).reshape(factor.size, *[1] * (x.ndim - 2))


def _normalized(
    x: Value, scale: Value, bias: Value, axes: Sequence[int], epsilon: float
) -> Sequence[Value]:
    return apply("Normalization", x, scale, bias, axes=tuple(axes), epsilon=epsilon)


@meaning("BatchNormalization")
def _batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    training: bool,
    outputs: int,
) -> Sequence[Value]:
    covers(outputs == 1 or training_mode, "training as it was before opset 14")
    if not (training_mode and training):
        wide = x.cast(widened(x.dtype))  # PyTorch's would give the statistics no gradient
        factor = _per_channel(scale, wide) / op.Sqrt(_per_channel(variance, wide) + epsilon)
        y = (wide - _per_channel(mean, wide)) * factor + _per_channel(bias, wide)
        return y.cast(x.dtype), mean, variance
    affine = _per_channel(scale, x), _per_channel(bias, x)
    y, *batch = _normalized(x, *affine, (0, *range(2, x.ndim)), epsilon)
    return y, *(
        old * momentum + op.StopGradient(new).reshape(old.size).cast(old.dtype) * (1 - momentum)
        for old, new in zip((mean, variance), batch, strict=True)
    )


@meaning("InstanceNormalization")
def _instance_norm(x: Value, scale: Value, bias: Value, epsilon: float) -> Value:
    affine = _per_channel(scale, x), _per_channel(bias, x)
    return _normalized(x, *affine, range(2, x.ndim), epsilon)[0]


@meaning("LayerNormalization")
def _layer_norm(
    x: Value,
    scale: Value,
    bias: Value | None = None,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    *,
    outputs: int,
) -> Sequence[Value]:
    axes = range(axis_of(axis, x.ndim), x.ndim)
    y = _normalized(x, scale, bias or constant(0, x.dtype), axes, epsilon)[0]
    if outputs == 1:
        return [y]
    x = x.cast(FLOAT64 if x.dtype == FLOAT64 else element_type(stash_type))
    centered = x - (mean := x.mean(axes))
    return y, mean, 1 / op.Sqrt((centered * centered).mean(axes) + epsilon)


@meaning("GroupNormalization")
def _group_norm(
    x: Value, scale: Value, bias: Value, epsilon: float, num_groups: int, stash_type: int = 1
) -> Value:
    """Opset 18 has a scale for each group, and opset 21 for each channel."""
    grouped = x.reshape(x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:])
    shape = num_groups, scale.size // num_groups, *[1] * (x.ndim - 2)
    affine = scale.reshape(*shape), bias.reshape(*shape)
    return _normalized(grouped, *affine, range(2, grouped.ndim), epsilon)[0].reshape(*x.shape)


@meaning("RMSNormalization")
def _rms_norm(x: Value, scale: Value, axis: int, epsilon: float, stash_type: int) -> Value:
    return normalization.rms_norm(x, x.shape[axis:], None, epsilon).cast(scale.dtype) * scale


@meaning("LpNormalization")
def _lp_norm(x: Value, axis: int, p: int) -> Value:
    norm = reductions.linalg_vector_norm(x, p, axis, True)
    return x / op.Where(op.Equal(norm, 0), 1, norm)


@meaning("LRN")
@promoting(1)
def _local_response_norm(x: Value, size: int, alpha: float, beta: float, bias: float) -> Value:
    rest, channels = (0,) * (x.ndim - 2), x.shape[1]
    limits.at_most(limits.TURNS, size, "channels in a window")
    squares = pad(x * x, ((size - 1) // 2, *rest), (size // 2, *rest))
    total = sum(narrow(squares, 1, i, i + channels) for i in range(size))
    return x / op.Pow(total * (alpha / size) + bias, beta)


@meaning("NegativeLogLikelihoodLoss")
def _nll(
    x: Value,
    labels: Value,
    weight: Value | None = None,
    *,
    reduction: str,
    ignore_index: int = losses.NO_LABEL,
) -> Value:
    return losses.nll_loss(x, labels, weight, _REDUCTIONS[reduction], ignore_index)[0]


@meaning("SoftmaxCrossEntropyLoss")
def _cross_entropy(
    x: Value,
    labels: Value,
    weight: Value | None = None,
    *,
    reduction: str,
    ignore_index: int = losses.NO_LABEL,
) -> Sequence[Value]:
    loss = losses.cross_entropy_loss(x, labels, weight, _REDUCTIONS[reduction], ignore_index)
    return loss, activations.log_softmax(x, 1)
