"""Loss functions. A model that is being compiled learns from them which value is its loss."""

from __future__ import annotations

import warnings
from typing import Any

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.tensor import Tensor
from tilegrad_compiler.errors import Error, InvalidValueError
from tilegrad_compiler.operators.table import require
from tilegrad_compiler.training.loss import note_loss

__all__ = [
    "binary_cross_entropy",
    "binary_cross_entropy_with_logits",
    "cross_entropy",
    "huber_loss",
    "kl_div",
    "l1_loss",
    "mse_loss",
    "nll_loss",
    "smooth_l1_loss",
]

_REDUCTIONS = {"none": 0, "mean": 1, "sum": 2}


def _number(reduction: str) -> int:
    if reduction not in _REDUCTIONS:
        raise InvalidValueError(
            f"{reduction} is not a valid value for reduction. Use {list(_REDUCTIONS)}."
        )
    return _REDUCTIONS[reduction]


def _regression(name: str, x: Tensor, target: Tensor, reduction: str, *args: Any) -> Tensor:
    if x.shape != target.shape:
        warnings.warn(
            f"The target size {list(target.shape)} is not the input size {list(x.shape)}, so they "
            "are broadcast, which is likely a mistake.",
            stacklevel=3,
        )
    return note_loss(aten(name, x, target, _number(reduction), *args))


def mse_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The mean, or other `reduction`, of the squared differences."""
    return _regression("mse_loss", input, target, reduction)


def l1_loss(input: Tensor, target: Tensor, *, reduction: str = "mean") -> Tensor:
    """The mean, or other `reduction`, of the absolute differences."""
    return _regression("smooth_l1_loss", input, target, reduction, 0)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """The absolute differences less `beta / 2`, with a parabola within `beta` of zero."""
    return _regression("smooth_l1_loss", input, target, reduction, beta)


def huber_loss(
    input: Tensor, target: Tensor, reduction: str = "mean", delta: float = 1.0
) -> Tensor:
    """Half the squared differences, which go on as straight lines beyond `delta`."""
    return _regression("huber_loss", input, target, reduction, delta)


def _binary(name: str, x: Tensor, target: Tensor, *args: Any) -> Tensor:
    if x.shape != target.shape:
        raise InvalidValueError(
            f"Target size ({target.shape}) must be the same as input size ({x.shape})"
        )
    return note_loss(aten(name, x, target, *args))


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross-entropy of probabilities, against targets from 0 to 1."""
    mode().expect(~((input < 0) | (input > 1)), "all elements of input should be between 0 and 1")
    return _binary("binary_cross_entropy", input, target, weight, _number(reduction))


def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, without overflow."""
    options = weight, pos_weight, _number(reduction)
    return _binary("binary_cross_entropy_with_logits", input, target, *options)


def _by_class(name: str, x: Tensor, target: Tensor, weight: Tensor | None, *args: Any) -> Tensor:
    if weight is not None and weight.shape != (classes := x.size(int(x.ndim > 1)),):
        raise Error(f"weight has the size {list(weight.shape)}, but there are {classes} classes.")
    return note_loss(aten(name, x, target, weight, *args))


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The negated log-probability of each target class, with classes in dimension 1."""
    return _by_class("nll_loss_forward", input, target, weight, _number(reduction), ignore_index)


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross-entropy of logits in dimension 1, against class indices or probabilities."""
    require(0 <= label_smoothing <= 1, f"label_smoothing {label_smoothing} is not from 0 to 1.")
    options = weight, _number(reduction), ignore_index, label_smoothing
    return _by_class("cross_entropy_loss", input, target, *options)


def kl_div(
    input: Tensor, target: Tensor, *, reduction: str = "mean", log_target: bool = False
) -> Tensor:
    """The Kullback-Leibler divergence of `target` from the log-probabilities `input`."""
    if log_target:
        terms = target.exp() * (target - input)
    else:
        terms = target * (target.masked_fill(target == 0, 1).log() - input)
    if reduction == "batchmean":
        return note_loss(terms.sum() / (input.size(0) if input.ndim else 1))
    return note_loss((terms.clone, terms.mean, terms.sum)[_number(reduction)]())
