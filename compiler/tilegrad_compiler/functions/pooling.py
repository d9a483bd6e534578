"""Pooling, with or without a batch dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from tilegrad_compiler.core.dtypes import FLOATS, INT64, NDArray, widened
from tilegrad_compiler.core.shapes import fixed, fixed_shape, numel, replaced
from tilegrad_compiler.core.values import Value, apply, constant, full, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.convolution import Sizes, per_axis
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.layout import narrow, pad
from tilegrad_compiler.operators.pooling import largest_of_windows
from tilegrad_compiler.operators.table import require
from tilegrad_compiler.operators.windows import Ints, Windows


def batched(x: Value, rank: int) -> Value:
    require(x.ndim - rank in (1, 2), f"Expected {rank + 1} or {rank + 2} dimensions, but got {x}.")
    return x if x.ndim == rank + 2 else x.reshape(1, *x.shape)


def unbatched(y: Value, x: Value) -> Value:
    return y.reshape(*y.shape[y.ndim - x.ndim :])


def _windows(
    sizes: Ints, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes, ceil_mode: bool
) -> Windows:
    """`ceil_mode` becomes more padding at the end, if the extra window starts in the input."""
    rank = len(sizes)
    pads = per_axis(padding, rank)
    windows = Windows(
        per_axis(kernel, rank), per_axis(stride or kernel, rank), pads * 2, per_axis(dilation, rank)
    )
    after = []
    for size, span, step, margin in zip(sizes, windows.spans, windows.strides, pads, strict=True):
        require(margin <= span // 2, "The padding must be at most half of the kernel size.")
        extra = -(size + 2 * margin - span) % step if ceil_mode else 0
        after.append(margin + extra if margin + extra < span else margin)
    return replace(windows, pads=(*pads, *after))


def max_pool(
    rank: int,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Sequence[Value]:
    sizes = fixed_shape(x.shape[-rank:])
    windows = _windows(sizes, kernel_size, stride, padding, dilation, ceil_mode)
    return [unbatched(y, x) for y in apply("MaxPooling", batched(x, rank), **vars(windows))]


def avg_pool(
    rank: int,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Value:
    if x.dtype not in FLOATS:
        raise UnsupportedError("averaging integers (convert them to floats)")
    sizes = fixed_shape(x.shape[-rank:])
    windows = _windows(sizes, kernel_size, stride, padding, 1, ceil_mode)
    wide = x.cast(widened(x.dtype)) if divisor_override else x  # the factor may be large
    padded = pad(batched(wide, rank), windows.before, windows.after)
    y = op.AveragePool(padded, kernel_shape=windows.kernel_shape, strides=windows.strides)
    counted = np.pad(
        np.ones(sizes), [(n, n) for n in windows.before], constant_values=count_include_pad
    )
    beyond = tuple(b - a for a, b in zip(windows.before, windows.after, strict=True))
    taps = replace(windows, pads=(0,) * rank + beyond).view(counted)
    factor = np.prod(windows.kernel_shape) / (divisor_override or taps.sum(tuple(range(-rank, 0))))
    return unbatched(y if np.all(factor == 1) else y * constant(factor, y.dtype), x).cast(x.dtype)


def adaptive_places(size: int, count: int) -> tuple[NDArray, NDArray]:
    """Each window's positions, the last repeated to fill a row, and which are not repeats."""
    starts, ends = np.arange(count) * size // count, -(-np.arange(1, count + 1) * size // count)
    places = starts[:, None] + np.arange((ends - starts).max(initial=1))
    return np.minimum(places, ends[:, None] - 1), places < ends[:, None]


def weighted_taps(x: Value, axis: int, places: NDArray, weights: NDArray) -> Value:
    """Resamples an axis: each new element is a weighted sum over one row of `places`."""

    def weighted(columns: int | slice) -> Value:
        factors = weights[:, columns].reshape(*places[:, columns].shape, *[1] * (x.ndim - axis - 1))
        return op.Gather(x, places[:, columns], axis=axis) * constant(factors, x.dtype)

    if places.shape[1] <= 4:  # a few terms fuse, where a short axis is slow to sum
        return reduce(op.Add, map(weighted, range(places.shape[1])))
    return weighted(slice(None)).sum((axis + 1,), keepdims=False)


