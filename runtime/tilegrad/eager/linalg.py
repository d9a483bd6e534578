"""Linear algebra, under the names of `torch.linalg`."""

from __future__ import annotations

from typing import Any

from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._core.types import numpy_type
from tilegrad.eager._ops.registry import Dims, integers
from tilegrad_compiler.errors import UnsupportedError

__all__ = ["cholesky", "cross", "det", "inv", "norm", "solve", "vector_norm"]


def inv(A: Tensor) -> Tensor:
    """The inverse of each square matrix."""
    return aten("linalg_inv", A)


def solve(A: Tensor, B: Tensor) -> Tensor:
    """The `X` for which `A @ X` is `B`."""
    return aten("linalg_solve", A, B)


def det(A: Tensor) -> Tensor:
    """The determinant of each square matrix."""
    return aten("linalg_det", A)


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The triangular factor `L` of a positive definite `L @ L.mT`, or with `upper`, `L.mT`."""
    return aten("linalg_cholesky", A, upper)


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along a dimension of size 3."""
    return aten("linalg_cross", input, other, dim)


def vector_norm(
    x: Tensor, ord: float = 2, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None
) -> Tensor:
    """The norm of order `ord` of the elements along `dim`, or of all."""
    return aten("linalg_vector_norm", x, ord, dim, keepdim, numpy_type(dtype))


def norm(
    A: Tensor,
    ord: float | str | None = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: Any = None,
) -> Tensor:
    """A vector norm along one dimension, or the Frobenius norm over several."""
    is_vector = (A.ndim if dim is None else len(integers([dim]))) == 1
    if ord is None or ord == "fro":
        return vector_norm(A, 2, dim, keepdim, dtype=dtype)
    if isinstance(ord, str) or not is_vector:
        raise UnsupportedError(
            f"linalg.norm has no matrix norm of order {ord!r}. To treat the elements as one "
            "vector, use linalg.vector_norm."
        )
    return vector_norm(A, ord, dim, keepdim, dtype=dtype)
