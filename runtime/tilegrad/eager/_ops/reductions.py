"""Operators that combine or order the elements along dimensions."""

from __future__ import annotations

from typing import Any

from tilegrad.eager._core.dispatch import aten, aten_all
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._core.types import numpy_type
from tilegrad.eager._ops.registry import Dims, Picked, operator
from tilegrad_compiler.errors import UnsupportedError


@operator()
def sum(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The sum along `dim`, or of everything. Integers and booleans add up as int64."""
    return aten("sum", input, dim, keepdim, numpy_type(dtype))


@operator()
def mean(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The mean along `dim`, or of everything."""
    return aten("mean", input, dim, keepdim, numpy_type(dtype))


@operator()
def prod(input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: Any = None) -> Tensor:
    """The product along `dim`, or of everything."""
    return aten("prod", input, dim, keepdim, numpy_type(dtype))


@operator()
def amax(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The largest elements along `dim`. Ties share the gradient."""
    return aten("amax", input, dim, keepdim)


@operator()
def amin(input: Tensor, dim: Dims = (), keepdim: bool = False) -> Tensor:
    """The smallest elements along `dim`. Ties share the gradient."""
    return aten("amin", input, dim, keepdim)


@operator()
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Where the first largest element is, along `dim` or in the flattened tensor."""
    return aten("argmax", input, dim, keepdim)


@operator()
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """Where the first smallest element is, along `dim` or in the flattened tensor."""
    return aten("argmin", input, dim, keepdim)


@operator()
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether some element is nonzero, along `dim` or anywhere."""
    return aten("any", input, dim, keepdim)


@operator()
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether every element is nonzero, along `dim` or everywhere."""
    return aten("all", input, dim, keepdim)


@operator()
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements are nonzero, along `dim` or in all."""
    return sum(input.ne(0), dim)


@operator()
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input), dim))`, without overflow."""
    return aten("logsumexp", input, dim, keepdim)


def _extreme(name: str, x: Tensor, dim: Any, keepdim: bool) -> Tensor | Picked:
    if isinstance(dim, Tensor):
        return aten(f"{name}imum", x, dim)
    if dim is None:
        return aten(f"{name}.default", x)
    return Picked(*aten_all(f"{name}.dim", x, dim, keepdim))


@operator()
def max(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The largest element, the largest along `dim` with their indices, or the larger of two."""
    return _extreme("max", input, dim if other is None else other, keepdim)


@operator()
def min(input: Tensor, dim: Any = None, keepdim: bool = False, *, other: Any = None) -> Any:
    """The smallest element, the smallest along `dim` with their indices, or the smaller of two."""
    return _extreme("min", input, dim if other is None else other, keepdim)


def _spread(
    name: str, x: Tensor, dim: Any, unbiased: bool, keepdim: bool, correction: float | None
) -> Tensor:
    if isinstance(dim, bool):  # `x.var(False)`
        dim, unbiased = None, dim
    correction = int(unbiased) if correction is None else correction
    return aten(f"{name}.correction", x, dim, correction, keepdim)


@operator()
def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance, which divides by the count less `correction`. That is 1 if `unbiased`."""
    return _spread("var", input, dim, unbiased, keepdim, correction)


@operator()
def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _spread("std", input, dim, unbiased, keepdim, correction)


@operator()
def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    """The `p`-norm of the elements along `dim`, or of all, taken as one vector."""
    if isinstance(p, str) and p != "fro":
        raise UnsupportedError(f"norm takes a number or 'fro' for p, and not {p!r}.")
    order = 2 if p is None or p == "fro" else p
    return aten("linalg_vector_norm", input, order, dim, keepdim, numpy_type(dtype))


@operator()
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """The `p`-norm of `input - other`."""
    return norm(input - other, p)


@operator(inplace=True)
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """Scales down each slice along `dim` whose `p`-norm is above `maxnorm`."""
    return aten("renorm", input, p, dim, maxnorm)


@operator()
def softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """`exp(input)`, scaled to add up to 1 along `dim`."""
    return aten("_softmax", input.to(dtype=dtype), dim)


@operator()
def log_softmax(input: Tensor, dim: int, dtype: Any = None) -> Tensor:
    """The logarithm of `softmax`, without overflow."""
    return aten("_log_softmax", input.to(dtype=dtype), dim)


@operator(inplace=True)
def cumsum(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running sum along `dim`."""
    return aten("cumsum", input, dim, numpy_type(dtype))


@operator(inplace=True)
def cumprod(input: Tensor, dim: int, *, dtype: Any = None) -> Tensor:
    """The running product along `dim`."""
    return aten("cumprod", input, dim, numpy_type(dtype))


@operator()
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """The running `logsumexp` along `dim`."""
    return aten("logcumsumexp", input, dim)


@operator()
def cummax(input: Tensor, dim: int) -> Picked:
    """The running maximum along `dim`, and where each was found."""
    return Picked(*aten_all("cummax", input, dim))


@operator()
def cummin(input: Tensor, dim: int) -> Picked:
    """The running minimum along `dim`, and where each was found."""
    return Picked(*aten_all("cummin", input, dim))


@operator()
def sort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Picked:
    """The elements in order along `dim`, and where they were. Always stable."""
    return Picked(*aten_all("sort", input, dim, descending))


@operator()
def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The indices that `sort` gives."""
    return sort(input, dim, descending).indices


@operator()
def topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Picked:
    """The `k` largest or smallest elements along `dim`, in order, and their indices."""
    return Picked(*aten_all("topk", input, int(k), dim, largest))


@operator()
def kthvalue(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Picked:
    """The `k`th smallest element along `dim`, counting from 1, and its index."""
    return Picked(*aten_all("kthvalue", input, int(k), dim, keepdim))


@operator()
def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle element, or the lower of two. Along `dim`, with its index."""
    if dim is None:
        return aten("median.default", input)
    return Picked(*aten_all("median.dim", input, dim, keepdim))


@operator()
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Picked:
    """The most frequent element along `dim`, and an index of it."""
    return Picked(*aten_all("mode", input, dim, keepdim))
