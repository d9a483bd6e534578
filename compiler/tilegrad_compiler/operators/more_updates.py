"""Optimizer updates that have no native kernel. They take what those in `updates` do."""

from __future__ import annotations

from collections.abc import Sequence

from tilegrad_compiler.core.dtypes import FLOAT64
from tilegrad_compiler.core.values import Value, no_gradient, op
from tilegrad_compiler.operators.reductions import norm_of
from tilegrad_compiler.operators.table import composite
from tilegrad_compiler.operators.updates import (
    as_stored,
    average,
    bias_correction,
    decayed,
    state_types,
    with_decay,
)

Values = Sequence[Value]


@composite("AdagradUpdate", gradient=no_gradient)
def _adagrad(w: Value, g: Value, step: Value, *rest: Value, in_float16: bool = False) -> Values:
    lr, weight_decay, lr_decay, eps, total = rest
    g = decayed(g, w, weight_decay)
    total, rate = as_stored(total + g * g, in_float16), lr / (step.cast(FLOAT64) * lr_decay + 1)
    return w - g * rate.cast(w.dtype) / (op.Sqrt(total) + eps.cast(w.dtype)), step + 1, total


@composite("AdadeltaUpdate", gradient=no_gradient)
def _adadelta(w: Value, g: Value, step: Value, *rest: Value) -> Values:
    lr, weight_decay, rho, eps, square, moved = rest
    g, eps = decayed(g, w, weight_decay), eps.cast(w.dtype)
    square = average(square, g * g, rho)
    move = op.Sqrt(moved + eps) / op.Sqrt(square + eps) * g
    return w - move * lr.cast(w.dtype), step + 1, square, average(moved, move * move, rho)


@composite("AdamaxUpdate", gradient=no_gradient)
def _adamax(w: Value, g: Value, step: Value, *rest: Value) -> Values:
    lr, weight_decay, beta1, beta2, eps, mean, peak = rest
    g, step = decayed(g, w, weight_decay), step + 1
    mean = average(mean, g, beta1)
    peak = op.Max(peak * beta2.cast(w.dtype), op.Abs(g) + eps.cast(w.dtype))
    return w - mean * (lr / bias_correction(beta1, step)).cast(w.dtype) / peak, step, mean, peak


@composite("NAdamUpdate", gradient=no_gradient)
def _nadam(
    w: Value, g: Value, step: Value, *rest: Value, decoupled: bool, in_float16: bool = False
) -> Values:
    lr, weight_decay, beta1, beta2, eps, momentum_decay, product, mean, square = rest
    (w, g), step = with_decay(w, g, lr, weight_decay, decoupled), step + 1
    now, soon = (
        beta1 * (1 - op.Pow(0.96, (step.cast(FLOAT64) + ahead) * momentum_decay) / 2)
        for ahead in (0, 1)
    )
    product = product * now.cast(product.dtype)
    mean, square = average(mean, g, beta1), as_stored(average(square, g * g, beta2), in_float16)
    of_gradient = lr * (1 - now) / (1 - product.cast(FLOAT64))
    of_mean = lr * soon / (1 - product.cast(FLOAT64) * soon)
    spread = op.Sqrt(square / bias_correction(beta2, step).cast(w.dtype)) + eps.cast(w.dtype)
    move = (g * of_gradient.cast(w.dtype) + mean * of_mean.cast(w.dtype)) / spread
    return w - move, step, product, mean, square


@composite("RAdamUpdate", gradient=no_gradient)
def _radam(
    w: Value, g: Value, step: Value, *rest: Value, decoupled: bool, in_float16: bool = False
) -> Values:
    lr, weight_decay, beta1, beta2, eps, mean, square = rest
    (w, g), step = with_decay(w, g, lr, weight_decay, decoupled), step + 1
    mean, square = average(mean, g, beta1), as_stored(average(square, g * g, beta2), in_float16)
    debiasing, limit = bias_correction(beta2, step), 2 / (1 - beta2) - 1
    length = limit - step.cast(FLOAT64) * 2 * (1 - debiasing) / debiasing
    ratio = (length - 4) * (length - 2) * limit / ((limit - 4) * (limit - 2) * length)
    adaptive = op.Sqrt(ratio * debiasing).cast(w.dtype) / (op.Sqrt(square) + eps.cast(w.dtype))
    move = (
        mean * (lr / bias_correction(beta1, step)).cast(w.dtype) * op.Where(length > 5, adaptive, 1)
    )
    return w - move, step, mean, square


@composite("LambUpdate", infer=state_types(6), gradient=no_gradient)
def _lamb(w: Value, g: Value, step: Value, *rest: Value, corrected: bool) -> Values:
    """With a limit of 0 on the weight's norm there is no trust ratio, which leaves AdamW."""
    lr, weight_decay, beta1, beta2, eps, limit, mean, square = rest
    step, mean, square = step + 1, average(mean, g, beta1), average(square, g * g, beta2)
    first, second = (
        x / bias_correction(beta, step).cast(w.dtype) if corrected else x
        for x, beta in ((mean, beta1), (square, beta2))
    )
    move = decayed(first / (op.Sqrt(second) + eps.cast(w.dtype)), w, weight_decay)
    weight_norm, move_norm = op.Min(norm_of(w), limit.cast(w.dtype)), norm_of(move)
    trust = op.Where((weight_norm > 0) & (move_norm > 0), weight_norm / move_norm, 1)
    return w - move * (trust * lr.cast(w.dtype)), step, mean, square


@composite("TensorFlowRmsPropUpdate", gradient=no_gradient)
def _tensorflow_rms_prop(w: Value, g: Value, step: Value, *rest: Value, centered: bool) -> Values:
    """Epsilon goes under the root, and the learning rate into the velocity."""
    lr, weight_decay, alpha, eps, momentum, square, *others = rest
    g = decayed(g, w, weight_decay)
    moments = [variance := average(square, g * g, alpha)]
    if centered:
        moments.append(mean := average(others[0], g, alpha))
        variance = variance - mean * mean
    move = g * lr.cast(w.dtype) / op.Sqrt(variance + eps.cast(w.dtype))
    if len(others) > centered:
        moments.append(move := others[-1] * momentum.cast(w.dtype) + move)
    return w - move, step + 1, *moments
