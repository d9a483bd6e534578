"""Linear algebra, under the names of `torch.linalg`."""

from __future__ import annotations

from typing import Any

from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._core.types import numpy_type
from tilegrad.eager._ops.registry import Dims

__all__ = ["cholesky", "cross", "det", "inv", "solve", "vector_norm"]


def inv(A: Tensor) -> Tensor:
    return aten("linalg_inv", A)


def solve(A: Tensor, B: Tensor) -> Tensor:
    return aten("linalg_solve", A, B)


def det(A: Tensor) -> Tensor:
    return aten("linalg_det", A)


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    return aten("linalg_cholesky", A, upper)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    return aten("linalg_cross", input, other, dim)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    return aten("linalg_vector_norm", x, ord, dim, keepdim, numpy_type(dtype))
