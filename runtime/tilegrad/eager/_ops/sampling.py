"""Random tensors. They follow PyTorch's distributions, and not its stream of numbers."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any, Unpack

from tilegrad.eager._core.computing import mode
from tilegrad.eager._core.context import Switch, tracing
from tilegrad.eager._core.dispatch import aten, in_place
from tilegrad.eager._core.generator import Generator, drawing_from
from tilegrad.eager._core.tensor import Tensor
from tilegrad.eager._core.types import Defaults, as_dtype
from tilegrad.eager._ops.creation import Keywords, created, like
from tilegrad.eager._ops.registry import Operand, function, integers, method, operator
from tilegrad_compiler.errors import UnsupportedError
from tilegrad_compiler.operators.table import require

Source = Generator | None


def _using(generator: Source) -> AbstractContextManager[None]:
    if generator and tracing.get():
        raise UnsupportedError("A Generator cannot be compiled. Use Options.randomSeed.")
    return Switch(drawing_from, generator or drawing_from.get())


def _draw_floats(name: str, size: Any, generator: Source, keywords: Keywords) -> Tensor:
    dtype = as_dtype(Defaults.float_type if (given := keywords.get("dtype")) is None else given)
    require(dtype.is_floating_point, f"{name} draws floats, not {dtype}. For integers use randint.")
    with _using(generator):
        return created(name, integers(size), **keywords)


@function()
def rand(
    *given: Any, size: Any = None, generator: Source = None, **keywords: Unpack[Keywords]
) -> Tensor:
    """Uniform numbers from 0 up to but without 1."""
    return _draw_floats("rand", given if size is None else size, generator, keywords)


@function()
def randn(
    *given: Any, size: Any = None, generator: Source = None, **keywords: Unpack[Keywords]
) -> Tensor:
    """Normal numbers with mean 0 and variance 1."""
    return _draw_floats("randn", given if size is None else size, generator, keywords)


@function()
def rand_like(input: Tensor, **keywords: Unpack[Keywords]) -> Tensor:
    """`rand` with the size and type of `input`."""
    return rand(input.shape, **like(input, keywords))


@function()
def randn_like(input: Tensor, **keywords: Unpack[Keywords]) -> Tensor:
    """`randn` with the size and type of `input`."""
    return randn(input.shape, **like(input, keywords))


@function()
def randint(
    low: int = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: Source = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """Integers from `low` up to but without `high`. `randint(high, size)` starts at zero."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    with _using(generator):
        return created("randint", low, high, integers([size]), **keywords)


@function()
def randperm(n: int, *, generator: Source = None, **keywords: Unpack[Keywords]) -> Tensor:
    """The numbers below `n` in a random order."""
    with _using(generator):
        return created("randperm", n, **keywords)


@function()
def normal(
    mean: Operand = 0.0,
    std: Operand = 1.0,
    size: Sequence[int] | None = None,
    *,
    generator: Source = None,
    **keywords: Unpack[Keywords],
) -> Tensor:
    """Normal numbers. As in PyTorch, the gradient of a sample is zero."""
    require(isinstance(std, Tensor) or std >= 0, f"normal expects std >= 0.0, but found {std}")
    with _using(generator):
        if size is None:
            return aten("normal", mean, std)
        return created("normal", mean, std, integers([size]), **keywords)


def _expect_chances(p: Any) -> None:
    expect = mode().expect if isinstance(p, Tensor) else require
    expect((p >= 0) & (p <= 1), "bernoulli expects probabilities between 0 and 1.")


@operator()
def bernoulli(input: Tensor, p: Operand | None = None, *, generator: Source = None) -> Tensor:
    """Ones with the probabilities `p`, or else `input`, and zeros otherwise."""
    _expect_chances(input if p is None else p)
    with _using(generator):
        return aten("copy", input, aten("bernoulli", input, p).detach())


@operator()
def multinomial(
    input: Tensor, num_samples: int, replacement: bool = False, *, generator: Source = None
) -> Tensor:
    """Draws indices for each row, with chances in proportion to its elements."""
    with _using(generator):
        return aten("multinomial", input, num_samples, replacement)


def _fill(name: str, x: Tensor, generator: Source, *args: Any) -> Tensor:
    with _using(generator):
        return in_place(lambda old: aten(name, old, *args).detach(), x)


@method()
def uniform_(self: Tensor, a: float = 0, b: float = 1, *, generator: Source = None) -> Tensor:
    """Fills this tensor with uniform numbers from `a` to `b`."""
    return _fill("uniform", self, generator, a, b)


@method()
def normal_(self: Tensor, mean: float = 0, std: float = 1, *, generator: Source = None) -> Tensor:
    """Fills this tensor with normal numbers."""
    return _fill("normal_", self, generator, mean, std)


@method()
def bernoulli_(self: Tensor, p: Operand = 0.5, *, generator: Source = None) -> Tensor:
    """Fills this tensor with ones at the probability `p`, and zeros otherwise."""
    _expect_chances(p)
    return _fill("bernoulli", self, generator, p)


@method()
def exponential_(self: Tensor, lambd: float = 1, *, generator: Source = None) -> Tensor:
    """Fills this tensor with exponential numbers whose mean is `1 / lambd`."""
    return _fill("exponential", self, generator, lambd)
