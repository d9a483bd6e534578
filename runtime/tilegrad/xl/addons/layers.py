"""Ready layers."""

from __future__ import annotations

import math
from functools import partial

import numpy as np

from tilegrad.xl import dtypes, ops
from tilegrad.xl.addons.module import Module
from tilegrad.xl.errors import check
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor, constant
from tilegrad_compiler.core.dtypes import NDArray


def _small(*shape: int) -> NDArray:
    """Normal, with a deviation of 0.02, and within two of those."""
    x = np.random.standard_normal(shape)
    while (far := abs(x) > 2).any():
        x[far] = np.random.standard_normal(far.sum())
    return x * 0.02


class Linear(Module):
    """`x @ weight + bias`, with `weight` as [in, out]."""

    def __init__(
        self, out_features: int, bias: bool = True, replica_grouping: ReplicaGrouping | None = None
    ) -> None:
        super().__init__()
        self.out_features, self.bias, self.replica_grouping = out_features, bias, replica_grouping

    def build(self, x: Tensor) -> Tensor:
        add = partial(
            self.add_variable_input, dtype=x.dtype, replica_grouping=self.replica_grouping
        )
        y = x @ add("weight", partial(_small, x.shape[-1], self.out_features))
        return y + add("bias", partial(np.zeros, self.out_features)) if self.bias else y


class LayerNorm(Module):
    """Over the last axis, with a `weight` and a `bias`."""

    def build(self, x: Tensor, epsilon: float = 1e-5) -> Tensor:
        width = x.shape[-1]
        weight = self.add_variable_input("weight", partial(np.ones, width), x.dtype)
        bias = self.add_variable_input("bias", partial(np.zeros, width), x.dtype)
        return ops.layer_norm(x.reshape((-1, width)), weight, bias, epsilon).reshape(x.shape)


class Embedding(Module):
    """Each group of replicas holds a run of the rows. With several, other indices give zeros."""

    def __init__(
        self,
        dtype: dtypes.dtype,
        vocab_size: int,
        hidden_size: int,
        axis: int = 0,
        replica_grouping: ReplicaGrouping | None = None,
    ) -> None:
        super().__init__()
        check(axis in (0, 1), f"The vocabulary's axis is 0 or 1, not {axis}.")
        self.dtype, self.vocab_size, self.hidden_size = dtype, vocab_size, hidden_size
        self.axis, self.replica_grouping = axis, replica_grouping
        self.n_shards = replica_grouping.num_groups if replica_grouping else 1
        self.vocab_shard_size = self.get_vocab_shard_size(vocab_size, self.n_shards)
        self.offsets = self.get_offsets(vocab_size, self.n_shards)

    @staticmethod
    def get_vocab_shard_size(vocab_size: int, n_shards: int) -> int:
        """A group's rows, rounded up to a multiple of 16."""
        return math.ceil(vocab_size / n_shards / 16) * 16

    @classmethod
    def get_offsets(cls, vocab_size: int, n_shards: int) -> NDArray:
        """Each group's first row, which the caller takes from the indices."""
        return np.arange(n_shards) * cls.get_vocab_shard_size(vocab_size, n_shards)

    def build(self, indices: Tensor) -> Tensor:
        rows = self.vocab_shard_size
        shape = (self.hidden_size, rows) if self.axis else (rows, self.hidden_size)
        self.weight = weight = self.add_variable_input(
            "weight", partial(_small, *shape), self.dtype, replica_grouping=self.replica_grouping
        )
        if self.n_shards == 1:
            return ops.gather(weight, indices, self.axis)
        places = ops.cast(indices, dtypes.int32)
        is_here = ops.logical_and(ops.greater(places, -1), ops.greater(rows, places))
        found = ops.gather(weight, ops.where(is_here, places, constant(0)), self.axis)
        mask = is_here.reshape((1, *places.shape) if self.axis else (*places.shape, 1))
        return ops.where(mask, found, constant(0, self.dtype))
