"""Loss functions. `reduction` is ATen's number: 0 for none, 1 for the mean, 2 for the sum."""

from __future__ import annotations

from tilegrad_compiler.core.conventions import as_on_ipu
from tilegrad_compiler.core.dtypes import FLOATS, INT64, widened
from tilegrad_compiler.core.shapes import Dim, Symbol, agree, numel, replaced
from tilegrad_compiler.core.values import Value, full, op
from tilegrad_compiler.functions.activations import log_sigmoid, log_softmax
from tilegrad_compiler.functions.arithmetic import clamp_min, log1p
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.reductions import mean, sum_
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import move_axis
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.positions import ratio
from tilegrad_compiler.operators.table import require

NONE, MEAN, SUM = range(3)
NO_LABEL = -(2**62)


def reduced(losses: Value, reduction: int) -> Value:
    return losses if reduction == NONE else (mean if reduction == MEAN else sum_)(losses)


@function()
@promoting(2, floating=True)
def mse_loss(x: Value, target: Value, reduction: int = MEAN) -> Value:
    error = x - target
    return reduced(error * error, reduction)


@function()
@promoting(2, floating=True)
def huber_loss(x: Value, target: Value, reduction: int = MEAN, delta: float = 1) -> Value:
    error = op.Abs(x - target)
    return reduced(
        op.Where(error < delta, error * error * 0.5, (error - delta / 2) * delta), reduction
    )


@function()
@promoting(2, floating=True)
def smooth_l1_loss(x: Value, target: Value, reduction: int = MEAN, beta: float = 1) -> Value:
    if beta == 0:
        return reduced(op.Abs(x - target), reduction)
    return huber_loss(x, target, reduction, beta) / beta


@function()
@promoting(3, floating=True)
def binary_cross_entropy(
    x: Value, target: Value, weight: Value | None = None, reduction: int = MEAN
) -> Value:
    """Both the logarithms and the gradient's divisor are bounded, as PyTorch's are."""
    held = op.StopGradient(x)
    losses = (target - 1) * clamp_min(log1p(-held), -100) - target * clamp_min(op.Log(held), -100)

    def backward(g: list[Value]) -> list[Value]:
        return [g[0] * (x - target) / clamp_min((1 - x) * x, 1e-12), g[0] * (log1p(-x) - op.Log(x))]

    losses = op.CustomGradient(losses, x, target, results=1, backward=backward)
    return reduced(losses if weight is None else losses * weight, reduction)


@function()
@promoting(4, floating=True)
def binary_cross_entropy_with_logits(
    x: Value,
    target: Value,
    weight: Value | None = None,
    pos_weight: Value | None = None,
    reduction: int = MEAN,
) -> Value:
    likelihood = log_sigmoid(x)
    if pos_weight is not None:
        likelihood = likelihood * ((pos_weight - 1) * target + 1)
    losses = (1 - target) * x - likelihood
    return reduced(losses if weight is None else losses * weight, reduction)


@function()
@promoting(1)
def multilabel_margin_loss(x: Value, target: Value, reduction: int = MEAN) -> Value:
    """A row's labels end at its first -1."""
    require(x.ndim <= 2 and agree(x.shape, target.shape), f"The targets {target} do not match {x}.")
    count, classes = numel(x.shape[:-1]), numel(x.shape[-1:])
    scores, labels = x.reshape(count, classes), target.reshape(count, classes)
    labels = checked(labels, (labels >= -1) & (labels < classes), "a label is out of range")
    is_label = op.Equal(op.CumSum((labels < 0).cast(INT64), axis=1, reverse=False), 0)
    labels = op.Where(is_label, labels, 0)
    hits = op.ScatterElements(
        full(labels.shape, 0, INT64), labels, is_label.cast(INT64), axis=1, reduction="add"
    )
    wanted, others = (count, classes, 1), (count, 1, classes)
    margins = 1 - op.GatherElements(scores, labels, axis=1).reshape(*wanted)
    margins = margins + scores.reshape(*others)
    counts = is_label.reshape(*wanted) & op.Equal(hits, 0).reshape(*others) & (margins > 0)
    losses = op.Where(counts, margins, 0).sum((1, 2), keepdims=False) / classes
    return reduced(losses.reshape(*x.shape[:-1]), reduction)


