"""Converts between PyTorch's tensors and types and numpy's."""

from __future__ import annotations

import numpy as np
import torch

from tilegrad_compiler.core.dtypes import BFLOAT16, BY_NAME, DType, NDArray
from tilegrad_compiler.errors import UnsupportedError

TORCH_TYPES: dict[DType, torch.dtype] = {t: getattr(torch, name) for name, t in BY_NAME.items()}
_NUMPY_TYPES = {theirs: ours for ours, theirs in TORCH_TYPES.items()}


def numpy_type(dtype: torch.dtype) -> DType:
    if dtype not in _NUMPY_TYPES:
        raise UnsupportedError(f"tensors of type {dtype}")
    return _NUMPY_TYPES[dtype]


def to_numpy(tensor: torch.Tensor) -> NDArray:
    """Shares the storage of a CPU tensor, and copies any other."""
    if tensor.dtype is torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy(force=True).view(BFLOAT16)
    return (torch.view_as_real(tensor) if tensor.is_complex() else tensor).numpy(force=True)


def from_numpy(array: NDArray) -> torch.Tensor:
    if array.dtype.type is BFLOAT16.type:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
