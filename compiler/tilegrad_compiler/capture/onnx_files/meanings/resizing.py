"""Interpolation, one axis at a time, and sampling on a grid."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.capture.onnx_files.meanings.table import covers, meaning
from tilegrad_compiler.capture.onnx_files.sizes import dims, elements
from tilegrad_compiler.core.dtypes import FLOAT32, FLOATS, INT64, NDArray
from tilegrad_compiler.core.shapes import axis_of, fixed
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions import resampling
from tilegrad_compiler.functions.pooling import weighted_taps

_ROUNDINGS: dict[str, Callable[[NDArray], NDArray]] = {
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def _sources(mode: str, size: int, count: int, scale: float, roi: Sequence[float]) -> NDArray:
    """Where each output lies in the input. float32 decides ties as onnxruntime does."""
    targets, factor = np.arange(count, dtype=FLOAT32), FLOAT32.type(scale)
    if mode == "asymmetric":
        return np.asarray(targets / factor)
    if mode == "tf_half_pixel_for_nn":
        return np.asarray((targets + 0.5) / factor)
    if mode == "align_corners":
        return np.asarray(targets * (size - 1) / max(count - 1, 1))
    if mode == "tf_crop_and_resize":
        spread = np.linspace(roi[0], roi[1], count) if count > 1 else np.array([sum(roi) / 2])
        return spread * (size - 1)
    if mode == "pytorch_half_pixel" and count == 1:
        return targets
    covers("half_pixel" in mode, f"the transformation {mode}")
    shift = size / 2 * (1 - count / (scale * size)) if mode == "half_pixel_symmetric" else 0
    return np.asarray((targets + 0.5) / factor - 0.5 + shift)


def _kernel(mode: str, distances: NDArray, coefficient: float) -> NDArray:
    if mode != "cubic":
        return (1 - distances).clip(0)
    far, near, *_ = resampling.cubic_weights(distances % 1, coefficient)
    return np.asarray(np.where(distances < 1, near, far) * (distances < 2))


def _targets(
    x: Value, axes: Sequence[int], scales: Value | None, sizes: Value | None, policy: str
) -> dict[int, tuple[int, float]]:
    """The new size and the scale of each axis that may change."""
    if not (sizes and sizes.size):
        pairs = zip(axes, elements(scales).astype(FLOAT32), strict=True)
        return {a: (int(fixed(x.shape[a]) * s), float(s)) for a, s in pairs if s != 1}
    wanted = zip(axes, dims(sizes), strict=True)
    counts = {a: fixed(n) for a, n in wanted if isinstance(n, int) or n != x.shape[a]}
    ratios = {a: n / fixed(x.shape[a]) for a, n in counts.items()}
    if policy == "stretch":
        return {a: (n, ratios[a]) for a, n in counts.items()}
    scale = (min if policy == "not_larger" else max)(ratios.values())
    return {a: (int(scale * fixed(x.shape[a]) + 0.5), scale) for a in counts}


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
    roi, scales = (None, roi) if opset < 11 else (roi, scales)
    axes = [axis_of(axis, x.ndim) for axis in axes or range(x.ndim)]
    targets = _targets(x, axes, scales, sizes, keep_aspect_ratio_policy)
    crops = coordinate_transformation_mode == "tf_crop_and_resize"
    regions = dict(zip(axes, elements(roi).reshape(2, -1).T.tolist(), strict=True)) if crops else {}
    targets = {axis: (fixed(x.shape[axis]), 1.0) for axis in regions} | targets
    outside = np.array(False)
    for axis, (count, scale) in targets.items():
        size = fixed(x.shape[axis])
        if (count, scale) == (size, 1) and not crops:
            continue
        limits.table(count)
        at = _sources(coordinate_transformation_mode, size, count, scale, regions.get(axis, ()))
        if crops:
            limits.table(outside.size * count)
            outside = outside | ((at < 0) | (at > size - 1)).reshape(-1, *[1] * (x.ndim - axis - 1))
        if mode == "nearest":
            rounding = _ROUNDINGS[nearest_mode or ("floor" if scale > 1 else "ceil")]
            x = op.Gather(x, rounding(at).astype(INT64).clip(0, size - 1), axis=axis)
            continue
        stretch = max(1 / scale, 1) if antialias else 1
        reach = int(np.ceil(stretch * (2 if mode == "cubic" else 1)))
        limits.table(count * 2 * reach)
        places = np.floor(at).astype(INT64)[:, None] + np.arange(1 - reach, reach + 1)
        weights = _kernel(mode, abs(places - at[:, None]) / stretch, cubic_coeff_a)
        weights = weights * ((places >= 0) & (places < size)) if exclude_outside else weights
        totals = weights.sum(1, keepdims=True)
        x = weighted_taps(
            x,
            axis,
            constant(places.clip(0, size - 1)),
            constant(weights / np.where(totals, totals, 1)),
        )
    return op.Where(outside, extrapolation_value, x) if crops else x


@meaning("GridSample")
def _grid_sample(x: Value, grid: Value, mode: str, padding_mode: str, align_corners: int) -> Value:
    kind = ("linear", "nearest", "cubic").index(mode.removeprefix("bi"))
    padding = ("zeros", "border", "reflection").index(padding_mode)
    return resampling.grid_sample(x, grid, kind, padding, bool(align_corners))
