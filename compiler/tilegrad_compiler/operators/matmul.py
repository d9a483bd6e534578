"""Matrix products."""

from __future__ import annotations

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import agree, broadcast
from tilegrad_compiler.core.values import Thunks, Value, op
from tilegrad_compiler.operators.table import expansion, require, require_one_dtype, standard


def _matmul_type(a: Value, b: Value) -> Value:
    require_one_dtype(a, b)
    require(min(a.ndim, b.ndim) >= 2, "both operands must be matrices.")
    require(agree(a.shape[-1], b.shape[-2]), "the shapes cannot be multiplied.")
    return Value((*broadcast(a.shape[:-2], b.shape[:-2]), a.shape[-2], b.shape[-1]), a.dtype)


@standard("MatMul", _matmul_type, np.matmul)
def _matmul(g: Value, y: Value, a: Value, b: Value) -> Thunks:
    return lambda: g @ b.swap(-1, -2), lambda: a.swap(-1, -2) @ g


def _gemm_type(
    a: Value, b: Value, bias: Value | None = None, *, transA: bool, transB: bool
) -> Value:
    require(a.ndim == b.ndim == 2, "both operands must be matrices.")
    require_one_dtype(a, bias)
    left = Value(a.shape[::-1], a.dtype) if transA else a
    result = _matmul_type(left, Value(b.shape[::-1], b.dtype) if transB else b)
    fits = not bias or agree(broadcast(bias.shape, result.shape), result.shape)
    require(fits, "the bias misfits.")
    return result


def _gemm_kernel(
    a: NDArray, b: NDArray, bias: NDArray | None = None, *, transA: bool, transB: bool
) -> NDArray:
    product: NDArray = (a.T if transA else a) @ (b.T if transB else b)
    return product if bias is None else product + bias


@standard("Gemm", _gemm_type, _gemm_kernel)
def _gemm(
    g: Value, y: Value, a: Value, b: Value, bias: Value | None = None, *, transA: bool, transB: bool
) -> Thunks:
    def of_a() -> Value:
        if transA:
            return op.Gemm(b, g, transA=transB, transB=True)
        return op.Gemm(g, b, transA=False, transB=not transB)

    def of_b() -> Value:
        if transB:
            return op.Gemm(g, a, transA=True, transB=transA)
        return op.Gemm(a, g, transA=not transA, transB=False)

    return of_a, of_b, lambda: g


@expansion("Gemm")
def _gemm_expansion(
    a: Value, b: Value, bias: Value | None = None, *, transA: bool, transB: bool
) -> Value:
    product = (a.swap(0, 1) if transA else a) @ (b.swap(0, 1) if transB else b)
    return product if bias is None else product + bias
