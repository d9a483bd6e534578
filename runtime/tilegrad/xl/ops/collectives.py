"""Operations across replicas."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import reduce

from tilegrad.xl.errors import check
from tilegrad.xl.graph import gcg, gir
from tilegrad.xl.nodes import AllGather, AllReduce, Shard, record
from tilegrad.xl.remote import shard_spec
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor, TensorSpec, require_current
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
    t: Tensor,
    reduction: str,
    group: ReplicaGrouping | None,
    updates: Tensor | None,
    passes: tuple[str, ...] = AllReduce.passes,
) -> Tensor:
    _checked(t, group, reduction)
    y = Tensor(gcg(), t.spec, "replicated_all_reduce_out", updates)
    record(AllReduce(f"replicated_all_reduce[{reduction}]", [t], [y], reduction, group, passes))
    return y


def replicated_all_gather(
    t: Tensor, axis: int = 0, group: ReplicaGrouping | None = None, output_shape: str = "auto"
) -> Tensor:
    """Joins a group's tensors: in their `meta_shape`, by `"concat"`, or on a `"new_axis"`."""
    group, ways = _checked(t, group), ("auto", "concat", "meta_shape", "new_axis")
    check(output_shape in ways, f"output_shape should be one of {ways}, not {output_shape!r}.")
    if output_shape == "meta_shape" or (output_shape == "auto" and t.meta_shape):
        check(
            t.meta_shape and math.prod(t.meta_shape) == t.nelms * group.group_size,
            f"{t} is not one of {group.group_size} shards of {t.meta_shape}.",
        )
        return _gathered(t, group, t.meta_shape)
    rows = _gathered(t, group, (group.group_size, *t.shape))
    rank = t.rank + (output_shape == "new_axis" or not t.rank)
    check(-rank <= axis < rank, f"{t} cannot be joined along axis {axis}.")
    axis %= rank
    rows = rows.transpose([*range(1, axis + 1), 0, *range(axis + 1, rows.rank)]) if axis else rows
    if rank > t.rank:
        return rows
    return rows.reshape([n * group.group_size if i == axis else n for i, n in enumerate(t.shape)])


def replica_sharded_slice(t: Tensor, group: ReplicaGrouping | None = None) -> Tensor:
    """This replica's flat part of `t`."""
    return _shard(t, None, group)


def replicated_reduce_scatter(
    t: Tensor,
    op: str = "add",
    group: ReplicaGrouping | None = None,
    configure_output_for_replicated_tensor_sharding: bool = False,
) -> Tensor:
    """This replica's flat part of the group's reduction."""
    y = _shard(t, op, group)
    if not configure_output_for_replicated_tensor_sharding:
        y.spec, y.meta_shape = TensorSpec(y.shape, y.dtype), ()
    return y


def _gathered(t: Tensor, group: ReplicaGrouping, shape: Sequence[int]) -> Tensor:
    y = Tensor(gcg(), TensorSpec(shape, t.dtype), "replicated_all_gather_out")
    record(AllGather("replicated_all_gather", [t], [y], group))
    return y


def _shard(t: Tensor, reduction: str | None, group: ReplicaGrouping | None) -> Tensor:
    group = _checked(t, group, reduction or "add")
    name = "replicated_reduce_scatter" if reduction else "replica_sharded_slice"
    y = Tensor(gcg(), shard_spec(t.spec, group.group_size), f"{name}_out")
    record(Shard(name, [t], [y], reduction, group))
    return y


def _checked(t: Tensor, group: ReplicaGrouping | None, reduction: str = "add") -> ReplicaGrouping:
    require_current(t)
    check(reduction in REDUCTIONS, f"op should be one of {list(REDUCTIONS)}, not {reduction!r}.")
    replicas = gir().replication_factor
    check(not group or len(group.assignment) == replicas, f"{group} is not of {replicas} replicas.")
    return group or gir().replica_grouping()
