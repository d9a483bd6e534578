"""Recipes for variables, which let one graph serve many sets of weights."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from itertools import chain, count
from typing import Any

import numpy as np

from tilegrad.xl import dtypes, ops
from tilegrad.xl.addons.named_replica_grouping import NamedReplicaGrouping
from tilegrad.xl.addons.named_tensors import NamedTensors
from tilegrad.xl.addons.tree import Tree
from tilegrad.xl.errors import check
from tilegrad.xl.graph import gir
from tilegrad.xl.remote import RemoteBuffer, shard_spec
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor, TensorSpec, graph_input
from tilegrad.xl.variables import remote_variable, replica_sharded_variable
from tilegrad_compiler.errors import InvalidTypeError, InvalidValueError

Samples = Callable[[], Any] | Iterable[Any]


class VariableFactory:
    """Each group of each variable takes the next sample. The first sample gives the shape."""

    def __init__(
        self,
        data_iter: Samples,
        dtype: dtypes.dtype | None = None,
        name: str | None = None,
        by_ref: bool = False,
        replica_grouping: ReplicaGrouping | None = None,
        shard_over: int = 1,
    ) -> None:
        self.name, self.by_ref, self.shard_over = name, by_ref, int(shard_over)
        self._grouping = replica_grouping
        if callable(data_iter):
            dtypes.host_data(data_iter(), dtype)  # as popxl-addons does, so seeded weights agree
            self._samples: Iterable[Any] = (data_iter() for _ in count())
        elif isinstance(data_iter, Iterable) and not hasattr(data_iter, "shape"):
            self._samples = iter(data_iter)
        else:
            raise InvalidTypeError(
                f"The data of '{name}' must be a function without arguments or an iterable of "
                f"arrays, not {type(data_iter).__name__}. For one array, pass `lambda: array`."
            )
        first = dtypes.host_data(self._next(), dtype)
        self._samples = chain([first], self._samples)
        self._whole = TensorSpec(first.shape, first.dtype)
        spec = shard_spec(self._whole, self.shard_over)
        self.shape, self.dtype, self.meta_shape = spec.shape, spec.dtype, spec.meta_shape

    @property
    def replica_grouping(self) -> ReplicaGrouping:
        """The replicas that have the same value. By default they all do."""
        return self._grouping or gir().replica_grouping()

    def create_input(self, name: str | None = None) -> Tensor:
        """Appends an input for such a variable to the current graph."""
        return graph_input(self.shape, self.dtype, name or self.name, self.by_ref, self.meta_shape)

    def create_tensor(self, name: str | None = None) -> Tensor:
        """A new variable, which starts as the next sample."""
        return replica_sharded_variable(
            self._data(),
            self.dtype,
            name or self.name,
            replica_grouping=self._grouping,
            shard_over=self.shard_over,
        )

    def create_remote_tensor(
        self, buffer: RemoteBuffer, entry: int, name: str | None = None
    ) -> Tensor:
        """`create_tensor`, in a row of a buffer."""
        return remote_variable(
            self._data(),
            buffer,
            entry,
            self.dtype,
            name or self.name,
            replica_grouping=self._grouping,
        )

    def _data(self) -> Any:
        count, shape = self.replica_grouping.num_groups, self._whole.shape
        samples = [dtypes.host_data(self._next(), self.dtype) for _ in range(count)]
        for x in samples:
            check(
                x.shape == shape,
                f"A sample for '{self.name}' has the shape {x.shape}, not {shape}.",
            )
        return np.stack(samples) if count > 1 else samples[0]

    def _next(self) -> Any:
        for sample in self._samples:
            return sample
        raise InvalidValueError(f"The data for '{self.name}' has run out of samples.")


class NamedVariableFactories(Tree[VariableFactory]):
    """The recipes for a module's variables, by dotted name."""

    @property
    def replica_groupings(self) -> NamedReplicaGrouping:
        """That of each factory."""
        flat = self.to_dict()
        return NamedReplicaGrouping.pack(flat, [f.replica_grouping for f in flat.values()])

    def init(self, prefix: str | None = None) -> NamedTensors:
        """New variables, created in alphabetical order."""
        return self._each(prefix, lambda _, factory, name: factory.create_tensor(name))

    def init_remote(
        self, buffers: Tree[RemoteBuffer], entry: int = 0, prefix: str | None = None
    ) -> NamedTensors:
        """`init`, with each variable in this row of the buffer of its name."""
        return self._each(
            prefix, lambda k, f, name: f.create_remote_tensor(buffers[k], entry, name)
        )

    def init_zero(self) -> NamedTensors:
        """In the place of variables, tensors that are zeros at each execution."""

        def zeros(key: str, factory: VariableFactory, name: str) -> Tensor:
            t = ops.init(factory.shape, factory.dtype, name)
            t.spec, t.meta_shape = (
                TensorSpec(t.shape, t.dtype, factory.meta_shape),
                factory.meta_shape,
            )
            return t

        return self._each(None, zeros)

    def _each(
        self, prefix: str | None, make: Callable[[str, VariableFactory, str], Tensor]
    ) -> NamedTensors:
        keys, factories = self.unpack()
        names = [f"{prefix}.{key}" if prefix else key for key in keys]
        return NamedTensors.pack(keys, map(make, keys, factories, names))
