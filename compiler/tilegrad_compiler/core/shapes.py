"""Shapes, whose dimensions are integers or symbols."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from itertools import pairwise, zip_longest
from typing import Any, TypeAlias

from tilegrad_compiler.core.symbols import Dim, Symbol, decide, example, known, settled
from tilegrad_compiler.errors import Error, OutOfRangeError

__all__ = ["Dim", "Symbol"]

Shape: TypeAlias = tuple[Dim, ...]


def numel(shape: Iterable[Dim]) -> Dim:
    return math.prod(shape)


def fixed(dim: Dim) -> int:
    """For rules that need a number. The program then serves that size alone."""
    return operator.index(dim)


def fixed_shape(shape: Iterable[Dim]) -> tuple[int, ...]:
    return tuple(map(fixed, shape))


def equal(a: Dim, b: Dim) -> bool:
    """For a choice that would be wrong if the answer changed. Either answer is assumed."""
    return decide(a - b, "==")


def agree(a: Dim | Sequence[Dim], b: Dim | Sequence[Dim]) -> bool:
    """For sizes or shapes that must be equal. Only that they are is assumed."""
    if not (isinstance(a, Sequence) and isinstance(b, Sequence)):
        return a == b or _can_agree(a, b)
    return len(a) == len(b) and all(map(agree, a, b))


def _can_agree(a: Any, b: Any) -> bool:
    difference = settled(a - b)
    if not isinstance(difference, Symbol) or (answer := known(difference, "==")) is not None:
        return isinstance(difference, Symbol) and bool(answer)
    return difference.assumptions is not None and not example(difference) and equal(a, b)


def may_be_ordered(*dims: Dim) -> bool:
    """For a shape rule whose caller has seen to the order: False only if one surely goes down."""
    return all(known(b - a, ">=") is not False for a, b in pairwise(dims))


def has_symbols(setting: Any) -> bool:
    """For a size, a shape or any attribute."""
    if isinstance(setting, (tuple, list)):
        return any(isinstance(x, Symbol) for x in setting)
    return isinstance(setting, Symbol)


def with_symbols(convert: Callable[[Symbol], Dim], setting: Any) -> Any:
    if isinstance(setting, (tuple, list)) and has_symbols(setting):
        return tuple(convert(x) if isinstance(x, Symbol) else x for x in setting)
    return convert(setting) if isinstance(setting, Symbol) else setting


def replaced(shape: Shape, axis: int, *dims: Dim) -> Shape:
    """`shape` with `dims` in the place of one axis."""
    return (*shape[:axis], *dims, *shape[axis + 1 :])


def broadcast(*shapes: Shape) -> Shape:
    def common(a: Dim, b: Dim) -> Dim:
        if a == b or b == 1:
            return a
        if a == 1:
            return b
        if agree(a, b):
            return a if isinstance(b, Symbol) else b
        if agree(a, 1) or agree(b, 1):
            return common(a, b)
        raise Error(f"The shapes {' and '.join(map(str, shapes))} cannot be broadcast.")

    columns = zip_longest(*map(reversed, shapes), fillvalue=1)
    return tuple(reduce(common, dims) for dims in columns)[::-1]


def axis_of(dim: int, rank: int) -> int:
    """Counts a dimension from the front. As in PyTorch, a scalar accepts 0 and -1."""
    rank = max(rank, 1)
    if not -rank <= dim < rank:
        raise OutOfRangeError(
            f"Dimension out of range (expected to be in range of [{-rank}, {rank - 1}], "
            f"but got {dim})"
        )
    return dim % rank
