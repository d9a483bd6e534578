"""Makes variables: on the chip or remote, whole or in shards."""

from __future__ import annotations

import math
from typing import Any

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check
from tilegrad.xl.graph import gcg, gir
from tilegrad.xl.remote import RemoteBuffer, shard_spec
from tilegrad.xl.replicas import ReplicaGrouping, Spread
from tilegrad.xl.tensor import TensorSpec, Variable


def variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    *,
    replica_grouping: ReplicaGrouping | None = None,
) -> Variable:
    """A tensor of the main graph that starts as `data`, and keeps its value from run to run.

    With several groups of replicas, `data` has a row for each.
    """
    return replica_sharded_variable(
        data, dtype, name, replica_grouping=replica_grouping, shard_over=1
    )


def replica_sharded_variable(
    data: Any,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    *,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
) -> Variable:
    """Each replica holds one of `shard_over` flat parts. By default there is one for each."""
    graph, grouping = gcg(), replica_grouping or gir().replica_grouping()
    check(
        graph is graph.ir.main_graph,
        f"You cannot initialise a variable tensor within a graph ({graph.name}). "
        "Create it in the main graph, and pass it in as an input.",
    )
    host, groups = dtypes.host_data(data, dtype), grouping.num_groups
    check(
        groups == 1 or host.shape[:1] == (groups,),
        f"The data needs a row for each of {groups} groups of replicas, but is {host.shape}.",
    )
    shards = shard_over or grouping.group_size
    check(grouping.group_size % shards == 0, f"{shards} shards do not divide {grouping}.")
    spec = shard_spec(TensorSpec(host.shape[groups > 1 :], host.dtype), shards)
    graph.ir._variables.append(result := Variable(host, name or "t", spec))
    if groups * shards > 1:
        result._spread = Spread(grouping, shards)
    return result


def remote_variable(
    data: Any,
    remote_buffer: RemoteBuffer,
    offset: int = 0,
    dtype: dtypes.dtype | None = None,
    name: str | None = None,
    *,
    replica_grouping: ReplicaGrouping | None = None,
) -> Variable:
    """A variable that lives in a row of a buffer, in shards if the rows are that much smaller."""
    buffer, groups = remote_buffer, replica_grouping.num_groups if replica_grouping else 1
    buffer._check_row(offset)
    taken = [t for t in gir()._variables if t._home == (buffer, offset)]
    check(not taken, f"Row {offset} of {buffer} already holds {taken}.")
    host = dtypes.host_data(data, dtype or buffer.tensor_dtype)
    shards = max(host.size // groups // max(math.prod(buffer.tensor_shape), 1), 1)
    whole = TensorSpec(host.shape[groups > 1 :], host.dtype)
    check(shard_spec(whole, shards) == buffer._spec, f"{whole} does not match {buffer}.")
    result = replica_sharded_variable(
        host, whole.dtype, name, replica_grouping=replica_grouping, shard_over=shards
    )
    result._home, buffer.meta_shape = (buffer, offset), result.meta_shape
    return result


remote_replica_sharded_variable = remote_variable
