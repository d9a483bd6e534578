"""Pooling over the spatial axes of a channels-first value."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Thunks, Value, full, op
from tilegrad_compiler.operators.reductions import sort_keys
from tilegrad_compiler.operators.table import composite, expansion, gradient, standard
from tilegrad_compiler.operators.windows import Ints, Windows


def _unpadded(kernel_shape: Ints, strides: Ints) -> Windows:
    rank = len(kernel_shape)
    return Windows(kernel_shape, strides, (0, 0) * rank, (1,) * rank)


def _pooled_type(x: Value, windows: Windows) -> Value:
    return Value((*x.shape[:2], *windows.counts(fixed_shape(x.shape[2:]))), x.dtype)


def _average_kernel(x: NDArray, **geometry: Ints) -> NDArray:
    windows = _unpadded(**geometry)
    return np.asarray(windows.view(x).mean(tuple(range(-windows.rank, 0))))


@standard("AveragePool", lambda x, **a: _pooled_type(x, _unpadded(**a)), _average_kernel)
def _average(g: Value, y: Value, x: Value, **geometry: Ints) -> Thunks:
    windows = _unpadded(**geometry)
    planes = g.reshape(g.shape[0] * g.shape[1], 1, *g.shape[2:])
    weight = full((1, 1, *windows.kernel_shape), 1 / math.prod(windows.kernel_shape), g.dtype)
    leftovers = windows.leftovers(fixed_shape(x.shape[2:]))
    spread = op.ConvTranspose(planes, weight, group=1, output_padding=leftovers, **vars(windows))
    return [lambda: spread.reshape(*x.shape)]


@expansion("AveragePool")
def _average_by_columns(x: Value, **geometry: Ints) -> Value:
    windows = _unpadded(**geometry)
    means = windows.columns(x, fixed_shape(x.shape[2:])).mean((2,))
    return means.reshape(*_pooled_type(x, windows).shape)


def _max_pool_type(x: Value, **geometry: Ints) -> Sequence[Value]:
    y = _pooled_type(x, Windows(**geometry))
    return y, Value(y.shape, INT64)


def largest_of_windows(planes: Value, places: NDArray) -> Sequence[Value]:
    """For [batch, channels, elements] and places [windows, taps], maxima and where they lie."""
    candidates = op.Gather(sort_keys(planes, 2), places, axis=2)
    winners = op.ArgMax(candidates, axis=3).reshape(*planes.shape[:2], len(places))
    positions = op.Gather(
        places.ravel(), winners + np.arange(0, places.size, places.shape[1]), axis=0
    )
    return op.GatherElements(planes, positions, axis=2), positions


@composite("MaxPooling", infer=_max_pool_type)
def _max_pool(x: Value, **geometry: Ints) -> Sequence[Value]:
    """The maxima, NaN included, and their positions in the plane. ONNX's MaxPool loses NaN."""
    windows, sizes = Windows(**geometry), fixed_shape(x.shape[2:])
    places = windows.view(np.arange(math.prod(sizes)).reshape(sizes), fill=-1)
    places = places.reshape(-1, math.prod(windows.kernel_shape))
    # A tap in the padding repeats the window's first real one.
    first = np.take_along_axis(places, (places >= 0).argmax(1, keepdims=True), 1)
    planes = x.reshape(*x.shape[:2], math.prod(sizes))
    results = largest_of_windows(planes, np.where(places < 0, first, places))
    return [result.reshape(*_pooled_type(x, windows).shape) for result in results]


@gradient("MaxPooling")
def _max_pool_gradient(g: Sequence[Value], y: Sequence[Value], x: Value, **_: Ints) -> Thunks:
    return [lambda: op.MaxPoolingGrad(g[0], y[1], sizes=fixed_shape(x.shape[2:]))]


@composite("MaxPoolingGrad")
def _max_pool_grad(g: Value, positions: Value, *, sizes: Ints) -> Value:
    flat = (*g.shape[:2], math.prod(fixed_shape(g.shape[2:])))
    zeros = full((*g.shape[:2], math.prod(sizes)), 0, g.dtype)
    total = op.ScatterElements(
        zeros, positions.reshape(*flat), g.reshape(*flat), axis=2, reduction="add"
    )
    return total.reshape(*g.shape[:2], *sizes)
