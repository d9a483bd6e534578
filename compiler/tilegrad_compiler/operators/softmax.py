"""Softmax, and the cross-entropy of its result."""

from __future__ import annotations

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray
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
    return [lambda: g - op.Exp(y) * g.sum((axis,))]


def _columns(labels: Value, logits: Value) -> Value:
    return without_wraparound(labels, logits.shape[1]).reshape(labels.size, 1)


@composite("CrossEntropy")
def _cross_entropy(logits: Value, labels: Value) -> Value:
    """The loss of each row of [rows, classes]."""
    picked = op.GatherElements(op.LogSoftmax(logits, axis=1), _columns(labels, logits), axis=1)
    return -picked.reshape(labels.size)


@gradient("CrossEntropy")
def _cross_entropy_gradient(g: Value, y: Value, logits: Value, labels: Value) -> Thunks:
    return [lambda: op.CrossEntropyGrad(g, logits, labels)]


@composite("CrossEntropyGrad")
def _cross_entropy_grad(g: Value, logits: Value, labels: Value) -> Value:
    g = g.reshape(g.size, 1)
    scaled = op.Exp(op.LogSoftmax(logits, axis=1)) * g
    return op.ScatterElements(scaled, _columns(labels, logits), -g, axis=1, reduction="add")
