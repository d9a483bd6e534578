"""Shapes, whose dimensions are integers or symbols."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from itertools import zip_longest
from typing import TypeAlias

from tilegrad_compiler.errors import Error, OutOfRangeError


@dataclass(frozen=True)
class Symbol:
    """A size known only at run time: `factor` times the product of the named sizes."""

    names: tuple[str, ...]
    factor: int = 1

    @staticmethod
    def parse(text: str) -> Dim:
        return numel(int(term) if term.isdigit() else Symbol((term,)) for term in text.split("*"))

    def __repr__(self) -> str:
        return "*".join(self.names if self.factor == 1 else (str(self.factor), *self.names))

    def __mul__(self, other: Dim) -> Dim:
        names, factor = _terms(other)
        return _dim(self.names + names, self.factor * factor)

    __rmul__ = __mul__

    def __floordiv__(self, other: Dim) -> Dim:
        names, factor = _terms(other)
        if self.factor % factor or Counter(names) - Counter(self.names):
            raise Error(f"The size {self} is not known to be a multiple of {other}.")
        return _dim((Counter(self.names) - Counter(names)).elements(), self.factor // factor)

    def __rfloordiv__(self, other: int) -> Dim:
        raise Error(f"The size {other} is not known to be a multiple of {self}.")


Dim: TypeAlias = int | Symbol
Shape: TypeAlias = tuple[Dim, ...]


def _terms(dim: Dim) -> tuple[tuple[str, ...], int]:
    return (dim.names, dim.factor) if isinstance(dim, Symbol) else ((), dim)


def _dim(names: Iterable[str], factor: int) -> Dim:
    ordered = tuple(sorted(names))
    return Symbol(ordered, factor) if ordered and factor else factor


def numel(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def fixed(dim: Dim) -> int:
    """For rules that need a number."""
    if isinstance(dim, Symbol):
        raise Error(f"This operator needs a fixed size where it got the symbol {dim}.")
    return dim


def fixed_shape(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(fixed, shape))


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with `dims` in the place of one axis."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    result: list[Dim] = []
    for dims in zip_longest(*map(reversed, shapes), fillvalue=1):
        sizes = set(dims) - {1}
        if len(sizes) > 1:
            raise Error(f"The shapes {' and '.join(map(str, shapes))} cannot be broadcast.")
        result.append(sizes.pop() if sizes else 1)
    return tuple(reversed(result))


def axis_of(dim: int, rank: int) -> int:
    """Counts a dimension from the front. As in PyTorch, a scalar accepts 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise OutOfRangeError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim})"
        )
    return dim % rank
