"""Optimizer updates, by PyTorch's formulas.

Each takes the weight, its gradient, its step count, float64 hyper-parameters and then its moments.
It returns the new weight, step count and moments.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tilegrad_compiler.core.dtypes import FLOAT16, FLOAT64
from tilegrad_compiler.core.values import Value, no_gradient, op
from tilegrad_compiler.operators.table import composite, same_type


def decayed(g: Value, w: Value, decay: Value) -> Value:
    """Without decay an infinite weight, such as a mask's, must not make the gradient NaN."""
    return op.Where(op.Equal(decay, 0), g, g + w * decay.cast(w.dtype))


def with_decay(w: Value, g: Value, lr: Value, decay: Value, decoupled: bool) -> Sequence[Value]:
    return (w * (1 - lr * decay).cast(w.dtype), g) if decoupled else (w, decayed(g, w, decay))


def bias_correction(beta: Value, step: Value) -> Value:
    return 1 - op.Pow(beta, step.cast(FLOAT64))


def average(old: Value, new: Value, keep: Value) -> Value:
    return old * keep.cast(old.dtype) + new * (1 - keep).cast(old.dtype)


def as_stored(square: Value, in_float16: bool) -> Value:
    """PyTorch divides by the root of what it has stored, even if that has underflowed."""
    return square.cast(FLOAT16).cast(square.dtype) if in_float16 else square


def state_types(settings: int) -> Callable[..., list[Value]]:
    """Quicker than the expansion, for every weight has such a step."""
    return lambda w, g, step, *rest, **_: list(map(same_type, (w, step, *rest[settings:])))


@composite("SgdUpdate", infer=state_types(4), gradient=no_gradient)
def _sgd(
    w: Value,
    g: Value,
    step: Value,
    lr: Value,
    weight_decay: Value,
    momentum: Value,
    dampening: Value,
    *moments: Value,
    nesterov: bool,
) -> Sequence[Value]:
    g = decayed(g, w, weight_decay)
    if moments:
        gain = op.Where(step > 0, 1 - dampening, 1)
        velocity = moments[0] * momentum.cast(w.dtype) + g * gain.cast(w.dtype)
        g = g + velocity * momentum.cast(w.dtype) if nesterov else velocity
        moments = (velocity,)
    return w - g * lr.cast(w.dtype), step + 1, *moments


@composite("AdamUpdate", infer=state_types(5), gradient=no_gradient)
def _adam(
    w: Value,
    g: Value,
    step: Value,
    lr: Value,
    weight_decay: Value,
    beta1: Value,
    beta2: Value,
    eps: Value,
    mean: Value,
    square: Value,
    *peak: Value,
    decoupled: bool,
    in_float16: bool = False,
) -> Sequence[Value]:
    """With a third moment, the running peak of the second, this is AMSGrad."""
    (w, g), step = with_decay(w, g, lr, weight_decay, decoupled), step + 1
    mean, square = average(mean, g, beta1), as_stored(average(square, g * g, beta2), in_float16)
    peak = tuple(op.Max(old, square) for old in peak)
    size = lr / bias_correction(beta1, step)
    correction = 1 / op.Sqrt(bias_correction(beta2, step))
    spread = op.Sqrt(peak[0] if peak else square) * correction.cast(w.dtype) + eps.cast(w.dtype)
    return w - mean * size.cast(w.dtype) / spread, step, mean, square, *peak


@composite("RmsPropUpdate", infer=state_types(5), gradient=no_gradient)
def _rms_prop(
    w: Value,
    g: Value,
    step: Value,
    lr: Value,
    weight_decay: Value,
    alpha: Value,
    eps: Value,
    momentum: Value,
    square: Value,
    *rest: Value,
    centered: bool,
    in_float16: bool = False,
) -> Sequence[Value]:
    """`rest` holds the mean gradient if centered, then the velocity if there is momentum."""
    g = decayed(g, w, weight_decay)
    moments = [variance := as_stored(average(square, g * g, alpha), in_float16)]
    if centered:
        moments.append(mean := average(rest[0], g, alpha))
        variance = variance - mean * mean
    move = g / (op.Sqrt(variance) + eps.cast(w.dtype))
    if len(rest) > centered:
        moments.append(move := rest[-1] * momentum.cast(w.dtype) + move)
    return w - move * lr.cast(w.dtype), step + 1, *moments


UPDATES = frozenset({"SgdUpdate", "AdamUpdate", "RmsPropUpdate"})
