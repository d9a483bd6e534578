"""Where the elements of a view lie in the array that it shares storage with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from tilegrad_compiler.core.dtypes import NDArray


def address(array: NDArray) -> int:
    return int(array.__array_interface__["data"][0])


def _addresses(array: NDArray) -> NDArray:
    grid: Sequence[NDArray] = np.indices(array.shape, sparse=True)
    steps = zip(grid, array.strides, strict=True)
    return np.asarray(sum((index * stride for index, stride in steps), address(array)), np.int64)


def positions_in(base: NDArray, view: NDArray) -> NDArray:
    """For each element of `view`, its position in the flattened `base`."""
    if base.flags.c_contiguous:
        return np.asarray((_addresses(view) - address(base)) // base.itemsize)
    everywhere = _addresses(base).ravel()
    order = everywhere.argsort()
    return np.asarray(order[np.searchsorted(everywhere, _addresses(view), sorter=order)])


def as_view(result: NDArray, source: NDArray, pick: Callable[[NDArray], NDArray]) -> NDArray:
    """`result`, which is `pick(source)`, on the storage of `source` even if `pick` copies."""
    if not result.size:
        return result
    if np.may_share_memory(result, source):
        if result.flags.writeable or not source.flags.writeable:
            return result
        return as_strided(source, result.shape, result.strides)  # numpy locks what it broadcasts
    start = int(pick(np.arange(source.size).reshape(source.shape)).flat[0])
    index: Any = (*np.unravel_index(start, source.shape), ...)
    addresses = pick(_addresses(source))
    strides = [
        int(addresses.take(1, axis).flat[0] - addresses.flat[0]) if size > 1 else source.itemsize
        for axis, size in enumerate(addresses.shape)
    ]
    return as_strided(source[index], addresses.shape, strides)


def is_expanded(array: NDArray) -> bool:
    """Whether several elements have one address."""
    pairs = zip(array.shape, array.strides, strict=True)
    return bool(array.size) and any(size > 1 and not stride for size, stride in pairs)
