"""Replicated tensor sharding: each replica keeps and updates one part of a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable

from tilegrad.xl.addons.graph import GraphWithNamedArgs
from tilegrad.xl.addons.named_replica_grouping import NamedReplicaGrouping
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.graph import gir
from tilegrad.xl.ops import collectives
from tilegrad.xl.remote import shard_spec
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor, TensorSpec, graph_input, graph_output


def replica_sharded_spec(t: Tensor, shard_over: ReplicaGrouping) -> TensorSpec:
    """That of a shard, unless `t` is one already or the group does not divide it."""
    count = shard_over.group_size
    return t.spec if t.meta_shape or t.nelms % count else shard_spec(t.spec, count)


def reduce_replica_sharded_graph(
    tensors: NamedTensors,
    op: str = "add",
    use_io_tiles: bool = False,
    shard_groups: NamedReplicaGrouping | None = None,
    replica_group: ReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """Reduces each tensor over `replica_group`, and keeps a shard where its group divides it."""
    whole = replica_group or gir().replica_grouping()
    groups = shard_groups.to_dict() if shard_groups else {}

    def reduce(name: str, t: Tensor) -> Tensor:
        group = groups.get(name, whole)
        is_cut = replica_sharded_spec(t, group).meta_shape != t.meta_shape
        if is_cut and group == whole:
            return collectives.replicated_reduce_scatter(t, op, group, True)
        total = collectives.replicated_all_reduce(t, op, whole)
        return collectives.replica_sharded_slice(total, group) if is_cut else total

    return _graph_of("reduce_replica_sharded", tensors, reduce)


def all_gather_replica_sharded_graph(
    tensors: NamedTensors,
    use_io_tiles: bool = False,
    replica_groups: NamedReplicaGrouping | None = None,
) -> tuple[GraphWithNamedArgs, list[str]]:
    """Joins each tensor's shards, and passes the others through."""
    groups = replica_groups.to_dict() if replica_groups else {}

    def gather(name: str, t: Tensor) -> Tensor:
        if not t.meta_shape:
            return t
        stride = groups[name].stride if name in groups else 1
        group = gir().replica_grouping(stride, math.prod(t.meta_shape) // t.nelms)
        return collectives.replicated_all_gather(t, group=group)

    return _graph_of("all_gather_replica_sharded", tensors, gather)


def _graph_of(
    label: str, tensors: NamedTensors, function: Callable[[str, Tensor], Tensor]
) -> tuple[GraphWithNamedArgs, list[str]]:
    names, leaves = tensors.unpack()
    with gir().create_empty_graph(label) as graph:
        result = GraphWithNamedArgs(graph)
        for name, t in zip(names, leaves, strict=True):
            result.args.insert(name, x := graph_input(t.shape, t.dtype, name, False, t.meta_shape))
            graph_output(function(name, x))
    return result, names
