"""Arithmetic, logic, activations and random numbers."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from tilegrad_compiler.capture.onnx_files.meanings.table import Fixed, element_type, meaning
from tilegrad_compiler.capture.onnx_files.sizes import elements
from tilegrad_compiler.core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, promote
from tilegrad_compiler.core.values import Value, apply, full, op
from tilegrad_compiler.functions import activations, arithmetic, random

_AS_OURS = """
    Neg Abs Exp Log Sqrt Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh Erf
    Sigmoid Relu Sign Floor Ceil Round Not And Or Xor BitwiseNot BitwiseAnd BitwiseOr BitwiseXor
    Equal Less LessOrEqual IsNaN Add Sub Mul Div Where
"""
for _name in _AS_OURS.split():
    meaning(_name)(partial(lambda name, *inputs: apply(name, *inputs), _name))

meaning("Identity")(lambda x: [x] if isinstance(x, list) else op.Identity(x))
meaning("Greater")(lambda a, b: a > b)
meaning("GreaterOrEqual")(lambda a, b: a >= b)
meaning("Sum")(lambda *inputs: reduce(op.Add, inputs))
meaning("Mean")(lambda *inputs: reduce(op.Add, inputs) / len(inputs))
meaning("Max")(lambda *inputs: reduce(op.Max, inputs))
meaning("Min")(lambda *inputs: reduce(op.Min, inputs))
meaning("Mod")(lambda a, b, fmod: (arithmetic.fmod if fmod else arithmetic.remainder)(a, b))
meaning("Reciprocal")(arithmetic.reciprocal)
meaning("Log1p")(arithmetic.log1p)
meaning("Expm1")(arithmetic.expm1)
meaning("Cast")(lambda x, to, saturate=1: x.cast(element_type(to)))
meaning("CastLike")(lambda x, like, saturate=1: x.cast(like.dtype))

meaning("Gelu")(activations.gelu)
meaning("Celu")(activations.celu)
meaning("Mish")(activations.mish)
meaning("HardSwish")(activations.hardswish)
meaning("PRelu")(activations.prelu)
meaning("Softplus")(lambda x: activations.softplus(x))
meaning("Softsign")(lambda x: x / (op.Abs(x) + 1))
meaning("Elu")(lambda x, alpha: activations.elu(x, alpha))
meaning("Selu")(lambda x, alpha, gamma: activations.elu(x, alpha, gamma))
meaning("LeakyRelu")(lambda x, alpha: activations.leaky_relu(x, alpha))
meaning("ThresholdedRelu")(lambda x, alpha: activations.threshold(x, alpha, 0))
meaning("HardSigmoid")(lambda x, alpha, beta: activations.hardtanh(x * alpha + beta, 0, 1))


@meaning("tilegrad.Cast")
def _round_to_16_bits(x: Value, to: int, saturate: int = 1) -> Value:
    """Stays float32, so that no small gradient is lost."""
    rounded = op.StopGradient(x).cast(element_type(to)).cast(FLOAT32)
    return op.StraightThrough(rounded, x.cast(FLOAT32))


@meaning("Pow")
def _pow(base: Value, exponent: Value) -> Value:
    if base.dtype not in FLOATS and exponent.dtype in FLOATS:
        return op.Pow(base.cast(FLOAT64), exponent.cast(FLOAT64)).cast(base.dtype)
    if isinstance(exponent, Fixed) and not exponent.ndim:
        return arithmetic.pow_(base, exponent.data.item())
    wide = base.dtype
    if base.dtype in FLOATS and exponent.dtype != base.dtype:  # rounding could make it even
        wide = (
            promote(FLOAT32, promote(wide, exponent.dtype)) if exponent.dtype in FLOATS else FLOAT64
        )
    return arithmetic.pow_(base.cast(wide), exponent.cast(wide)).cast(base.dtype)


@meaning("Clip")
def _clip(x: Value, min: Value | float | None = None, max: Value | float | None = None) -> Value:
    if min is not None:
        x = op.Where(x < min, min, x)
    return x if max is None else op.Where(x > max, max, x)


@meaning("IsInf")
def _is_infinite(x: Value, detect_negative: int, detect_positive: int) -> Value:
    return op.IsInf(x) & (((x < 0) & bool(detect_negative)) | ((x > 0) & bool(detect_positive)))


@meaning("Dropout")
def _dropout(
    x: Value,
    ratio: Value | float | None = None,
    training_mode: Value | None = None,
    *,
    seed: int = 0,
    training: bool,
    outputs: int,
    opset: int,
) -> Sequence[Value]:
    """The executor's seed takes the place of the node's, here and below."""
    if not (training and training_mode and elements(training_mode)):
        return x, full(x.shape, 1, BOOL if opset >= 10 else x.dtype)
    rate = 0.5 if ratio is None else float(elements(ratio).item())
    return random.native_dropout(x, rate, True) if outputs > 1 else [random.dropout(x, rate, True)]


@meaning("RandomUniform")
def _uniform(shape: Sequence[int], dtype: int, low: float, high: float, seed: float = 0) -> Value:
    return random.rand(shape, element_type(dtype)) * (high - low) + low


@meaning("RandomNormal")
def _normal(shape: Sequence[int], dtype: int, mean: float, scale: float, seed: float = 0) -> Value:
    return random.randn(shape, element_type(dtype)) * scale + mean


@meaning("RandomUniformLike")
def _uniform_like(x: Value, low: float, high: float, dtype: int = 0, seed: float = 0) -> Value:
    return random.rand_like(x, element_type(dtype) if dtype else None) * (high - low) + low


@meaning("RandomNormalLike")
def _normal_like(x: Value, mean: float, scale: float, dtype: int = 0, seed: float = 0) -> Value:
    return random.randn_like(x, element_type(dtype) if dtype else None) * scale + mean


@meaning("Bernoulli")
def _bernoulli(x: Value, dtype: int = 0, seed: float = 0) -> Value:
    return random.bernoulli(x).cast(element_type(dtype) if dtype else x.dtype)
