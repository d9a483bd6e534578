"""Tables in streaming memory."""

from __future__ import annotations

import math
from collections.abc import Iterable

from tilegrad.xl import dtypes
from tilegrad.xl.errors import check
from tilegrad.xl.graph import gir
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import TensorSpec


class RemoteBuffer:
    """Each replica has `entries` rows of its own. They start as zeros, and last from run to run."""

    def __init__(
        self, tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
    ) -> None:
        check(entries >= 1, f"A remote buffer needs at least one entry, not {entries}.")
        spec, self._ir = TensorSpec(tensor_shape, tensor_dtype), gir()
        self.tensor_shape, self.tensor_dtype, self.entries = spec.shape, spec.dtype, int(entries)
        self.meta_shape: tuple[int, ...] = ()
        self._name = self._ir.main_graph._names.claim("remote_buffer")

    def __repr__(self) -> str:
        return f"RemoteBuffer({self._name}: {self.entries} of {self._spec})"

    @property
    def _spec(self) -> TensorSpec:
        return TensorSpec(self.tensor_shape, self.tensor_dtype, self.meta_shape)

    def _check_row(self, offset: int) -> None:
        check(self._ir is gir(), f"{self} belongs to another Ir.")
        check(0 <= offset < self.entries, f"{self} has no row {offset}.")


def remote_buffer(
    tensor_shape: Iterable[int], tensor_dtype: dtypes.dtype, entries: int = 1
) -> RemoteBuffer:
    """A table that any graph reaches with `ops.remote_load` and `ops.remote_store`."""
    return RemoteBuffer(tensor_shape, tensor_dtype, entries)


def replica_sharded_buffer(
    shape: Iterable[int],
    dtype: dtypes.dtype,
    replica_grouping: ReplicaGrouping | None = None,
    shard_over: int | None = None,
    entries: int = 1,
) -> RemoteBuffer:
    """A table whose rows are shards of tensors in this shape."""
    count = shard_over or (replica_grouping or gir().replica_grouping()).group_size
    spec = shard_spec(TensorSpec(shape, dtype), count)
    buffer = RemoteBuffer(spec.shape, dtype, entries)
    buffer.meta_shape = spec.meta_shape
    return buffer


def shard_spec(whole: TensorSpec, count: int) -> TensorSpec:
    size, rest = divmod(math.prod(whole.shape), count)
    check(not rest, f"{whole} does not divide into {count} equal shards.")
    return TensorSpec((size,), whole.dtype, whole.shape) if count > 1 else whole
