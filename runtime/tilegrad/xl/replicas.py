"""Groups of replicas, and how a variable is spread over them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tilegrad_compiler.core.dtypes import NDArray


@dataclass(frozen=True)
class ReplicaGrouping:
    """Groups of `group_size` replicas that are `stride` apart. `Ir.replica_grouping` makes one."""

    stride: int
    group_size: int
    num_groups: int

    @property
    def assignment(self) -> list[int]:
        """The group of each replica."""
        span = self.stride * self.group_size
        replicas = range(self.num_groups * self.group_size)
        return [replica // span * self.stride + replica % self.stride for replica in replicas]

    def _members(self, replica: int) -> list[int]:
        """Of that replica's group."""
        assignment = self.assignment
        return [r for r, group in enumerate(assignment) if group == assignment[replica]]


class Spread(NamedTuple):
    """Each group has a value of its own, which its replicas hold in `shards` flat parts."""

    grouping: ReplicaGrouping | None = None
    shards: int = 1

    @property
    def groups(self) -> int:
        return self.grouping.num_groups if self.grouping else 1

    def part_of(self, replica: int) -> int:
        """Its row, where the host's value has one for each shard of each group."""
        if not (grouping := self.grouping):
            return 0
        place = grouping._members(replica).index(replica)
        return grouping.assignment[replica] * self.shards + place % self.shards

    def deal(self, host: NDArray, replicas: Sequence[NDArray]) -> None:
        parts = host.reshape(self.groups * self.shards, *replicas[0].shape)
        for replica, array in enumerate(replicas):
            array[...] = parts[self.part_of(replica)]

    def collect(self, replicas: Sequence[NDArray], shape: Sequence[int]) -> NDArray:
        """Takes each part from the first replica that has it."""
        parts = list(map(self.part_of, range(len(replicas))))
        return np.stack([replicas[parts.index(i)] for i in range(max(parts) + 1)]).reshape(shape)
