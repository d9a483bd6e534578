"""The in-place updates that optimizers are made of.

Nothing broadcasts, dtypes may differ, and a factor is a number or a scalar tensor.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check
from tilegrad.xl.nodes import compute, update
from tilegrad.xl.tensor import Tensor, constant, require_current
from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64, promote, widened
from tilegrad_compiler.core.values import Value, op, zeros_like

Factor: TypeAlias = Tensor | float


def scaled_add(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    """`aX + bY`."""
    return compute("scaled_add", _weighted_sum, *_alike(X, Y), _scalar(a), _scalar(b))


def scaled_add_(X: Tensor, Y: Tensor, a: Factor = 1.0, b: Factor = 1.0) -> Tensor:
    """`X ← aX + bY`."""
    return update("scaled_add", _weighted_sum, *_alike(X, Y), _scalar(a), _scalar(b))


def accumulate_(t: Tensor, X: Tensor, f: Factor | None = None) -> Tensor:
    """`t ← t + f·X`."""
    factors = _scalar(1), _scalar(1 if f is None else f)
    return update("accumulate", _weighted_sum, *_alike(t, X), *factors)


def accumulate_mean_(t: Tensor, X: Tensor, step: Factor) -> Tensor:
    """`t ← (step·t + X)/(step + 1)`. At step 0 nothing of `t` is left, not even a NaN."""

    def mean(old: Value, x: Value, count: Value) -> Value:
        count, old = _precise(count), op.Where(op.Equal(count, 0), 0, old)
        return _weighted_sum(old, x, count / (count + 1), 1 / (count + 1))

    return update("accumulate_mean", mean, *_alike(t, X), _scalar(step))


def accumulate_moving_average_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`t ← f·t + (1 - f)·X`."""
    return _moving_average(t, X, f, lambda x: x)


def accumulate_moving_average_square_(t: Tensor, X: Tensor, f: Factor) -> Tensor:
    """`t ← f·t + (1 - f)·X²`."""
    return _moving_average(t, X, f, lambda x: x * x)


def accumulator_scale_(t: Tensor, f: Factor) -> Tensor:
    """`t ← f·t`. The number 0 writes zeros, whatever was there."""
    if not isinstance(f, Tensor) and f == 0:
        return accumulator_zero_(t)

    def scale(x: Value, factor: Value) -> Value:
        wide, factor = _working([x], [factor])
        return (wide * factor).cast(x.dtype)

    return update("accumulator_scale", scale, t, _scalar(f))


def accumulator_zero_(t: Tensor) -> Tensor:
    """`t ← 0`."""
    return update("accumulator_zero", zeros_like, t)


def copy_var_update_(t: Tensor, X: Tensor) -> Tensor:
    """`t ← X`."""
    return update("copy_var_update", lambda old, new: new.cast(old.dtype), *_alike(t, X))


def adam_updater(
    acc_first_order: Tensor,
    acc_second_order: Tensor,
    weight: Tensor | None = None,
    time_step: Tensor | None = None,
    weight_decay: Factor | None = None,
    beta1: Factor | None = None,
    beta2: Factor | None = None,
    epsilon: Factor = 1e-7,
) -> Tensor:
    """`m/(sqrt(v) + ε) + weight_decay·weight`.

    Given `time_step`, this first adds 1 to it in place, and corrects the bias of `m` and `v`.
    """
    moments, decay = _alike(acc_first_order, acc_second_order), []
    if isinstance(weight_decay, Tensor) or weight_decay:
        check(weight is not None, "Weight decay requires weight to be given.")
        assert weight is not None
        decay = [_alike(acc_first_order, weight)[1], _scalar(weight_decay)]
    corrections = [_scalar(1)] * 2
    if time_step is not None:
        betas = [_scalar(beta) for beta in (beta1, beta2) if beta is not None]
        check(len(betas) == 2, "Bias correction requires both beta1 and beta2 to be given.")
        step = update("adam_step", lambda x: x + 1, _scalar(time_step))
        corrections = [compute("bias_correction", _correction, beta, step) for beta in betas]
    return compute("adam_updater", _adam, *moments, *corrections, _scalar(epsilon), *decay)


def _correction(beta: Value, step: Value) -> Value:
    return 1 / (1 - op.Pow(_precise(beta), _precise(step)))


def _adam(first: Value, second: Value, *rest: Value) -> Value:
    m, v, m_scale, v_scale, epsilon = _working([first, second], rest[:3])
    move = m * m_scale / (op.Sqrt(v * v_scale) + epsilon)
    if rest[3:]:
        move, weight, rate = _working([move, rest[3]], rest[4:])
        move = move + weight * rate
    return move.cast(first.dtype)


def _moving_average(t: Tensor, X: Tensor, f: Factor, term: Callable[[Value], Value]) -> Tensor:
    def average(old: Value, x: Value, keep: Value) -> Value:
        x, keep = _working([old, x], [keep])[1], _precise(keep)
        return _weighted_sum(old, term(x), keep, 1 - keep)

    return update("accumulate_moving_average", average, *_alike(t, X), _scalar(f))


def _weighted_sum(x: Value, y: Value, a: Value, b: Value) -> Value:
    wide_x, wide_y, a, b = _working([x, y], [a, b])
    return (wide_x * a + wide_y * b).cast(x.dtype)


def _working(tensors: Sequence[Value], factors: Sequence[Value]) -> list[Value]:
    """All of them in the type that an update is computed in, to be rounded once."""
    dtype = widened(promote(tensors[0].dtype, tensors[-1].dtype))
    if dtype not in FLOATS:
        dtype = FLOAT64 if any(f.dtype in FLOATS for f in factors) else INT64
    return [*(x.cast(dtype) for x in tensors), *(f.reshape().cast(dtype) for f in factors)]


def _precise(factor: Value) -> Value:
    """So that `1 - f` keeps its digits when `f` is close to 1."""
    return factor.reshape().cast(FLOAT64)


def _alike(t: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    require_current(t, other)
    check(t.shape == other.shape, f"The shape of {other} does not match {t}; nothing broadcasts.")
    return t, other


def _scalar(factor: Factor) -> Tensor:
    if not isinstance(factor, Tensor):
        factor = constant(factor, dtypes.int64 if isinstance(factor, int) else dtypes.float64)
    check(factor.nelms == 1, f"A factor must be a number or a scalar tensor, not {factor}.")
    return factor
