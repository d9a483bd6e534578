"""Pooling, with or without a batch dimension."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial, reduce

import numpy as np

from tilegrad_compiler.core.dtypes import FLOAT64, FLOATS, INT64, widened
from tilegrad_compiler.core.shapes import (
    Dim,
    Shape,
    fixed_shape,
    has_symbols,
    numel,
    replaced,
)
from tilegrad_compiler.core.values import Value, apply, constant, full, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.convolution import Sizes, dims_per_axis, per_axis
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import unbind
from tilegrad_compiler.operators.indexing import without_wraparound
from tilegrad_compiler.operators.layout import count_of, narrow, pad
from tilegrad_compiler.operators.pooling import largest_of_windows
from tilegrad_compiler.operators.positions import positions, precomputed, ratio
from tilegrad_compiler.operators.table import require
from tilegrad_compiler.operators.windows import Windows, joined_places


def batched(x: Value, rank: int) -> Value:
    require(x.ndim - rank in (1, 2), f"Expected {rank + 1} or {rank + 2} dimensions, but got {x}.")
    return x if x.ndim == rank + 2 else x.reshape(1, *x.shape)


def unbatched(y: Value, x: Value) -> Value:
    return y.reshape(*y.shape[y.ndim - x.ndim :])


def _windows(rank: int, kernel: Sizes, stride: Sizes, padding: Sizes, dilation: Sizes) -> Windows:
    settings = kernel, stride or kernel, padding, dilation
    kernel, strides, pads, dilations = (per_axis(sizes, rank) for sizes in settings)
    windows = Windows(kernel, strides, pads * 2, dilations)
    fits = all(margin <= span // 2 for margin, span in zip(pads, windows.spans, strict=True))
    require(fits, "The padding must be at most half of the kernel size.")
    return windows


def _is_global(x: Value, rank: int, kernel: Sizes, padding: Sizes) -> bool:
    """`pool(x, x.shape[2:])` must not fix the size, as any other kernel does."""
    sizes = x.shape[-rank:]
    is_whole = has_symbols(sizes) and dims_per_axis(kernel, rank) == sizes
    return is_whole and not any(per_axis(padding, rank))


def max_pool(
    rank: int,
    x: Value,
    kernel_size: Sizes,
    stride: Sizes = (),
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
) -> Sequence[Value]:
    if _is_global(x, rank, kernel_size, padding) and set(per_axis(dilation, rank)) == {1}:
        return adaptive_max_pool(x, (1,) * rank)
    sizes, windows = x.shape[-rank:], _windows(rank, kernel_size, stride, padding, dilation)
    windows = (windows.with_last_window(sizes) if ceil_mode else windows).fitting(sizes)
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
    if _is_global(x, rank, kernel_size, padding) and not divisor_override:
        return x.mean(range(x.ndim - rank, x.ndim))
    sizes, given = x.shape[-rank:], _windows(rank, kernel_size, stride, padding, 1)
    windows = (given.with_last_window(sizes) if ceil_mode else given).fitting(sizes)
    wide = x.cast(widened(x.dtype)) if divisor_override else x  # the factor may be large
    padded = pad(batched(wide, rank), windows.before, windows.after)
    y = op.AveragePool(padded, kernel_shape=windows.kernel_shape, strides=windows.strides)
    counted = given.pads if count_include_pad else (0,) * len(given.pads)
    if divisor_override:
        y = y * ratio(numel(windows.kernel_shape), divisor_override, y.dtype)
    elif counted != windows.pads:
        y = y * (1 / windows.shares(sizes, counted)).cast(y.dtype)
    return unbatched(y, x).cast(x.dtype)


@precomputed
def _adaptive_places(size: Dim, count: Dim) -> tuple[Value, Value]:
    """Each window's positions, the last repeated to fill a row, and their shares of its mean."""
    common = 1 if has_symbols((size, count)) else math.gcd(size, count)
    widest = count_of(0, size + count - common, count) if count else 1
    numbers = positions(count, 1)
    starts, ends = numbers * size / count, ((numbers + 1) * size + (count - 1)) / count
    places = starts + positions(widest)
    return op.Min(places, ends - 1), (places < ends).cast(FLOAT64) / (ends - starts).cast(FLOAT64)


def weighted_taps(x: Value, axis: int, places: Value, weights: Value) -> Value:
    """Resamples an axis: each new element is a weighted sum over one row of `places`."""

    def weighted(at: Value, factors: Value) -> Value:
        factors = factors.cast(x.dtype).reshape(*at.shape, *[1] * (x.ndim - axis - 1))
        return op.Gather(x, at, axis=axis) * factors

    taps = places.shape[1]
    if isinstance(taps, int) and taps <= 4:  # a few terms fuse, where a short axis is slow to sum
        return reduce(op.Add, map(weighted, unbind(places, 1), unbind(weights, 1)))
    return weighted(places, weights).sum((axis + 1,), keepdims=False)


@function("_adaptive_avg_pool2d", "_adaptive_avg_pool3d")
@promoting(1)
def adaptive_avg_pool(x: Value, output_size: Sequence[Dim]) -> Value:
    for axis, count in enumerate(output_size, x.ndim - len(output_size)):
        x = weighted_taps(x, axis, *_adaptive_places(x.shape[axis], count))
    return x


for _rank in (2, 3):
    function(f"max_pool{_rank}d_with_indices")(partial(max_pool, _rank))
    function(f"avg_pool{_rank}d")(partial(avg_pool, _rank))


@precomputed
def _adaptive_windows(sizes: Shape, counts: Shape) -> Value:
    return joined_places([places for places, _ in map(_adaptive_places, sizes, counts)], sizes)


@function("adaptive_max_pool2d", "adaptive_max_pool3d")
def adaptive_max_pool(x: Value, output_size: Sequence[Dim]) -> Sequence[Value]:
    planes = batched(x, rank := len(output_size))
    places = _adaptive_windows(x.shape[-rank:], tuple(output_size))
    results = largest_of_windows(planes.reshape(*planes.shape[:2], numel(x.shape[-rank:])), places)
    return [result.reshape(*x.shape[:-rank], *output_size) for result in results]


@function("fractional_max_pool2d", "fractional_max_pool3d")
def fractional_max_pool(
    x: Value, kernel_size: Sequence[int], output_size: Sequence[int], random_samples: Value
) -> Sequence[Value]:
    """Graham's pooling: a random number for each plane and axis places the windows."""
    output_size, kernel_size = fixed_shape(output_size), fixed_shape(kernel_size)
    rank, planes = len(output_size), batched(x, len(output_size))
    sizes, lead = fixed_shape(x.shape[-rank:]), planes.shape[:2]
    samples = narrow(random_samples, 0, 0, lead[0]).reshape(*lead, rank)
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
    numbers = positions(places.shape[2]).reshape(math.prod(output_size), len(taps))
    y, which_tap = largest_of_windows(candidates, numbers)
    results = y, op.GatherElements(places, which_tap, axis=2)
    return [result.reshape(*x.shape[:-rank], *output_size) for result in results]


@function("max_unpool2d", "max_unpool3d")
def max_unpool(x: Value, indices: Value, output_size: Sequence[Dim], *geometry: Sizes) -> Value:
    rank, size = len(output_size), numel(output_size)
    flat = (numel(x.shape[:-rank]), numel(x.shape[-rank:]))
    places = without_wraparound(indices, size).reshape(*flat)
    zeros = full((flat[0], size), 0, x.dtype)
    y = op.ScatterElements(zeros, places, x.reshape(*flat), axis=1, reduction="none")
    return y.reshape(*x.shape[:-rank], *output_size)
