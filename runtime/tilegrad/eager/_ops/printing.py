"""Tensors as text."""

from __future__ import annotations

from typing import Any

import numpy as np

from tilegrad.eager._core import types
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.interchange import item
from tilegrad.eager._ops.registry import method
from tilegrad_compiler.core.dtypes import BOOL, FLOATS, INT64, NDArray


def _text(array: NDArray) -> str:
    """Floats share one format, which is chosen as PyTorch chooses it."""
    formatter: Any = None
    if array.dtype in FLOATS:
        array = array.astype(np.float64)
        sizes = np.abs(array[np.isfinite(array) & (array != 0)])
        pattern = ".4f" if (sizes % 1).any() else "#.0f"
        if sizes.size and (sizes.max() > min(1e8, 1e3 * sizes.min()) or sizes.min() < 1e-4):
            pattern = ".4e"
        finite = array[np.isfinite(array)]
        extremes = (finite.min(), finite.max()) if finite.size else ()
        width = max((len(format(x, pattern)) for x in extremes), default=0)
        formatter = {"float": lambda x: format(x, pattern).rjust(width)}
    return np.array2string(array, 80, separator=", ", prefix="tensor(", formatter=formatter)


@method()
def __repr__(self: Tensor) -> str:
    array, notes = self._array, []
    if self._alias is not None:
        text = f"..., size={self._type.shape}"
    else:
        text = _text(array)
        notes += [f"size={array.shape}"] if not array.size and array.ndim > 1 else []
    if array.dtype not in (BOOL, INT64, types.Defaults.float_type):
        notes.append(f"dtype={self.dtype}")
    if self.requires_grad:
        notes.append(f"grad_fn=<{self.grad_fn.name()}>" if self.grad_fn else "requires_grad=True")
    return f"tensor({', '.join([text, *notes])})"


@method()
def __format__(self: Tensor, specification: str) -> str:
    if self.ndim or (self._alias is not None and not specification):
        return object.__format__(self, specification)
    return format(item(self), specification)
