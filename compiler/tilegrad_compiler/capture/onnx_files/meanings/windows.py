"""Convolution and pooling."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tilegrad_compiler.capture.onnx_files import limits
from tilegrad_compiler.capture.onnx_files.meanings.table import covers, meaning
from tilegrad_compiler.capture.onnx_files.sizes import dims, integers, positions
from tilegrad_compiler.core.shapes import Dim, Shape, agree, fixed, fixed_shape, has_symbols, numel
from tilegrad_compiler.core.values import Value, apply, full, op
from tilegrad_compiler.functions import reductions
from tilegrad_compiler.operators.layout import count_of, pad
from tilegrad_compiler.operators.windows import Ints, Windows


def _split(totals: Sequence[Dim], auto_pad: str) -> Shape:
    before = [total // 2 if auto_pad == "SAME_UPPER" else total - total // 2 for total in totals]
    return (*before, *(total - n for total, n in zip(totals, before, strict=True)))


def _windows(
    x: Value,
    kernel_shape: Ints,
    strides: Ints = (),
    pads: Ints = (),
    dilations: Ints = (),
    auto_pad: str = "NOTSET",
) -> Windows:
    ones = (1,) * len(kernel_shape)
    windows = Windows(kernel_shape, strides or ones, pads or (0, 0) * len(ones), dilations or ones)
    limits.at_most(limits.TABLE, fixed(numel(windows.spans)), "elements in a window")
    if not auto_pad.startswith("SAME"):
        return windows
    return replace(windows, pads=fixed_shape(_same_padding(x, windows, auto_pad)))


def _same_padding(x: Value, windows: Windows, auto_pad: str) -> Shape:
    counts = [count_of(0, *pair) for pair in zip(x.shape[2:], windows.strides, strict=True)]
    needed = replace(windows, pads=(0, 0) * windows.rank).covered(tuple(counts))
    return _split([max(n - size, 0) for n, size in zip(needed, x.shape[2:], strict=True)], auto_pad)


def _pooling(windows: Windows, x: Value, ceil_mode: int) -> Windows:
    return (windows.with_last_window(x.shape[2:]) if ceil_mode else windows).fitting(x.shape[2:])


@meaning("Conv")
def convolution(
    x: Value, w: Value, bias: Value | None = None, *, group: int, auto_pad: str, **geometry: Any
) -> Value:
    windows = _windows(x, **{**geometry, "kernel_shape": fixed_shape(w.shape[2:])})
    if auto_pad.startswith("SAME"):
        pads, rank = _same_padding(x, windows, auto_pad), windows.rank
        if has_symbols(pads):
            x, pads = pad(x, pads[:rank], pads[rank:]), (0,) * len(pads)
        windows = replace(windows, pads=fixed_shape(pads))
    return op.Conv(
        x, w, *([bias] if bias else []), group=group, **vars(windows.fitting(x.shape[2:]))
    )


@meaning("ConvTranspose")
def _transposed_convolution(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    group: int,
    output_padding: Ints = (),
    output_shape: Ints = (),
    auto_pad: str,
    **geometry: Any,
) -> Value:
    windows = _windows(x, **{**geometry, "kernel_shape": fixed_shape(w.shape[2:])})
    # Without an output shape, the padding is the same for all sizes.
    sizes = np.array(fixed_shape(x.shape[2:]) if output_shape else [1] * windows.rank)
    extra = np.array(output_padding or 0)
    extra = np.broadcast_to(extra, sizes.shape)
    if output_shape or auto_pad.startswith("SAME"):
        wanted = np.array(output_shape[-windows.rank :] or sizes * windows.strides)
        totals = (sizes - 1) * windows.strides + windows.spans + extra - wanted
        windows = replace(windows, pads=fixed_shape(_split(totals.clip(0).tolist(), auto_pad)))
        extra = extra + (-totals).clip(0)
    operands = (x, w, bias) if bias else (x, w)
    return op.ConvTranspose(
        *operands, group=group, output_padding=tuple(extra.tolist()), **vars(windows)
    )


@meaning("MaxPool")
def _max_pool(
    x: Value, *, ceil_mode: int = 0, storage_order: int, outputs: int, **geometry: Any
) -> Sequence[Value]:
    windows = _pooling(_windows(x, **geometry), x, ceil_mode)
    y, places = apply("MaxPooling", x, **vars(windows))
    if outputs == 1:
        return [y]
    sizes = x.shape[2:]
    if storage_order:
        numbers = positions(numel(sizes)).reshape(*sizes[::-1]).permute(*range(windows.rank)[::-1])
        places = op.Gather(numbers.reshape(numbers.size), places, axis=0)
    planes = positions(numel(x.shape[:2])).reshape(*x.shape[:2], *[1] * windows.rank)
    return y, places + planes * numel(sizes)


def _means(x: Value, windows: Windows) -> Value:
    """With the padding counted."""
    if set(windows.dilations) == {1}:
        padded = pad(x, windows.before, windows.after)
        return op.AveragePool(padded, kernel_shape=windows.kernel_shape, strides=windows.strides)
    return windows.columns(x).mean((2,)).reshape(*x.shape[:2], *windows.counts(x.shape[2:]))


@meaning("AveragePool")
def _average_pool(
    x: Value, *, ceil_mode: int = 0, count_include_pad: int, **geometry: Any
) -> Value:
    given = _windows(x, **geometry)
    windows = _pooling(given, x, ceil_mode)
    limits.table(numel(windows.padded(x.shape[2:])))
    y, counted = _means(x, windows), given.pads if count_include_pad else (0,) * len(given.pads)
    return y if counted == windows.pads else y / windows.shares(x.shape[2:], counted).cast(y.dtype)


@meaning("LpPool")
def _lp_pool(x: Value, *, p: int, ceil_mode: int = 0, **geometry: Any) -> Value:
    windows = _pooling(_windows(x, **geometry), x, ceil_mode)
    totals = _means(op.Pow(op.Abs(x), p), windows) * numel(windows.kernel_shape)
    return reductions.safe_root(totals, p)


meaning("GlobalAveragePool")(lambda x: reductions.mean(x, range(2, x.ndim), True))
meaning("GlobalMaxPool")(lambda x: reductions.amax(x, range(2, x.ndim), True))
meaning("GlobalLpPool")(lambda x, p: reductions.linalg_vector_norm(x, p, range(2, x.ndim), True))


@meaning("MaxUnpool")
def _max_unpool(x: Value, at: Value, output_shape: Value | None = None, **geometry: Any) -> Value:
    shape = (*x.shape[:2], *_windows(x, **geometry).covered(x.shape[2:]))
    covers(not output_shape or agree(dims(output_shape), shape), "an output of another shape")
    zeros, flat = full((numel(shape),), 0, x.dtype), (at.reshape(at.size), x.reshape(x.size))
    return op.ScatterElements(zeros, *flat, axis=0, reduction="none").reshape(*shape)


@meaning("Col2Im")
def _columns_to_image(x: Value, image_shape: Value, block_shape: Value, **geometry: Any) -> Value:
    windows, sizes = _windows(x, integers(block_shape), **geometry), tuple(dims(image_shape))
    counts, taps = windows.fitting(sizes).counts(sizes), numel(windows.kernel_shape)
    columns = x.reshape(x.shape[0], x.shape[1] // taps, taps, numel(counts))
    return windows.folded(columns, sizes, counts)
