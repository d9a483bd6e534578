"""Arranges host data for replicas."""

from __future__ import annotations

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray


def shard(x: NDArray, n: int, axis: int) -> NDArray:
    """Splits `axis` into `n` parts, and stacks them."""
    return np.stack(np.split(x, n, axis))


def repeat(x: NDArray, n: int, axis: int = 0) -> NDArray:
    """`n` copies along a new axis."""
    return np.stack([x] * n, axis)
