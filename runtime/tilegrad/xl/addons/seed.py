"""A seed that moves on by itself."""

from __future__ import annotations

from tilegrad.xl import dtypes, ops
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor
from tilegrad.xl.utils import create_seeds
from tilegrad.xl.variables import variable


def seed_variable(
    seed: int, replica_grouping: ReplicaGrouping | None = None
) -> tuple[Tensor, Tensor]:
    """The variable, and a seed that differs in each execution and between groups of replicas."""
    seeds = create_seeds(seed, replicas=replica_grouping.num_groups if replica_grouping else 1)
    state = variable(seeds, dtypes.uint32, "random_seed", replica_grouping=replica_grouping)
    following, drawn = ops.split_random_seed(state)
    ops.var_updates.copy_var_update_(state, following)
    return state, drawn
