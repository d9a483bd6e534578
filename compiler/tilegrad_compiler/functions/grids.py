"""Sampling at the points of a grid."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce
from itertools import product

from tilegrad_compiler.core.dtypes import INT64
from tilegrad_compiler.core.shapes import Dim, numel
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions.promotion import promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.resampling import cubic_weights
from tilegrad_compiler.functions.shaping import select
from tilegrad_compiler.operators.positions import ratio

BILINEAR, NEAREST, BICUBIC = range(3)
ZEROS, BORDER, REFLECTION = range(3)


def _brought_inside(at: Value, size: Dim, padding: int, align_corners: bool) -> Value:
    if padding == REFLECTION:
        low, span = (0, size - 1) if align_corners else (-0.5, size)
        way = op.Mod(op.Abs(at - low), op.Max(constant(2 * span, at.dtype), 1))
        at = op.Where(way < span, way, 2 * span - way) + low
    if padding == ZEROS:
        return at
    return op.Where(at <= 0, 0, op.Where(at >= size - 1, size - 1, at))


def _grid_taps(
    coordinate: Value, size: Dim, mode: int, padding: int, align_corners: bool
) -> list[tuple[Value, Value]]:
    """Along one axis, each neighbour's position and weight."""
    at = (coordinate + 1) * ratio(size - align_corners, 2, coordinate.dtype) - (
        0 if align_corners else 0.5
    )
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
    sizes, count = x.shape[2:], numel(grid.shape[1:-1])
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
