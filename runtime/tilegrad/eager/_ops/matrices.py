"""Matrix products, and the parts of matrices."""

from __future__ import annotations

from typing import Any

from tilegrad.eager._core.dispatch import aten
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._ops.registry import Number, function, operator
from tilegrad_compiler.operators.table import require


def _require_ranks(name: str, a: Tensor, b: Tensor, *ranks: int) -> None:
    sizes = f"but got the sizes {list(a.shape)} and {list(b.shape)}."
    require((a.ndim, b.ndim) == ranks, f"{name} expects {ranks[0]}-D and {ranks[1]}-D, {sizes}")
    require(a.shape[:-2] == b.shape[:-2], f"{name} expects equal batch sizes, {sizes}")


@operator()
def matmul(input: Tensor, other: Tensor) -> Tensor:
    """`input @ other`, with numpy's rules for vectors and batches."""
    return aten("matmul", input, other)


@operator()
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """The product of two matrices."""
    _require_ranks("mm", input, mat2, 2, 2)
    return aten("mm", input, mat2)


@operator()
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """The products of two equally long batches of matrices."""
    _require_ranks("bmm", input, mat2, 3, 3)
    return aten("bmm", input, mat2)


@operator()
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """The product of a matrix and a vector."""
    _require_ranks("mv", input, vec, 2, 1)
    return aten("mv", input, vec)


@operator()
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """The inner product of two vectors."""
    _require_ranks("dot", input, tensor, 1, 1)
    return aten("dot", input, tensor)


@operator("ger")
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """The matrix of all products of the elements of two vectors."""
    _require_ranks("outer", input, vec2, 1, 1)
    return input.unsqueeze(1) * vec2


@operator(inplace=True)
def addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    _require_ranks("addmm", mat1, mat2, 2, 2)
    return aten("addmm", input, mat1, mat2, beta, alpha)


@operator(inplace=True)
def addmv(
    input: Tensor, mat: Tensor, vec: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    _require_ranks("addmv", mat, vec, 2, 1)
    return aten("addmv", input, mat, vec, beta, alpha)


@operator(inplace=True)
def addr(
    input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    _require_ranks("addr", vec1, vec2, 1, 1)
    return aten("addr", input, vec1, vec2, beta, alpha)


@operator(inplace=True)
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    _require_ranks("addbmm", batch1, batch2, 3, 3)
    return aten("addbmm", input, batch1, batch2, beta, alpha)


@operator(inplace=True)
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Number = 1, alpha: Number = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    _require_ranks("baddbmm", batch1, batch2, 3, 3)
    return aten("baddbmm", input, batch1, batch2, beta, alpha)


@function()
def einsum(equation: str, *operands: Any) -> Tensor:
    """A sum of products in Einstein's notation, such as "ij,jk->ik"."""
    listed = len(operands) == 1 and isinstance(operands[0], (tuple, list))
    return aten("einsum", equation, list(operands[0] if listed else operands))


@operator()
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along `dim`, or else along the first dimension of size 3."""
    require(dim is not None or 3 in input.shape, "cross needs a dimension of size 3.")
    return aten("linalg_cross", input, other, input.shape.index(3) if dim is None else dim)


@operator()
def inverse(input: Tensor) -> Tensor:
    """The inverse of each square matrix."""
    return aten("linalg_inv", input)


@operator()
def det(input: Tensor) -> Tensor:
    """The determinant of each square matrix."""
    return aten("linalg_det", input)


@operator()
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """The triangular factor `L` of a positive definite `L @ L.mT`, or with `upper`, `L.mT`."""
    return aten("linalg_cholesky", input, upper)


@operator()
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    return aten("trace", input)


@operator()
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Matrices over `dim1` and `dim2` that have the last dimension as their diagonal."""
    return aten("diag_embed", input, offset, dim1, dim2)


@operator()
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix that has this vector as a diagonal, or a diagonal of this matrix."""
    require(input.ndim in (1, 2), f"diag expects a vector or a matrix, but got {input.ndim}-D.")
    return diag_embed(input, diagonal) if input.ndim == 1 else aten("diagonal", input, diagonal)


@operator(inplace=True)
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy with zeros above the given diagonal."""
    return aten("tril", input, diagonal)


@operator(inplace=True)
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """A copy with zeros below the given diagonal."""
    return aten("triu", input, diagonal)