@function("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@promoting(1)
def adaptive_avg_pool(x: Value, output_size: Sequence[int]) -> Value:
    def pool(y: Value, axis: int) -> Value:
        places, real = adaptive_places(fixed(y.shape[axis]), output_size[axis - y.ndim])
        return weighted_taps(y, axis, places, real / real.sum(1, keepdims=True))

    return reduce(pool, range(x.ndim - len(output_size), x.ndim), x)


for _rank in (2, 3):
    function(f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    function(f"avg_pool{_rank}d")(partial(avg_pool, _rank))


def _largest_at(x: Value, per_axis_places: Sequence[NDArray]) -> Sequence[Value]:
    """Maxima over windows that are given axis by axis, each as [windows, taps]."""
    rank = len(per_axis_places)
    sizes, counts = fixed_shape(x.shape[-rank:]), [len(places) for places in per_axis_places]
    spread = [
        np.expand_dims(places, [a for a in range(2 * rank) if a % rank != axis])
        for axis, places in enumerate(per_axis_places)
    ]
    places = np.ravel_multi_index(spread, sizes).reshape(math.prod(counts), -1)
    planes = batched(x, rank)
    results = largest_of_windows(planes.reshape(*planes.shape[:2], math.prod(sizes)), places)
    return [result.reshape(*x.shape[:-rank], *counts) for result in results]


@function("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Value, output_size: Sequence[int]) -> Sequence[Value]:
    pairs = zip(fixed_shape(x.shape[-len(output_size) :]), output_size, strict=True)
    return _largest_at(x, [adaptive_places(*pair)[0] for pair in pairs])


@function("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    x: Value, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Value
) -> Sequence[Value]:
    """Graham's pooling: a random number for each plane and axis places the windows."""
    rank, planes = len(output_size), batched(x, len(output_size))
    sizes, lead = fixed_shape(x.shape[-rank:]), planes.shape[:2]
    samples = narrow(random_samples, 0, 0, fixed(lead[0])).reshape(*lead, rank)
    corners = constant(0, INT64)
    for axis, (size, width, count) in enumerate(zip(sizes, kernel_size, output_size, strict=True)):
        which = 1 - axis if rank == 2 else axis  # PyTorch's order differs between the two
        sample, spacing = narrow(samples, 2, which, which + 1), (size - width) / max(count - 1, 1)
        numbers = constant(np.arange(count), sample.dtype)
        starts = ((numbers + sample) * spacing).cast(INT64) - (sample * spacing).cast(INT64)
        starts = op.Where(numbers < count - 1, starts, size - width)
        corners = corners * size + starts.reshape(*lead, *replaced((1,) * rank, axis, count))
    taps = np.ravel_multi_index(tuple(np.indices(kernel_size)), sizes).ravel()
    places = corners.reshape(*corners.shape, 1) + taps
    places = places.reshape(*lead, math.prod(output_size) * len(taps))
    candidates = op.GatherElements(planes.reshape(*lead, math.prod(sizes)), places, axis=2)
    y, which_tap = largest_of_windows(
        candidates, np.arange(fixed(places.shape[2])).reshape(-1, len(taps))
    )
    results = y, op.GatherElements(places, which_tap, axis=2)
    return [result.reshape(*x.shape[:-rank], *output_size) for result in results]


@function("max_unpool2d", "max_unpool3d")
def max_unpool(x: Value, indices: Value, output_size: Sequence[int], *geometry: Sizes) -> Value:
    rank, size = len(output_size), math.prod(output_size)
    flat = (numel(x.shape[:-rank]), numel(x.shape[-rank:]))
    places = without_wraparound(indices, size).reshape(*flat)
    zeros = full((flat[0], size), 0, x.dtype)
    y = op.ScatterElements(zeros, places, x.reshape(*flat), axis=1, reduction="none")
    return y.reshape(*x.shape[:-rank], *output_size)