class _Labels:
    """Class labels as one row per prediction, with their weights and the ignored ones."""

    def __init__(self, x: Value, target: Value, weight: Value | None, ignore_index: Dim) -> None:
        axis = min(1, x.ndim - 1)
        expected = replaced(x.shape, axis)
        fits = agree(target.shape, expected) or agree((target.size, numel(expected)), (1, 1))
        require(fits, f"The targets {target} do not match the predictions {x}.")
        require(target.dtype not in FLOATS, "Class labels must be integers.")
        self.shape = expected
        self.rows = move_axis(x, axis, x.ndim - 1).reshape(target.size, x.shape[axis])
        self.given = labels = target.cast(INT64).reshape(target.size)
        self.ignored = op.Equal(labels, ignore_index)
        self.classes = op.Where(self.ignored, 0, labels)
        self.weights = None if weight is None else op.Gather(weight, self.classes, axis=0)

    def total_weight(self) -> Value:
        counted = (~self.ignored).cast(wide := widened(self.rows.dtype))
        return sum_(counted if self.weights is None else counted * self.weights.cast(wide))

    def weighted(self, losses: Value) -> Value:
        return losses if self.weights is None else losses * self.weights

    def masked(self, losses: Value) -> Value:
        return op.Where(self.ignored, 0, losses)

    def reduced(self, losses: Value, reduction: int) -> Value:
        if reduction == NONE:
            return losses.reshape(*self.shape)
        if reduction == SUM:
            return sum_(losses)
        total = self.total_weight()
        if as_on_ipu.get():
            total = op.Where(op.Equal(total, 0), 1, total)
        return (sum_(losses, dtype=widened(losses.dtype)) / total).cast(losses.dtype)


@function("nll_loss_forward", "nll_loss2d_forward")
def nll_loss(
    x: Value, target: Value, weight: Value | None, reduction: int, ignore_index: Dim
) -> tuple[Value, Value]:
    labels = _Labels(x, target, weight, ignore_index)
    columns = without_wraparound(labels.classes, labels.rows.shape[1]).reshape(target.size, 1)
    losses = -op.GatherElements(labels.rows, columns, axis=1).reshape(target.size)
    loss = labels.reduced(labels.masked(labels.weighted(losses)), reduction)
    return loss, labels.total_weight().cast(x.dtype)


@function()
def cross_entropy_loss(
    x: Value,
    target: Value,
    weight: Value | None = None,
    reduction: int = MEAN,
    ignore_index: Dim = -100,
    label_smoothing: float = 0.0,
) -> Value:
    axis = min(1, x.ndim - 1)
    if target.dtype in FLOATS and agree(target.shape, x.shape):
        target = target.cast(x.dtype) * (1 - label_smoothing)
        terms = log_softmax(x, axis) * (target + _share(label_smoothing, x, axis))
        if weight is not None:
            terms = terms * weight.reshape(weight.size, *[1] * (x.ndim - axis - 1))
        return reduced(-terms.sum((axis,), keepdims=False), reduction)
    labels = _Labels(x, target, weight, ignore_index)
    given = labels.given
    if isinstance(ignore_index, Symbol):  # the kernel wants a number
        given, ignore_index = op.Where(labels.ignored, NO_LABEL, given), NO_LABEL
    losses = labels.weighted(op.CrossEntropy(labels.rows, given, ignored=ignore_index))
    if label_smoothing:
        terms = op.LogSoftmax(labels.rows, axis=1)
        spread = (terms if weight is None else terms * weight).sum((1,), keepdims=False)
        losses = losses * (1 - label_smoothing) - labels.masked(spread) * _share(
            label_smoothing, x, axis
        )
    return labels.reduced(losses, reduction)


def _share(smoothing: float, x: Value, axis: int) -> Value:
    return ratio(smoothing, x.shape[axis], x.dtype)
