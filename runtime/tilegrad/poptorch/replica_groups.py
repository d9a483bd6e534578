"""Weights that differ between replicas: each group of replicas has one slice of them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from operator import mul, setitem
from typing import Any
from weakref import WeakSet

import numpy as np

from tilegrad.poptorch.enums import CommGroupType, ReductionType, VariableRetrievalMode
from tilegrad.poptorch.in_forward.context import Trace
from tilegrad.poptorch.settings.base import typed
from tilegrad.training.state import State
from tilegrad_compiler.errors import Error, InvalidValueError
from tilegrad_compiler.training.batching import REPLICA
from tilegrad_compiler.training.optimizers import Training

_GROUPING = "_replica_grouping"
_executors: WeakSet[Any] = WeakSet()


def offer(executor: Any, parameter_class: Any) -> None:
    _executors.add(executor)
    parameter_class.replicaGrouping = replicaGrouping


def replicaGrouping(
    weight: Any,
    comm_group_type: CommGroupType,
    shards: int,
    variable_retrieval_mode: VariableRetrievalMode,
) -> None:
    """Each group of `shards` replicas sees and trains one slice along dimension 0."""
    kind = typed("comm_group_type", comm_group_type, CommGroupType)
    typed("variable_retrieval_mode", variable_retrieval_mode, VariableRetrievalMode)
    if any(x.isCompiled() and any(p is weight for p in x.parameters()) for x in _executors):
        raise Error("Call replicaGrouping before the model is compiled, or destroy() it first.")
    size = 1 if kind == CommGroupType.NoGrouping else typed("shards", shards, int)
    grouping = None if kind == CommGroupType.All else (kind == CommGroupType.Orthogonal, size)
    vars(weight)[_GROUPING] = grouping  # in plain values, so that a pickle loads without tilegrad


def grouped_weights(model: Any) -> list[tuple[dict[str, Any], str, tuple[bool, int]]]:
    """Each as its layer's table of parameters, its key there, and its grouping."""
    tables = (layer._parameters for layer in model.modules())
    return [
        (table, name, grouping)
        for table in tables
        for name, weight in table.items()
        if weight is not None and (grouping := getattr(weight, "__dict__", {}).get(_GROUPING))
    ]


@contextmanager
def sliced(
    weights: list[tuple[dict[str, Any], str, tuple[bool, int]]], state: State, trace: Trace
) -> Iterator[None]:
    """Shows `forward` the slices of the replica that runs it."""
    replicas, training = trace.options.replication_factor, trace.options.Training
    if trace.options.Distributed.numProcesses > 1 or (state.link and _mixes(state.link.training())):
        raise Error(
            "replicaGrouping needs a single process, and an optimizer that keeps the slices apart: "
            "neither LAMB nor max_grad_norm."
        )
    with state.frontend.outside_trace():
        host = state.frontend.from_numpy(np.zeros((), np.int64))
    replica = trace.recorder.state_of(host, REPLICA).stand_in
    with ExitStack() as stack, trace.outside_blocks():
        for table, name, (is_orthogonal, size) in weights:
            whole = table[name]
            if size < 1 or replicas % size or whole.shape[:1] != (groups := replicas // size,):
                raise InvalidValueError(
                    f"{name} has the shape {tuple(whole.shape)}, but replicaGrouping needs one "
                    f"slice for each group of {size} among {replicas} replicas."
                )
            group = replica % groups if is_orthogonal else replica // size
            table[name] = own = whole.index_select(0, group[None])[0]
            stack.callback(setitem, table, name, whole)
            is_mean = training.accumulation_and_replication_reduction_type == ReductionType.Mean
            if own.requires_grad and is_mean:  # which is taken over all replicas
                own.register_hook(partial(mul, groups))
        restoring = stack.pop_all()
    with restoring:
        yield


def _mixes(training: Training) -> bool:
    return training.clips or not all(group.rule.is_elementwise for group in training.groups)
