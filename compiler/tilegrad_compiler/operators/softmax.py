"""Softmax, and the cross-entropy of its result."""

from __future__ import annotations

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray, widened
from tilegrad_compiler.core.values import Thunks, Value, op
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.table import composite, gradient, same_type, standard


def _shifted(x: NDArray, axis: int) -> NDArray:
    return np.asarray(x - x.max(axis, keepdims=True, initial=-np.inf))


def _softmax_kernel(x: NDArray, *, axis: int) -> NDArray:
    powers = np.exp(_shifted(x, axis))
    return np.asarray(powers / powers.sum(axis, keepdims=True))


def _log_softmax_kernel(x: NDArray, *, axis: int) -> NDArray:
    x = _shifted(x, axis)
    return np.asarray(x - np.log(np.exp(x).sum(axis, keepdims=True)))


@standard("Softmax", same_type, _softmax_kernel)
def _softmax(g: Value, y: Value, x: Value, *, axis: int) -> Thunks:
    return [lambda: (g - (g * y).sum((axis,))) * y]


@standard("LogSoftmax", same_type, _log_softmax_kernel)
def _log_softmax(g: Value, y: Value, x: Value, *, axis: int) -> Thunks:
    wide = g.cast(widened(g.dtype))  # for the total, which could overflow
    return [lambda: (wide - op.Exp(y.cast(wide.dtype)) * wide.sum((axis,))).cast(g.dtype)]


def _columns(labels: Value, logits: Value, ignored: int) -> tuple[Value, Value]:
    """Each row's class, and whether the row is ignored."""
    column = labels.reshape(labels.size, 1)
    is_ignored = op.Equal(column, ignored)
    return op.Where(is_ignored, 0, without_wraparound(column, logits.shape[1])), is_ignored


@composite("CrossEntropy")
def _cross_entropy(logits: Value, labels: Value, *, ignored: int) -> Value:
    """The loss of each row of [rows, classes], or zero if its label is the ignored one."""
    columns, is_ignored = _columns(labels, logits, ignored)
    picked = op.GatherElements(op.LogSoftmax(logits, axis=1), columns, axis=1)
    return op.Where(is_ignored, 0, -picked).reshape(labels.size)


@gradient("CrossEntropy")
def _cross_entropy_gradient(
    g: Value, y: Value, logits: Value, labels: Value, *, ignored: int
) -> Thunks:
    return [lambda: op.CrossEntropyGrad(g, logits, labels, ignored=ignored)]


@composite("CrossEntropyGrad")
def _cross_entropy_grad(g: Value, logits: Value, labels: Value, *, ignored: int) -> Value:
    columns, is_ignored = _columns(labels, logits, ignored)
    g = op.Where(is_ignored, 0, g.reshape(g.size, 1))
    scaled = op.Exp(op.LogSoftmax(logits, axis=1)) * g
    return op.ScatterElements(scaled, columns, -g, axis=1, reduction="add")
