"""Operations that combine the elements along axes."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Protocol

from tilegrad.xl.nodes import compute, named
from tilegrad.xl.tensor import Tensor
from tilegrad_compiler.core.dtypes import BOOL, INT32
from tilegrad_compiler.core.values import Value
from tilegrad_compiler.functions import reductions

Axes = int | Iterable[int] | None


class _Reduction(Protocol):
    def __call__(self, t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor: ...


def _reduction(
    name: str, result: str, function: Callable[..., Value], counts: bool = False
) -> _Reduction:
    """The result has the operand's type, unless it `counts` booleans."""

    def reduce(t: Tensor, axis: Axes = None, keepdims: bool = False) -> Tensor:
        axes = None if axis is None else tuple(axis) if isinstance(axis, Iterable) else (axis,)

        def reduced(x: Value) -> Value:
            y = x if axes == () else function(x, axes, keepdims)
            return y.cast(INT32 if counts and x.dtype == BOOL else x.dtype)

        return compute(name, reduced, t)

    return named(reduce, name, f"The {result} along `axis`, or of all elements.")


max = _reduction("max", "largest element", reductions.amax)
mean = _reduction("mean", "mean", reductions.mean)
min = _reduction("min", "smallest element", reductions.amin)
prod = _reduction("prod", "product", reductions.prod)
sum = _reduction("sum", "sum", reductions.sum_, counts=True)


def argmax(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Where the first largest element along `dim` is, as int32."""
    return compute("argmax", lambda x: reductions.argmax(x, dim, keepdim).cast(INT32), t)


def argmin(t: Tensor, dim: int = 0, keepdim: bool = False) -> Tensor:
    """Where the first smallest element along `dim` is, as int32."""
    return compute("argmin", lambda x: reductions.argmin(x, dim, keepdim).cast(INT32), t)
