"""Interpolation, one axis at a time, and sampling on a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from itertools import product
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType, NDArray
from tilegrad_compiler.core.shapes import fixed, fixed_shape, numel
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.pooling import weighted_taps
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.shaping import select

Taps = tuple[NDArray, NDArray]


def _ratio(size: int, count: int, scale: float | None, dtype: DType) -> Any:
    """Input steps per output step. PyTorch's rounding of it decides which neighbour is nearest."""
    return dtype.type(1 / scale) if scale else dtype.type(size) / dtype.type(count)


def _nearest(exact: bool, x: Value, output_size: Sequence[int], *scales: float | None) -> Value:
    first, given = x.ndim - len(output_size), (*scales, None, None, None)
    for axis, count, scale in zip(range(first, x.ndim), output_size, given, strict=False):
        size = fixed(x.shape[axis])
        centres = np.arange(count, dtype=FLOAT32) + FLOAT32.type(exact / 2)
        places = np.floor(centres * _ratio(size, count, scale, FLOAT32)).astype(INT64)
        x = op.Gather(x, np.minimum(places, size - 1), axis=axis)
    return x


def cubic_weights(t: Any, a: float = -0.75) -> list[Any]:
    """Keys' kernel at the four neighbours of a point that lies `t` past the second."""

    def near(d: Any) -> Any:
        return (d * (a + 2) - (a + 3)) * d * d + 1

    def far(d: Any) -> Any:
        return ((d * a - 5 * a) * d + 8 * a) * d - 4 * a

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def _sources(size: int, count: int, ratio: Any, align_corners: bool) -> NDArray:
    targets = np.arange(count, dtype=ratio.dtype)
    return np.asarray(targets * ratio if align_corners else (targets + 0.5) * ratio - 0.5)


def _linear(size: int, count: int, ratio: Any, align_corners: bool) -> Taps:
    sources = (
        _sources(size, count, ratio, align_corners).clip(0) if size != count else np.arange(count)
    )
    below = np.minimum(sources.astype(INT64), size - 1)
    t = (sources - below).clip(0, 1)
    return np.minimum(below[:, None] + (0, 1), size - 1), np.stack([1 - t, t], 1)


def _cubic(size: int, count: int, ratio: Any, align_corners: bool) -> Taps:
    sources = _sources(size, count, ratio, align_corners)
    below = np.minimum(np.floor(sources).astype(INT64), size - 1)
    weights = np.stack(cubic_weights((sources - below).clip(0, 1)), 1)
    return (below[:, None] + (-1, 0, 1, 2)).clip(0, size - 1), weights


def _antialiased(
    radius: int, kernel: Callable[[NDArray], NDArray], size: int, count: int, ratio: Any, _: bool
) -> Taps:
    """The kernel is stretched when shrinking, so that every input counts."""
    stretch, centres = max(float(ratio), 1), (np.arange(count)[:, None] + 0.5) * ratio
    reach = int(np.ceil(radius * stretch))
    places = np.floor(centres).astype(INT64) + np.arange(-reach, reach + 1)
    distances = abs(places + 0.5 - centres) / stretch
    weights = kernel(distances) * ((distances < radius) & (places >= 0) & (places < size))
    totals = weights.sum(1, keepdims=True)
    return places.clip(0, size - 1), weights / np.where(totals == 0, 1, totals)


def _interpolate(
    taps: Callable[..., Taps],
    x: Value,
    output_size: Sequence[int],
    align: bool,
    *scales: float | None,
) -> Value:
    if x.dtype not in FLOATS:
        raise UnsupportedError("interpolating integers (convert them to floats)")
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    y, first, given = x.cast(dtype), x.ndim - len(output_size), (*scales, None, None, None)
    axes = list(zip(range(first, x.ndim), output_size, given, strict=False))
    for axis, count, scale in reversed(axes):  # the last is the slowest, so before the others grow
        size = fixed(x.shape[axis])
        sides = (
            ((size - 1) * (count > 1), max(count - 1, 1), None) if align else (size, count, scale)
        )
        y = weighted_taps(y, axis, *taps(size, count, _ratio(*sides, dtype), align))
    return y.cast(x.dtype)


def _keys(distances: NDArray) -> NDArray:
    far, near, *_ = cubic_weights(distances % 1, -0.5)
    return np.asarray(np.where(distances < 1, near, far))


for _rank in "123":
    function(f"upsample_nearest{_rank}d")(partial(_nearest, False))
    function(f"_upsample_nearest_exact{_rank}d")(partial(_nearest, True))
for _name, _taps in {
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, lambda d: 1 - d),
    "_upsample_bicubic2d_aa": partial(_antialiased, 2, _keys),
    "_upsample_lanczos2d_aa": partial(_antialiased, 3, lambda d: np.sinc(d) * np.sinc(d / 3)),
}.items():
    function(_name)(partial(_interpolate, _taps))  # type: ignore[arg-type]

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _brought_inside(at: Value, size: int, padding: int, align_corners: bool) -> Value:
    if padding == REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        way = op.Mod(op.Abs(at - low), 2 * span) if span else at * 0
        at = op.Where(way < span, way, 2 * span - way) + low
    if padding == ZEROS:
        return at
    return op.Where(at <= 0, 0, op.Where(at >= size - 1, size - 1, at))


def _grid_taps(
    coordinate: Value, size: int, mode: int, padding: int, align_corners: bool
) -> list[tuple[Value, Value]]:
    """Along one axis, each neighbour's position and weight."""
    at = (coordinate + 1) * ((size - align_corners) / 2) - (0 if align_corners else 0.5)
    inside = partial(_brought_inside, size=size, padding=padding, align_corners=align_corners)
    at = at if mode == BICUBIC else inside(at)
    below = (op.Round if mode == NEAREST else op.Floor)(at)
    t = at - below
    if mode == BICUBIC:
        taps = [(inside(below + k), w) for k, w in enumerate(cubic_weights(t), -1)]
    else:
        taps = (
            [(below, op.Sign(t) * 0 + 1)] if mode == NEAREST else [(below, 1 - t), (below + 1, t)]
        )
    valid = [(place >= 0) & (place < size) for place, _ in taps]
    return [
        (op.Where(ok, place, 0).cast(INT64), op.Where(ok, weight, 0))
        for ok, (place, weight) in zip(valid, taps, strict=True)
    ]


@function("grid_sampler_2d", "grid_sampler_3d", "_grid_sampler_2d_cpu_fallback")
@promoting(2)
def grid_sample(x: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Value:
    sizes, count = fixed_shape(x.shape[2:]), numel(grid.shape[1:-1])
    points = grid.reshape(grid.shape[0], 1, count, len(sizes))
    planes = x.reshape(*x.shape[:2], numel(sizes))
    axes = [
        _grid_taps(select(points, 3, -1 - i), size, mode, padding, align_corners)
        for i, size in enumerate(sizes)
    ]

    def contribution(corner: Sequence[tuple[Value, Value]]) -> Value:
        position = constant(0, INT64)
        for (place, _), size in zip(corner, sizes, strict=True):
            position = position * size + place
        samples = op.GatherElements(planes, position.expand(*x.shape[:2], count), axis=2)
        return samples * reduce(op.Mul, (weight for _, weight in corner))

    total = reduce(op.Add, map(contribution, product(*axes)))
    return total.reshape(*x.shape[:2], *grid.shape[1:-1])
