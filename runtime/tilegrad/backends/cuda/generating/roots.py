"""Chooses the roots, which are computed once. Other values are computed where they are read."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import NamedTuple

from tilegrad.backends.cuda.generating.formulas import DRAWS, FUNCTIONS, MOVES, REDUCTIONS, data_of
from tilegrad_compiler.core.symbols import typical
from tilegrad_compiler.core.values import Array, Step, Value

_REPEATABLE, _DEEPEST, _MOST_OPERANDS = 12, 40, 24
_MOST_SIZES = 32
_WINDOWED = ("Winners", "Winnings")


class _Expression(NamedTuple):
    cost: int
    """In additions."""
    depth: int
    operands: frozenset[Value]


def sizes_among(steps: Mapping[Value, Step]) -> set[Value]:
    """The few numbers that follow from shapes alone. The host knows them too."""
    found = set[Value]()
    for y, step in steps.items():
        is_few = isinstance(y.size, int) and y.size <= _MOST_SIZES
        is_known = all(x in found or isinstance(x, Array) for x in data_of(step))
        if is_few and is_known and step.operator.name not in (*REDUCTIONS, "Store"):
            found.add(y)
    return found


def roots_among(
    steps: Mapping[Value, Step], needed: Collection[Value], sizes: Collection[Value]
) -> list[Value]:
    """In order. `needed` must be in memory."""
    reads = _reads_of(steps, needed)
    roots, expressions = [], dict[Value, _Expression]()
    for y, step in steps.items():
        if not (y in reads or y in needed):
            continue
        parts = [expressions.get(x) or _Expression(0, 0, frozenset([x])) for x in data_of(step)]
        expression = _Expression(
            _cost_of(step) + sum(x.cost for x in parts),
            1 + max((x.depth for x in parts), default=0),
            frozenset(x for part in parts for x in part.operands if not isinstance(x, Array)),
        )
        is_root = y in needed or step.operator.name in (*REDUCTIONS, "Winners")
        if is_root or (y not in sizes and _is_worth_keeping(y, expression, reads[y])):
            roots.append(y)
        else:
            expressions[y] = expression
    return roots


def _reads_of(steps: Mapping[Value, Step], needed: Collection[Value]) -> dict[Value, float]:
    """How often each element is read. A move passes on the reads of its result."""
    reads = defaultdict[Value, float](float)
    for y, step in reversed(list(steps.items())):
        is_once = y in needed or _cost_of(step)
        for x in set(data_of(step)) if y in needed or y in reads else ():
            is_whole = step.operator.name in ("Pad", "Concat", *REDUCTIONS)
            spread = 1 if is_whole else max(typical(y.size), 1) / max(typical(x.size), 1)
            taps = math.prod(step.attributes.get("kernel_shape", ()))
            reads[x] += (1 if is_once else reads[y]) * spread * taps
    return reads


def _cost_of(step: Step) -> int:
    name, (y,) = step.operator.name, step.outputs
    if name in MOVES or (name == "Cast" and data_of(step)[0].dtype.itemsize < y.dtype.itemsize):
        return 0
    return 2 * _REPEATABLE if name in _WINDOWED else 4 if name in (*FUNCTIONS, *DRAWS) else 1


def _is_worth_keeping(y: Value, expression: _Expression, reads: float) -> bool:
    if expression.depth > _DEEPEST or len(expression.operands) > _MOST_OPERANDS:
        return True
    if reads < 1.5 or not expression.cost:
        return False
    traffic = sum(typical(x.size) * x.dtype.itemsize for x in expression.operands)
    is_heavier = traffic > 1.5 * typical(y.size) * y.dtype.itemsize
    return is_heavier or expression.cost * max(reads / 4, 1) > _REPEATABLE
