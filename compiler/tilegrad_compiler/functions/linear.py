"""Matrix products."""

from __future__ import annotations

from tilegrad_compiler.core.shapes import numel
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.functions.promotion import Number, is_number, promoting
from tilegrad_compiler.functions.registry import function
from tilegrad_compiler.operators.table import require


def _rows(x: Value) -> Value:
    return x.reshape(numel(x.shape[:-1]), x.shape[-1])


@function("matmul", "mm", "bmm", "mv", "dot", "vdot")
@promoting(2)
def matmul(a: Value, b: Value) -> Value:
    require(a.ndim and b.ndim, "Both arguments of matmul need at least one dimension.")
    if b.ndim <= 2:
        product = _rows(a) @ (b if b.ndim == 2 else b.reshape(b.size, 1))
        return product.reshape(*a.shape[:-1], *b.shape[1:])
    if a.ndim == 1:
        return (a.reshape(1, a.size) @ b).reshape(*b.shape[:-2], b.shape[-1])
    return a @ b


@function()
@promoting(3)
def linear(x: Value, weight: Value, bias: Value | None = None) -> Value:
    if weight.ndim != 2 or (bias is not None and bias.ndim > 1):
        product = matmul(x, weight.swap(0, -1))
        return product if bias is None else product + bias
    y = op.Gemm(_rows(x), weight, *([bias] if bias else []), transA=False, transB=True)
    return y.reshape(*x.shape[:-1], weight.shape[0])


@function("addmm", "addmv")
@promoting(3)
def addmm(x: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    if is_number(alpha, 0):  # which ignores NaN in the product, as BLAS does
        a, b = (op.Where(constant(False), y, 0) for y in (a, b))
    return baddbmm(x, a, b, beta, alpha)


@function()
@promoting(3)
def baddbmm(x: Value, a: Value, b: Value, beta: Number = 1, alpha: Number = 1) -> Value:
    if is_number(alpha, 1) and is_number(beta, 1) and a.ndim == b.ndim == 2:
        return op.Gemm(a, b, x, transA=False, transB=False)
    product = matmul(a, b) * alpha
    return product + x * beta if beta else product  # a zero beta ignores NaN in x
