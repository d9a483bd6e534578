"""Interpolation, one axis at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64, DType
from tilegrad_compiler.core.shapes import Dim
from tilegrad_compiler.core.values import Operand, Value, constant, current_interpreter, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.pooling import weighted_taps
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.positions import positions, precomputed, progression

Taps = tuple[Value, Value]


def _ratio(size: Dim, count: Dim, scale: float | None, dtype: DType, align: bool = False) -> Value:
    """Input steps per output step. PyTorch's rounding of it decides which neighbour is nearest."""
    if align:
        gaps = constant(count - 1, dtype)
        return op.Min(gaps, 1) * (size - 1) / op.Max(gaps, 1)
    return constant(1 / scale, dtype) if scale else constant(size, dtype) / count


@precomputed
def _nearest_places(size: Dim, count: Dim, scale: float | None, exact: bool) -> Value:
    centres = positions(count).cast(FLOAT32) + exact / 2
    return op.Min((centres * _ratio(size, count, scale, FLOAT32)).cast(INT64), size - 1)


def _nearest(exact: bool, x: Value, output_size: Sequence[Dim], *scales: float | None) -> Value:
    first, given = x.ndim - len(output_size), (*scales, None, None, None)
    for axis, count, scale in zip(range(first, x.ndim), output_size, given, strict=False):
        x = op.Gather(x, _nearest_places(x.shape[axis], count, scale, exact), axis=axis)
    return x


def cubic_weights(t: Any, a: float = -0.75) -> list[Any]:
    """Keys' kernel at the four neighbours of a point that lies `t` past the second."""

    def near(d: Any) -> Any:
        return (d * (a + 2) - (a + 3)) * d * d + 1

    def far(d: Any) -> Any:
        return ((d * a - 5 * a) * d + 8 * a) * d - 4 * a

    return [far(t + 1), near(t), near(1 - t), far(2 - t)]


def clipped(x: Value, low: Operand, high: Operand) -> Value:
    return op.Min(op.Max(x, low), high)


def _sources(size: Dim, count: Dim, scale: float | None, dtype: DType, align: bool) -> Value:
    targets, step = positions(count, 1).cast(dtype), _ratio(size, count, scale, dtype, align)
    return targets * step if align else (targets + 0.5) * step - 0.5


def _neighbours(sources: Value, size: Dim, offsets: Sequence[int]) -> Taps:
    """Their positions, and how far each source lies past the one at offset 0."""
    below = op.Min(op.Floor(sources), size - 1)
    places = below.cast(INT64) + constant(offsets, INT64)
    return clipped(places, 0, size - 1), clipped(sources - below, 0, 1)


@precomputed
def _linear(size: Dim, count: Dim, scale: float | None, dtype: DType, align: bool) -> Taps:
    sources = op.Max(_sources(size, count, scale, dtype, align), 0)
    is_same = op.Equal(constant(size, INT64), count)
    places, t = _neighbours(
        op.Where(is_same, positions(count, 1).cast(dtype), sources), size, (0, 1)
    )
    return places, op.Concat(1 - t, t, axis=1)


@precomputed
def _cubic(size: Dim, count: Dim, scale: float | None, dtype: DType, align: bool) -> Taps:
    places, t = _neighbours(_sources(size, count, scale, dtype, align), size, (-1, 0, 1, 2))
    return places, op.Concat(*cubic_weights(t), axis=1)


@precomputed
def _antialiased(
    radius: int,
    kernel: Callable[[Value], Value],
    size: Dim,
    count: Dim,
    scale: float | None,
    dtype: DType,
    align: bool,
) -> Taps:
    """The kernel is stretched when shrinking, so that every input counts."""
    step = _ratio(size, count, scale, dtype, align).cast(FLOAT64)
    stretch, centres = op.Max(step, 1), (positions(count, 1).cast(FLOAT64) + 0.5) * step
    if (factor := current_interpreter().known(stretch)) is None:
        reach = radius * (size * (1 + align) // count + 1)  # or more, which does no harm
    else:
        reach = math.ceil(radius * factor)
    places = centres.cast(INT64) + progression(-reach, 2 * reach + 1)
    distances = op.Abs(places.cast(FLOAT64) + 0.5 - centres) / stretch
    weights = op.Where((distances < radius) & (places >= 0) & (places < size), kernel(distances), 0)
    return clipped(places, 0, size - 1), normalized_rows(weights)


def normalized_rows(weights: Value) -> Value:
    totals = weights.sum((1,))
    return weights / op.Where(op.Equal(totals, 0), 1, totals)


def _interpolate(
    taps: Callable[..., Taps],
    x: Value,
    output_size: Sequence[Dim],
    align: bool,
    *scales: float | None,
) -> Value:
    if x.dtype not in FLOATS:
        raise UnsupportedError("interpolating integers (convert them to floats)")
    dtype = FLOAT64 if x.dtype == FLOAT64 else FLOAT32
    y, first, given = x.cast(dtype), x.ndim - len(output_size), (*scales, None, None, None)
    axes = list(zip(range(first, x.ndim), output_size, given, strict=False))
    for axis, count, scale in reversed(axes):  # the last is the slowest, so before the others grow
        y = weighted_taps(y, axis, *taps(x.shape[axis], count, scale, dtype, align))
    return y.cast(x.dtype)


def keys_kernel(distances: Value, a: float = -0.5) -> Value:
    far, near, *_ = cubic_weights(distances - op.Floor(distances), a)
    return op.Where(distances < 1, near, far)


def _sinc(x: Value) -> Value:
    return op.Where(op.Equal(x, 0), 1, op.Sin(x * math.pi) / (x * math.pi))


for _rank in "123":
    function(f"upsample_nearest{_rank}d")(partial(_nearest, False))
    function(f"_upsample_nearest_exact{_rank}d")(partial(_nearest, True))
_KINDS: dict[str, Callable[..., Taps]] = {
    "upsample_linear1d": _linear,
    "upsample_bilinear2d": _linear,
    "upsample_trilinear3d": _linear,
    "upsample_bicubic2d": _cubic,
    "_upsample_bilinear2d_aa": partial(_antialiased, 1, lambda d: 1 - d),
    "_upsample_bicubic2d_aa": partial(_antialiased, 2, keys_kernel),
    "_upsample_lanczos2d_aa": partial(_antialiased, 3, lambda d: _sinc(d) * _sinc(d / 3)),
}
for _name, _taps in _KINDS.items():
    function(_name)(partial(_interpolate, _taps))
