"""Solving, determinants and Cholesky's factor, over batches of square matrices.

numpy computes them with LAPACK. Their expansions loop over the columns.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import Dim, agree, broadcast, fixed
from tilegrad_compiler.core.symbols import bounds, settled
from tilegrad_compiler.core.values import Thunks, Value, full, op, zeros_like
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.positions import identity, lower_triangle, positions
from tilegrad_compiler.operators.table import composite, gradient, require, require_one_dtype

_SINGULAR = "The solver failed because the input matrix is singular."
_INDEFINITE = "The factorization could not be completed because the input is not positive-definite."


def order_of(a: Value) -> Dim:
    require(a.ndim >= 2 and agree(*a.shape[-2:]), f"{a} must be batches of square matrices.")
    size = settled(a.shape[-1])
    return size if bounds(size)[0] else fixed(size)  # a loop must know whether it has any turn


def identity_like(a: Value) -> Value:
    return identity(order_of(a), order_of(a), a.dtype)


def _lapack(routine: Callable[..., NDArray], complaint: str) -> Callable[..., NDArray]:
    def kernel(*arrays: NDArray) -> NDArray:
        try:
            return routine(*arrays)
        except np.linalg.LinAlgError:
            raise Error(complaint) from None

    return kernel


def _eliminated(table: Value) -> tuple[Value, Value]:
    """Gauss-Jordan with partial pivoting. Gives the pivots too, negated where rows were swapped."""
    size, down, across = table.shape[-2], table.ndim - 2, table.ndim - 1
    if not size:
        return table, full((1, *table.shape[:-2]), 1, table.dtype)
    numbers = positions(size, 1)

    def eliminate(carries: list[Value], turn: list[Value]) -> tuple[list[Value], list[Value]]:
        (rows,), k = carries, turn[0]
        candidates = op.Where(numbers < k, -1, op.Abs(op.Gather(rows, k, axis=across)))
        best = op.ArgMax(candidates, axis=down)
        chosen = op.GatherElements(rows, best.expand(*best.shape[:-1], rows.shape[-1]), axis=down)
        rows = op.Where(op.Equal(numbers, best), op.Gather(rows, k, axis=down), rows)
        pivot = op.Gather(chosen, k, axis=across)
        chosen = chosen / op.Where(op.Equal(pivot, 0), 1, pivot)
        rows = op.Where(
            op.Equal(numbers, k), chosen, rows - op.Gather(rows, k, axis=across) * chosen
        )
        return [rows], [op.Where(op.Equal(best, k), pivot, -pivot).reshape(*table.shape[:-2])]

    (result,), (pivots,) = scan(eliminate, [table], [numbers])
    return result, pivots


def _solve_type(a: Value, b: Value) -> Value:
    require_one_dtype(a, b)
    require(b.ndim >= 2 and agree(b.shape[-2], order_of(a)), "the right-hand side misfits.")
    return Value((*broadcast(a.shape[:-2], b.shape[:-2]), *b.shape[-2:]), a.dtype)


@composite("Solve", infer=_solve_type, kernel=_lapack(np.linalg.solve, _SINGULAR))
def _solve(a: Value, b: Value) -> Value:
    shape, size = _solve_type(a, b).shape, order_of(a)
    both = op.Concat(a.expand(*shape[:-1], size), b.expand(*shape), axis=len(shape) - 1)
    table, pivots = _eliminated(both)
    solution = narrow(table, len(shape) - 1, size, size + shape[-1])
    return checked(solution, ~op.Equal(pivots, 0), _SINGULAR)


@gradient("Solve")
def _solve_gradient(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    of_b = op.Solve(a.swap(-1, -2), g)
    return lambda: -of_b @ y.swap(-1, -2), lambda: of_b


def _log_determinant_type(a: Value) -> Sequence[Value]:
    order_of(a)
    return [Value(a.shape[:-2], a.dtype), Value(a.shape[:-2], a.dtype)]


@composite(
    "LogDeterminant", infer=_log_determinant_type, kernel=lambda a: np.linalg.slogdet(a)[::-1]
)
def _log_determinant(a: Value) -> Sequence[Value]:
    """The logarithm of the determinant's size, and its sign."""
    _, pivots = _eliminated(a)
    sign = op.ReduceProd(op.Sign(pivots), axes=(0,), keepdims=False)
    return op.Log(op.Abs(pivots)).sum((0,), keepdims=False), sign


@gradient("LogDeterminant")
def _log_determinant_gradient(g: Sequence[Value | None], y: Any, a: Value) -> Thunks:
    if (size := g[0]) is None:
        return [lambda: zeros_like(a)]
    return [lambda: size.reshape(*size.shape, 1, 1) * op.Solve(a.swap(-1, -2), identity_like(a))]


def _square_type(a: Value) -> Value:
    order_of(a)
    return Value(a.shape, a.dtype)


@composite("Cholesky", infer=_square_type, kernel=_lapack(np.linalg.cholesky, _INDEFINITE))
def _cholesky(a: Value) -> Value:
    """The lower factor, from the lower triangle."""
    numbers = positions(order_of(a), 1)

    def peel(carries: list[Value], turn: list[Value]) -> tuple[list[Value], list[Value]]:
        (rest, factor), k = carries, turn[0]
        column = op.Gather(rest, k, axis=a.ndim - 1)
        corner = op.Gather(column, k, axis=a.ndim - 2)
        column = op.Where(numbers < k, 0, column / op.Sqrt(corner))
        factor = op.Where(op.Equal(numbers.swap(0, 1), k), column, factor)
        return [rest - column * column.swap(-1, -2), factor], [corner]

    (_, factor), (corners,) = scan(peel, [a, full(a.shape, 0, a.dtype)], [numbers])
    return checked(factor, corners > 0, _INDEFINITE)


@gradient("Cholesky")
def _cholesky_gradient(g: Value, y: Value, a: Value) -> Thunks:
    """Murray's formula (2016), made symmetric as PyTorch's is."""
    size, upper = order_of(a), y.swap(-1, -2)
    halved = (upper @ g) * (lower_triangle(size, size).cast(a.dtype) - identity_like(a) / 2) / 2
    return [lambda: op.Solve(upper, op.Solve(upper, halved + halved.swap(-1, -2)).swap(-1, -2))]
