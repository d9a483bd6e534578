"""Operations across replicas."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce

from tilegrad.xl.errors import check
from tilegrad.xl.graph import gcg, gir
from tilegrad.xl.ir import ReplicaGrouping
from tilegrad.xl.nodes import AllReduce, record
from tilegrad.xl.tensor import Tensor, require_current
from tilegrad_compiler.core.dtypes import BOOL, widened
from tilegrad_compiler.core.values import Value, op

Reduction = Callable[[Sequence[Value]], Value]


def _widely(reduction: Reduction) -> Reduction:
    return lambda xs: reduction([x.cast(widened(x.dtype)) for x in xs]).cast(xs[0].dtype)


def _logically(connect: Callable[[Value, Value], Value]) -> Reduction:
    return lambda xs: reduce(connect, [x.cast(BOOL) for x in xs]).cast(xs[0].dtype)


REDUCTIONS: dict[str, Reduction] = {
    "add": _widely(lambda xs: reduce(op.Add, xs)),
    "mean": _widely(lambda xs: reduce(op.Add, xs) / len(xs)),
    "mul": _widely(lambda xs: reduce(op.Mul, xs)),
    "min": lambda xs: reduce(op.Min, xs),
    "max": lambda xs: reduce(op.Max, xs),
    "logical_and": _logically(op.And),
    "logical_or": _logically(op.Or),
    "square_add": _widely(lambda xs: reduce(op.Add, [x * x for x in xs])),
}


def replicated_all_reduce(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """Every replica receives the reduction over its group, which by default is all of them."""
    return _all_reduce(t, op, group, None)


def replicated_all_reduce_(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """`replicated_all_reduce`, written into `t`."""
    return _all_reduce(t, op, group, t)


def _all_reduce(
    t: Tensor, reduction: str, group: ReplicaGrouping | None, updates: Tensor | None
) -> Tensor:
    require_current(t)
    check(reduction in REDUCTIONS, f"op should be one of {list(REDUCTIONS)}, not {reduction!r}.")
    replicas = gir().replication_factor
    check(not group or len(group.assignment) == replicas, f"{group} is not of {replicas} replicas.")
    y = Tensor(gcg(), t.spec, "replicated_all_reduce_out", updates)
    record(AllReduce(f"replicated_all_reduce[{reduction}]", [t], [y], reduction, group))
    return y
