"""Data on the host."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilegrad.xl import dtypes
from tilegrad_compiler.core.dtypes import NDArray


def to_numpy(
    x: Any, dtype: dtypes.dtype | None = None, downcast: bool = True, copy: bool = True
) -> NDArray:
    """A copy. Without `dtype`, and with `downcast`, 64-bit types narrow to 32."""
    return dtypes.host_data(x, dtype or (None if downcast else dtypes.as_array(x).dtype))


def create_seeds(
    seed: int,
    offset: int = 0,
    batches_per_step: int = 1,
    gradient_accumulation_factor: int = 1,
    replicas: int = 1,
) -> NDArray:
    """Pairs of uint32 for `ops.dropout`, after an axis for each of these counts that is not 1."""
    counts = batches_per_step * gradient_accumulation_factor, replicas
    shape = *(count for count in counts if count != 1), 2
    return np.random.default_rng([seed, offset]).integers(2**32, size=shape, dtype=np.uint32)
