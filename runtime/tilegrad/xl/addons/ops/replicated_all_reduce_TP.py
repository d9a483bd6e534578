"""The two ends of a tensor-parallel layer, which each sum over the replicas in one pass only."""

from __future__ import annotations

from tilegrad.xl.errors import check
from tilegrad.xl.ops import collectives
from tilegrad.xl.ops.collectives import replicated_all_reduce
from tilegrad.xl.replicas import ReplicaGrouping
from tilegrad.xl.tensor import Tensor

__all__ = [
    "replicated_all_reduce",
    "replicated_all_reduce_identical_grad_inputs",
    "replicated_all_reduce_identical_inputs",
]


def replicated_all_reduce_identical_inputs(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """`t` itself, which the group agrees on. Its gradient is reduced over the group."""
    return _in_one_pass(t, op, group, "backward")


def replicated_all_reduce_identical_grad_inputs(
    t: Tensor, op: str = "add", group: ReplicaGrouping | None = None
) -> Tensor:
    """The group's reduction. Its gradient, which the group agrees on, passes unchanged."""
    return _in_one_pass(t, op, group, "forward")


def _in_one_pass(t: Tensor, op: str, group: ReplicaGrouping | None, name: str) -> Tensor:
    check(op in ("add", "mean"), f'op should be "add" or "mean", not {op!r}.')
    return collectives._all_reduce(t, op, group, None, (name,))
