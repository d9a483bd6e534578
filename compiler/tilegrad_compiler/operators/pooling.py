"""Pooling over the spatial axes of a channels-first value."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from tilegrad_compiler.core.dtypes import INT64, NDArray
from tilegrad_compiler.core.shapes import Shape, numel
from tilegrad_compiler.core.values import Thunks, Value, full, op
from tilegrad_compiler.operators.convolution import input_gradient
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.positions import precomputed, progression
from tilegrad_compiler.operators.reductions import sort_keys
from tilegrad_compiler.operators.table import composite, expansion, gradient, standard
from tilegrad_compiler.operators.windows import Ints, Windows, joined_places


def _unpadded(kernel_shape: Shape, strides: Ints) -> Windows:
    rank = len(kernel_shape)
    return Windows(kernel_shape, strides, (0, 0) * rank, (1,) * rank)


def _pooled_type(x: Value, windows: Windows) -> Value:
    return Value((*x.shape[:2], *windows.counts(x.shape[2:])), x.dtype)


def _average_kernel(x: NDArray, *, kernel_shape: Ints, strides: Ints) -> NDArray:
    axes = tuple(range(-len(strides), 0))
    every = np.lib.stride_tricks.sliding_window_view(x, kernel_shape, axes)
    taken = every[:, :, *(slice(None, None, stride) for stride in strides)]
    return np.asarray(taken.mean(axes))


@standard("AveragePool", lambda x, **a: _pooled_type(x, _unpadded(**a)), _average_kernel)
def _average(g: Value, y: Value, x: Value, **geometry: Ints) -> Thunks:
    windows = _unpadded(**geometry)
    planes = g.reshape(g.shape[0] * g.shape[1], 1, *g.shape[2:])
    weight = full((1, 1, *windows.kernel_shape), 1 / math.prod(geometry["kernel_shape"]), g.dtype)
    return [lambda: input_gradient(planes, weight, x, group=1, **vars(windows)).reshape(*x.shape)]


@expansion("AveragePool")
def _average_by_columns(x: Value, **geometry: Ints) -> Value:
    windows = _unpadded(**geometry)
    means = windows.columns(x).mean((2,))
    return means.reshape(*_pooled_type(x, windows).shape)


def _max_pool_type(x: Value, **geometry: Ints) -> Sequence[Value]:
    y = _pooled_type(x, Windows(**geometry))
    return y, Value(y.shape, INT64)


def largest_of_windows(planes: Value, places: Value) -> Sequence[Value]:
    """For [batch, channels, elements] and places [windows, taps], maxima and where they lie."""
    count, taps = places.shape
    candidates = op.Gather(sort_keys(planes, 2), places, axis=2)
    winners = op.ArgMax(candidates, axis=3).reshape(*planes.shape[:2], count)
    found = op.Gather(places.reshape(places.size), winners + progression(0, count, taps), axis=0)
    return op.GatherElements(planes, found, axis=2), found


@precomputed
def _real_places(windows: Windows, sizes: Shape) -> Value:
    """Along each axis, a tap in the padding repeats the window's first real one."""
    per_axis = []
    for axis, padded in enumerate(windows.places(windows.counts(sizes))):
        places, step = padded - windows.before[axis], windows.dilations[axis]
        start = narrow(places, 1, 0, 1)
        first = start + (op.Max(-start, 0) + (step - 1)) / step * step
        is_real = (places >= 0) & (places < sizes[axis])
        per_axis.append(op.Where(is_real, places, op.Min(first, sizes[axis] - 1)))
    return joined_places(per_axis, sizes)


@composite("MaxPooling", infer=_max_pool_type)
def _max_pool(x: Value, **geometry: Ints) -> Sequence[Value]:
    """The maxima, NaN included, and their positions in the plane. ONNX's MaxPool loses NaN."""
    windows, sizes = Windows(**geometry), x.shape[2:]
    planes = x.reshape(*x.shape[:2], numel(sizes))
    results = largest_of_windows(planes, _real_places(windows, sizes))
    return [result.reshape(*_pooled_type(x, windows).shape) for result in results]


@gradient("MaxPooling")
def _max_pool_gradient(g: Sequence[Value], y: Sequence[Value], x: Value, **_: Ints) -> Thunks:
    return [lambda: op.MaxPoolingGrad(g[0], y[1], sizes=x.shape[2:])]


@composite("MaxPoolingGrad")
def _max_pool_grad(g: Value, places: Value, *, sizes: Shape) -> Value:
    flat = (*g.shape[:2], numel(g.shape[2:]))
    zeros = full((*g.shape[:2], numel(sizes)), 0, g.dtype)
    total = op.ScatterElements(
        zeros, places.reshape(*flat), g.reshape(*flat), axis=2, reduction="add"
    )
    return total.reshape(*g.shape[:2], *sizes)
