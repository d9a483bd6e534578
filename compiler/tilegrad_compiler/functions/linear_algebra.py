"""Products beyond `matmul`, distances, and what follows from solving linear systems."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

import numpy as np

from tilegrad_compiler.core.dtypes import FLOAT64, INT32, INT64, DType
from tilegrad_compiler.core.shapes import Dim, agree, axis_of, broadcast, equal
from tilegrad_compiler.core.values import Value, apply, constant, full, op
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.functions.linear import addmm, matmul
from tilegrad_compiler.functions.promotion import Number, promoting
from tilegrad_compiler.functions.reductions import amax, linalg_vector_norm, sum_
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.functions.scattering import segments
from tilegrad_compiler.functions.shaping import move_axis, tril, triu, unsqueeze
from tilegrad_compiler.functions.windows import diagonal
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.linear_systems import identity_like, order_of
from tilegrad_compiler.operators.positions import identity, positions, precomputed, progression
from tilegrad_compiler.operators.table import require


@function()
def addbmm(x: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    depth = a.shape[0] * a.shape[2]
    return addmm(
        x, a.swap(0, 1).reshape(a.shape[1], depth), b.reshape(depth, b.shape[2]), beta, alpha
    )


@function()
def addr(x: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    return addmm(x, a.reshape(a.size, 1), b.reshape(1, b.size), beta, alpha)


@function("_grouped_mm")
def grouped_mm(
    a: Value,
    b: Value,
    offs: Value | None = None,
    bias: Value | None = None,
    out_dtype: DType | None = None,
) -> Value:
    """Each run of rows times its own matrix. All rows meet all matrices, for fixed sizes."""
    if bias is not None or b.ndim != 3:
        raise UnsupportedError("with a bias, or with groups of columns")
    if offs is None:
        return matmul(a, b)
    owners = op.Min(segments(offs.cast(INT64), a.shape[0]), b.shape[0] - 1)
    places = owners.reshape(1, owners.size, 1).expand(1, owners.size, b.shape[2])
    return op.GatherElements(matmul(a, b), places, axis=0).reshape(*places.shape[1:])


@function()
def trace(x: Value) -> Value:
    require(x.ndim == 2, f"trace expects a matrix, but got {x}.")
    return sum_(diagonal(x))


@function()
@promoting(2)
def linalg_cross(a: Value, b: Value, dim: int = -1) -> Value:
    axis = axis_of(dim, a.ndim)
    require(
        a.ndim == b.ndim and agree((a.shape[axis], b.shape[axis]), (3, 3)),
        "cross needs a size of 3.",
    )

    def turned(x: Value, by: int) -> Value:
        return op.Gather(x, (np.arange(3) + by) % 3, axis=axis)

    return turned(a, 1) * turned(b, 2) - turned(a, 2) * turned(b, 1)


@function()
def renorm(x: Value, p: float, dim: int, maxnorm: float) -> Value:
    require(x.ndim > 1 and p > 0, "renorm needs two dimensions or more, and a positive power.")
    others = [axis for axis in range(x.ndim) if axis != axis_of(dim, x.ndim)]
    norms = linalg_vector_norm(x, p, others, keepdim=True)
    return x * op.Where(norms > maxnorm, maxnorm / (norms + 1e-7), 1)


@function("_cdist_forward")
def cdist(a: Value, b: Value, p: float, compute_mode: int | None = None) -> Value:
    return _distance(unsqueeze(a, -2) - unsqueeze(b, -3), p)


@function("_pdist_forward")
def pdist(x: Value, p: float = 2) -> Value:
    first, second = _pairs(x.shape[0])
    return _distance(op.Gather(x, first, axis=0) - op.Gather(x, second, axis=0), p)


@precomputed
def _pairs(size: Dim) -> tuple[Value, Value]:
    """The rows and columns above a square's diagonal."""
    count, lengths = size * (size - 1) // 2, progression(size - 1, size, -1)
    ends = op.CumSum(lengths, axis=0, reverse=False)
    rows = segments(ends, count)
    return rows, positions(count) - op.Gather(ends, rows, axis=0) + size


def _distance(gaps: Value, p: float) -> Value:
    return linalg_vector_norm(gaps, p, -1)


@function("_trilinear")
def trilinear(
    a: Value, b: Value, c: Value, *rest: Sequence[int] | int, unroll_dim: int = 1
) -> Value:
    """The sum over some axes of three operands' product, after axes are inserted in each."""
    *inserted, summed = (dims for dims in rest if not isinstance(dims, int))
    wide = [reduce(unsqueeze, sorted(d), x) for x, d in zip((a, b, c), inserted, strict=True)]
    return sum_(wide[0] * wide[1] * wide[2], summed)


