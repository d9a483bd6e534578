"""A module's variables in remote buffers."""

from __future__ import annotations

import math
from collections.abc import Mapping

from tilegrad.xl import dtypes, ops
from tilegrad.xl.addons.graph import GraphWithNamedArgs
from tilegrad.xl.addons.tree import Tree
from tilegrad.xl.addons.variable_factory import NamedVariableFactories
from tilegrad.xl.graph import gir
from tilegrad.xl.remote import RemoteBuffer, replica_sharded_buffer
from tilegrad.xl.tensor import graph_input, graph_output


class NamedRemoteBuffers(Tree[RemoteBuffer]):
    """Remote buffers by dotted name."""


def named_variable_buffers(
    factories: NamedVariableFactories,
    entries: int = 1,
    shard_over_dict: Mapping[str, int] | bool | None = True,
) -> NamedRemoteBuffers:
    """A buffer for each factory, in as many shards as is given for its name.

    With True, that is one for each replica of its group, if they divide it. A sharded factory
    keeps its own count.
    """
    buffers = NamedRemoteBuffers()
    for name, factory in factories.to_dict().items():
        shape, count = factory.meta_shape or factory.shape, factory.replica_grouping.group_size
        if isinstance(shard_over_dict, Mapping):
            count = int(shard_over_dict.get(name, 1))
        elif not shard_over_dict:
            count = 1
        count = (
            factory.shard_over if factory.meta_shape else 1 if math.prod(shape) % count else count
        )
        buffers.insert(name, replica_sharded_buffer(shape, factory.dtype, None, count, entries))
    return buffers


def load_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> tuple[GraphWithNamedArgs, list[str]]:
    """A graph that takes a row and gives every buffer's value, and their sorted names."""
    names, tables = _with_entries(buffers, entries)
    with gir().create_empty_graph("load_remote") as graph:
        row = graph_input((), dtypes.int32, "row")
        for name, buffer in zip(names, tables, strict=True):
            graph_output(ops.remote_load(buffer, row, name))
    return GraphWithNamedArgs(graph), names


def store_remote_graph(
    buffers: NamedRemoteBuffers, entries: int = 1, use_io_tiles: bool = False
) -> GraphWithNamedArgs:
    """A graph to call as `.bind(tensors).call(row)`."""
    with gir().create_empty_graph("store_remote") as graph:
        result, row = GraphWithNamedArgs(graph), graph_input((), dtypes.int32, "row")
        for name, buffer in zip(*_with_entries(buffers, entries), strict=True):
            result.args.insert(
                name, t := graph_input(buffer.tensor_shape, buffer.tensor_dtype, name)
            )
            ops.remote_store(buffer, row, t)
    return result


def _with_entries(buffers: NamedRemoteBuffers, least: int) -> tuple[list[str], list[RemoteBuffer]]:
    for buffer in buffers.to_dict().values():
        buffer.entries = max(buffer.entries, least)
    return buffers.unpack()
