"""Constants, shapes, slices and joins."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.capture.onnx_files.meanings.table import (
    Fixed,
    covers,
    element_type,
    meaning,
)
from tilegrad_compiler.capture.onnx_files.sizes import (
    Integers,
    dims,
    elements,
    integers,
    positions,
)
from tilegrad_compiler.core.dtypes import FLOAT32, INT64, NDArray
from tilegrad_compiler.core.shapes import Dim, Symbol, axis_of, broadcast, numel
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions import shaping
from tilegrad_compiler.operators.layout import count_of, narrow, pad
from tilegrad_compiler.operators.positions import identity, precomputed, progression, vector

meaning("Shape")(lambda x, start=0, end=None: vector(x.shape[start:end]))
meaning("Size")(lambda x: constant(x.size, INT64))
meaning("Expand")(lambda x, shape: x.expand(*broadcast(x.shape, tuple(dims(shape)))))
meaning("Transpose")(lambda x, perm=None: shaping.permute(x, perm or range(x.ndim)[::-1]))
meaning("Tile")(lambda x, repeats: shaping.repeat(x, dims(repeats)))

_ENDLESS = 2**31 - 1


@meaning("Constant")
def _constant(
    value: NDArray | None = None,
    value_float: Any = None,
    value_floats: Any = None,
    value_int: Any = None,
    value_ints: Any = None,
) -> Value:
    if value is not None:
        return Fixed(value)
    if value_int is None and value_ints is None:
        return Fixed(np.array(value_floats if value_float is None else value_float, FLOAT32))
    return Fixed(np.array(value_ints if value_int is None else value_int, INT64))


@meaning("ConstantOfShape")
def _constant_of_shape(shape: Value, value: NDArray | None = None) -> Value:
    return constant(np.float32(0) if value is None else value.reshape(())).expand(*dims(shape))


@meaning("EyeLike")
def _eye_like(x: Value, k: int, dtype: int = 0) -> Value:
    rows, columns = x.shape
    limits.table(rows * columns)
    return identity(rows, columns, element_type(dtype) if dtype else x.dtype, k)


@meaning("Range")
def _range(start: Value, limit: Value, delta: Value) -> Value:
    if start.dtype.kind == "i":
        (first,), (last,), (step,) = dims(start), dims(limit), dims(delta)
        span, stride = (last - first, step) if step > 0 else (first - last, -step)
        limits.table(count := count_of(0, span, stride) if span >= 0 else 0)
        return progression(first, count, step).cast(start.dtype)
    origin, end, gap = (elements(x).item() for x in (start, limit, delta))
    limits.table(number := max(math.ceil((end - origin) / gap), 0))
    return constant(np.arange(number) * gap + origin, start.dtype)


@meaning("Reshape")
def _reshape(x: Value, shape: Value, allowzero: int = 0) -> Value:
    sizes = [x.shape[i] if n == 0 and not allowzero else n for i, n in enumerate(dims(shape))]
    return shaping.reshape(x, sizes)


@meaning("Flatten")
def _flatten(x: Value, axis: int) -> Value:
    return x.reshape(numel(x.shape[:axis]), numel(x.shape[axis:]))


@meaning("Squeeze")
def _squeeze(x: Value, axes: Integers | None = None) -> Value:
    if axes is None:
        return shaping.squeeze(x)
    dropped = shaping.axes_of(integers(axes), x.ndim)
    return x.reshape(*(size for axis, size in enumerate(x.shape) if axis not in dropped))


@meaning("Unsqueeze")
def _unsqueeze(x: Value, axes: Integers) -> Value:
    for axis in shaping.axes_of(integers(axes), x.ndim + len(integers(axes))):
        x = shaping.unsqueeze(x, axis)
    return x


@meaning("Concat")
def _concat(*parts: Value, axis: int) -> Value:
    return shaping.cat(parts, axis)


@meaning("Split")
def _split(
    x: Value, split: Integers | None = None, *, axis: int, num_outputs: int = 0, outputs: int
) -> Sequence[Value]:
    if split is not None:
        return shaping.split(x, dims(split), axis)
    part = count_of(0, size := x.shape[axis], outputs)
    return shaping.split(x, [min(part, max(size - i * part, 0)) for i in range(outputs)], axis)


@meaning("Slice")
def _slice(
    x: Value,
    starts: Integers,
    ends: Integers,
    axes: Integers | None = None,
    steps: Integers | None = None,
) -> Value:
    count = len(dims(starts))
    chosen = range(count) if axes is None else integers(axes)
    strides = (1,) * count if steps is None else integers(steps)
    for axis, start, end, step in zip(chosen, dims(starts), dims(ends), strides, strict=True):
        x = _slice_along(x, axis_of(axis, x.ndim), start, end, step)
    return x


def _slice_along(x: Value, axis: int, start: Dim, end: Dim, step: int) -> Value:
    size = x.shape[axis]
    if isinstance(size, Symbol):  # exporters write 32-bit limits too
        start, end = (
            n * 2**32 if isinstance(n, int) and abs(n) >= _ENDLESS else n for n in (start, end)
        )
    if step > 0:
        return shaping.slice_(x, axis, start, end, step)
    if not size:
        return x
    first, last = _from_the_back(start, size, 0), _from_the_back(end, size, -1)
    limits.table(count := count_of(last, first, -step) if last <= first else 0)
    return op.Gather(x, progression(first, count, step), axis=axis)


def _from_the_back(bound: Dim, size: Dim, lowest: int) -> Dim:
    if isinstance(bound, int) and abs(bound) >= shaping.ENDLESS:
        return size - 1 if bound > 0 else lowest
    return min(bound, size - 1) if bound >= 0 else max(bound + size, lowest)


@meaning("Pad")
def _pad(
    x: Value,
    pads: Integers,
    value: Value | float | None = None,
    axes: Value | None = None,
    *,
    mode: str,
) -> Value:
    covers(mode in ("constant", "reflect", "edge", "wrap"), f"the mode {mode}")
    chosen = range(x.ndim) if axes is None else [axis_of(a, x.ndim) for a in integers(axes)]
    margins = dims(pads)
    widths: list[Dim] = [0] * (2 * x.ndim)
    for axis, before, after in zip(chosen, margins, margins[len(chosen) :], strict=False):
        widths[axis], widths[axis + x.ndim] = before, after
    added = [width if width >= 0 else 0 for width in widths]
    if mode == "constant":
        filler = value.reshape() if isinstance(value, Value) else value or 0
        x = pad(x, added[: x.ndim], added[x.ndim :], filler)
    for axis in range(x.ndim):
        before, after = added[axis :: x.ndim]
        first, less = before - widths[axis], after - widths[axis + x.ndim]
        x = narrow(x, axis, first, x.shape[axis] - less)
        if mode != "constant" and (before, after) != (0, 0):
            limits.table(before + x.shape[axis] + after)
            x = op.Gather(x, _continued(x.shape[axis], before, after, mode), axis=axis)
    return x


@precomputed
def _continued(size: Dim, before: Dim, after: Dim, mode: str) -> Value:
    """Unlike PyTorch's padding, this may wrap or reflect more than once."""
    places = progression(-before, before + size + after)
    if mode == "edge":
        return op.Min(op.Max(places, 0), size - 1)
    period = op.Max(constant(size if mode == "wrap" else 2 * size - 2, INT64), 1)
    way = op.Mod(places + period * before, period)
    return way if mode == "wrap" else op.Min(way, period - way)


@meaning("Trilu")
def _triangle(x: Value, k: Value | None = None, *, upper: int) -> Value:
    rows, columns = x.shape[-2:]
    offsets = positions(columns) - positions(rows).reshape(rows, 1)
    diagonal = k.reshape() if k else 0
    return op.Where(offsets >= diagonal if upper else offsets <= diagonal, x, 0)


@meaning("DepthToSpace")
def _depth_to_space(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), n = x.shape, blocksize
    depth = channels // n**2
    if mode == "DCR":
        x = x.reshape(batch, n, n, depth, height, width).permute(0, 3, 4, 1, 5, 2)
    else:
        x = x.reshape(batch, depth, n, n, height, width).permute(0, 1, 4, 2, 5, 3)
    return x.reshape(batch, depth, height * n, width * n)


@meaning("SpaceToDepth")
def _space_to_depth(x: Value, blocksize: int, mode: str = "DCR") -> Value:
    (batch, channels, height, width), n = x.shape, blocksize
    x = x.reshape(batch, channels, height // n, n, width // n, n)
    x = x.permute(0, 3, 5, 1, 2, 4) if mode == "DCR" else x.permute(0, 1, 3, 5, 2, 4)
    return x.reshape(batch, channels * n * n, height // n, width // n)
