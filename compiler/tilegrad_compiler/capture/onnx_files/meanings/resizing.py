"""Interpolation, one axis at a time, and sampling on a grid."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import numpy as np

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.capture.onnx_files.meanings.table import covers, meaning
from tilegrad_compiler.capture.onnx_files.sizes import dims, elements
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, FLOATS, INT64
from tilegrad_compiler.core.shapes import Dim, Symbol, axis_of, fixed
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions import creation, grids, resampling
from tilegrad_compiler.functions.pooling import weighted_taps
from tilegrad_compiler.operators.positions import positions, precomputed, progression, ratio

_ROUNDINGS: dict[str, Callable[[Value], Value]] = {
    "round_prefer_floor": lambda at: op.Ceil(at - 0.5),
    "round_prefer_ceil": lambda at: op.Floor(at + 0.5),
    "floor": lambda at: op.Floor(at),
    "ceil": lambda at: op.Ceil(at),
}
_CROP = "tf_crop_and_resize"
_EXACT = 64  # the greatest denominator of a scale whose products with sizes float32 need not round


@precomputed
def _sources(mode: str, size: Dim, count: Dim, scale: float | None, roi: Sequence[float]) -> Value:
    """Where each output lies in the input. float32 decides ties as onnxruntime does."""
    exact = ratio(count, size, FLOAT64) if scale is None else constant(scale, FLOAT64)
    targets, factor = positions(count).cast(FLOAT32), exact.cast(FLOAT32)
    gaps = constant(count - 1, FLOAT32)
    if mode == "asymmetric":
        return targets / factor
    if mode == "tf_half_pixel_for_nn":
        return (targets + 0.5) / factor
    if mode == "align_corners":
        return targets * (size - 1) / op.Max(gaps, 1)
    if mode == _CROP:
        spread = creation.linspace(roi[0], roi[1], count, FLOAT64)
        return op.Where(gaps > 0, spread, sum(roi) / 2) * (size - 1)
    covers("half_pixel" in mode, f"the transformation {mode}")
    at = (targets + 0.5) / factor - 0.5
    if mode == "half_pixel_symmetric":
        return at + ((1 - count / (exact * size)) * size / 2).cast(FLOAT32)
    return op.Where(gaps > 0, at, 0) if mode == "pytorch_half_pixel" else at


def _taps(
    at: Value, size: Dim, stretch: float, cubic: float | None, exclude_outside: int
) -> tuple[Value, Value]:
    reach = math.ceil(stretch * (1 if cubic is None else 2))
    limits.table(at.size * 2 * reach)
    at = at.reshape(at.size, 1).cast(FLOAT64)
    places = op.Floor(at).cast(INT64) + progression(1 - reach, 2 * reach)
    distances = op.Abs(places.cast(FLOAT64) - at) / stretch
    if cubic is None:
        weights = op.Max(1 - distances, 0)
    else:
        weights = op.Where(distances < 2, resampling.keys_kernel(distances, cubic), 0)
    if exclude_outside:
        weights = op.Where((places >= 0) & (places < size), weights, 0)
    return resampling.clipped(places, 0, size - 1), resampling.normalized_rows(weights)


def _scaled(size: Dim, scale: np.float32) -> Dim:
    numerator, denominator = float(scale).as_integer_ratio()
    if isinstance(size, Symbol) and denominator <= _EXACT:
        return size * numerator // denominator
    return int(fixed(size) * scale)


def _targets(
    x: Value, axes: Sequence[int], scales: Value | None, sizes: Value | None, policy: str
) -> dict[int, tuple[Dim, float | None]]:
    """The new size of each axis that may change, and its scale, unless that is just their ratio."""
    if not (sizes and sizes.size):
        pairs = zip(axes, elements(scales).astype(FLOAT32), strict=True)
        return {a: (_scaled(x.shape[a], s), float(s)) for a, s in pairs if s != 1}
    counts = dict(zip(axes, dims(sizes), strict=True))
    if policy == "stretch":
        return {a: (n, None) for a, n in counts.items() if n != x.shape[a]}
    ratios = [fixed(n) / fixed(x.shape[a]) for a, n in counts.items()]
    scale = (min if policy == "not_larger" else max)(ratios)
    return {a: (int(scale * fixed(x.shape[a]) + 0.5), scale) for a in counts if scale != 1}


@meaning("Resize", "Upsample")
def _resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    antialias: int = 0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
) -> Value:
    covers(mode == "nearest" or x.dtype in FLOATS, "interpolating integers")
    roi, scales = (None, roi or scales) if opset < 11 else (roi, scales)
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    targets = _targets(x, axes, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == _CROP
    regions = dict(zip(axes, elements(roi).reshape(2, -1).T.tolist(), strict=True)) if crops else {}
    targets = {axis: (x.shape[axis], None) for axis in regions} | targets
    outside = constant(False)
    for axis, (count, scale) in targets.items():
        limits.table(count)
        size = x.shape[axis]
        at = _sources(coordinate_transformation_mode, size, count, scale, regions.get(axis, ()))
        if crops:
            limits.table(outside.size * count)
            beyond = (at < 0) | (at > size - 1)
            outside = outside | beyond.reshape(count, *[1] * (x.ndim - axis - 1))
        if mode == "nearest":
            rounding = _ROUNDINGS[nearest_mode or ("floor" if (scale or 1) > 1 else "ceil")]
            x = op.Gather(x, resampling.clipped(rounding(at).cast(INT64), 0, size - 1), axis=axis)
        else:
            stretch = max(1 / (scale or fixed(count) / fixed(size)), 1) if antialias else 1
            cubic = cubic_coeff_a if mode == "cubic" else None
            x = weighted_taps(x, axis, *_taps(at, size, stretch, cubic, exclude_outside))
    return op.Where(outside, extrapolation_value, x) if crops else x


@meaning("GridSample")
def _grid_sample(x: Value, grid: Value, mode: str, padding_mode: str, align_corners: int) -> Value:
    kind = ("linear", "nearest", "cubic").index(mode.removeprefix("bi"))
    padding = ("zeros", "border", "reflection").index(padding_mode)
    return grids.grid_sample(x, grid, kind, padding, bool(align_corners))