def _fine(a: Value) -> Value:
    """LAPACK's status for each matrix. A failure raises an error instead."""
    return full(a.shape[:-2], 0, INT32)


@function()
def linalg_solve(a: Value, b: Value, left: bool = True) -> Value:
    if not left:
        return linalg_solve(a.swap(-1, -2), b.swap(-1, -2)).swap(-1, -2)
    if b.ndim == 1 or (b.ndim == a.ndim - 1 and all(map(equal, b.shape, a.shape))):
        solution = op.Solve(a, unsqueeze(b, -1))
        return solution.reshape(*solution.shape[:-1])
    return op.Solve(a, b)


@function("_linalg_solve_ex")
def solve_ex(
    a: Value, b: Value, left: bool = True, check_errors: bool = False
) -> Sequence[Value | None]:
    return linalg_solve(a, b, left), None, None, _fine(a)


@function()
def linalg_inv(a: Value) -> Value:
    return op.Solve(a, identity_like(a))


@function()
def linalg_inv_ex(a: Value, check_errors: bool = False) -> Sequence[Value]:
    return linalg_inv(a), _fine(a)


@function()
def linalg_solve_triangular(
    a: Value, b: Value, upper: bool, left: bool = True, unitriangular: bool = False
) -> Value:
    a = triu(a, int(unitriangular)) if upper else tril(a, -unitriangular)
    a = a + identity_like(a) if unitriangular else a
    return op.Solve(a, b) if left else op.Solve(a.swap(-1, -2), b.swap(-1, -2)).swap(-1, -2)


@function()
def triangular_solve(
    b: Value, a: Value, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> Sequence[Value]:
    system = a.swap(-1, -2) if transpose else a
    solution = linalg_solve_triangular(system, b, upper != transpose, True, unitriangular)
    return solution, a.expand(*broadcast(a.shape[:-2], b.shape[:-2]), *a.shape[-2:])


@function("linalg_cholesky", "cholesky")
def linalg_cholesky(a: Value, upper: bool = False) -> Value:
    return op.Cholesky(a.swap(-1, -2)).swap(-1, -2) if upper else op.Cholesky(a)


@function()
def linalg_cholesky_ex(
    a: Value, upper: bool = False, check_errors: bool = False
) -> Sequence[Value]:
    return linalg_cholesky(a, upper), _fine(a)


@function()
def linalg_slogdet(a: Value) -> Sequence[Value]:
    return apply("LogDeterminant", a)[::-1]


@function()
def linalg_det(a: Value) -> Value:
    sign, logarithm = linalg_slogdet(a)
    return op.StopGradient(sign) * op.Exp(logarithm)


function("_linalg_slogdet")(lambda a: (*linalg_slogdet(a), None, None))
function("_linalg_det")(lambda a: (linalg_det(a), None, None))


@function()
def linalg_householder_product(reflectors: Value, tau: Value) -> Value:
    (*batch, height, width), count = reflectors.shape, tau.shape[-1]
    start = identity(height, width, tau.dtype)
    vectors = narrow(tril(reflectors, -1) + start, reflectors.ndim - 1, 0, count)

    def reflect(product: list[Value], row: list[Value]) -> tuple[list[Value], list[Value]]:
        v, scale = row[0].reshape(*batch, 1, height), row[1].reshape(*batch, 1, 1)
        return [product[0] - (v * scale).swap(-1, -2) * (v @ product[0])], []

    rows = [move_axis(x, x.ndim - 1, 0) for x in (vectors, tau)]
    return scan(reflect, [start.expand(*reflectors.shape)], rows, reverse=True)[0][0]


_MOST_SQUARINGS = 32


@function()
def linalg_matrix_exp(a: Value) -> Value:
    """Scaling, a Taylor series and squaring, in double precision."""
    if not order_of(a):
        return a
    x, one = a.cast(FLOAT64), identity_like(a).cast(FLOAT64)
    norm = op.StopGradient(amax(sum_(op.Abs(x), -2, True), -1, True))
    squarings = op.Min(op.Max(op.Ceil(op.Log(norm) / math.log(2)), 0), _MOST_SQUARINGS)
    x = x / op.Pow(2, squarings)
    series = reduce(lambda total, k: one + matmul(x, total) / k, range(18, 0, -1), one)

    def square(power: list[Value], turn: list[Value]) -> tuple[list[Value], list[Value]]:
        is_due = turn[0] < squarings
        factor = op.Where(is_due, power[0], one)
        return [power[0] @ factor], []

    turns = constant(np.arange(_MOST_SQUARINGS), FLOAT64)
    return scan(square, [series], [turns])[0][0].cast(a.dtype)
