"""Runs a traced step over the micro-batches of one update, in loops."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from tilegrad_compiler.core.dtypes import FLOATS, INT64, DType, widened
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.values import Value, constant, current_interpreter, full, op
from tilegrad_compiler.errors import UsageError
from tilegrad_compiler.functions.random import rand, randn
from tilegrad_compiler.operators.control_flow import Body, scan
from tilegrad_compiler.operators.random import folded_in
from tilegrad_compiler.training.collectives import Peers
from tilegrad_compiler.training.step import ALL, Keeping, TracedStep

Named = dict[str, Value]
Synthetic = Literal["zeros", "normal", "uniform"]
REPLICA = "<replica>"
"""State of this name holds the replica's number."""


class Batching(NamedTuple):
    iterations: int = 1
    accumulation: int = 1
    chunks: Sequence[int] = (0,)
    """For each replica, which piece of the input it gets."""
    is_mean: bool = True
    is_running_mean: bool = False
    shares_buffers: bool = True
    synthetic: Synthetic | None = None
    """What takes the place of float arguments. The others are zeros."""
    keeping: Keeping = ALL
    """For the results."""
    peers: Peers | None = None
    stores: bool = False
    """Whether the tensors that the function leaves in Python's objects are outputs."""

    @property
    def replicas(self) -> int:
        return len(self.chunks)

    @property
    def pieces(self) -> int:
        """The micro-batches in the input of one update."""
        return self.accumulation * (max(self.chunks) + 1)

    @property
    def micro_batches(self) -> int:
        """The micro-batches that a call runs."""
        return self.iterations * self.accumulation * self.replicas

    @property
    def is_whole(self) -> bool:
        return self.micro_batches == 1

    @property
    def call_pieces(self) -> int:
        return self.iterations * self.pieces


def first_piece(x: Any, name: str, pieces: int) -> Any:
    """Of a host tensor that a call is given."""
    if pieces == 1:
        return x
    if not x.ndim or x.shape[0] % pieces:
        raise UsageError(
            f"Invalid batch dimension: {name} has the shape {tuple(x.shape)}, whose first size "
            f"must be a multiple of {pieces}, the product of deviceIterations, "
            "gradientAccumulation and replicationFactor. tilegrad.DataLoader sees to that."
        )
    return x.detach()[: len(x) // pieces].requires_grad_(x.requires_grad)


class Outcome(NamedTuple):
    outputs: Named
    changed: Named
    gradients: Named
    conditions: Named


class MicroBatches:
    """`inputs` has the values to use for the traced state, random state and loss scale."""

    def __init__(
        self,
        step: TracedStep,
        batching: Batching,
        keeping: Mapping[str, Keeping],
        inputs: Mapping[Value, Value],
    ) -> None:
        self._step, self._batching, self._keeping, self._inputs = step, batching, keeping, inputs
        self._tables = Outcome(step.outputs, step.changed, step.gradients, step.conditions)
        self._routine = Routine(
            [], step.steps, [y for table in self._tables for y in table.values()]
        )

    def one(
        self, arguments: Sequence[Value], changed: Sequence[Value], number: Value | None
    ) -> Outcome:
        step = self._step
        if mode := self._batching.synthetic:
            arguments = [_synthetic(mode, x) for x in arguments]
        given = {**self._inputs, **dict(zip(step.arguments.values(), arguments, strict=True))}
        given.update(zip((step.state[name].value for name in step.changed), changed, strict=True))
        if REPLICA in step.state and number:
            given[step.state[REPLICA].value] = op.Mod(number - 1, self._batching.replicas)
        if step.random_state and number:
            given[step.random_state] = folded_in(given[step.random_state], number)
        results = iter(self._routine(*(given.get(x, x) for x in self._routine.inputs)))
        return Outcome(*({name: next(results) for name in table} for table in self._tables))

    def all(self, arguments: Sequence[Value], changed: Named, accumulator: DType | None) -> Outcome:
        """Outputs get an axis for the replicas, after one for the accumulation if all are kept."""
        step, batching, replicas = self._step, self._batching, self._batching.replicas
        kept = [name for name in step.outputs if self._keeping[name].mode != "all"]
        stacked = [name for name in step.outputs if name not in kept]
        totals = [
            full(g.shape, 0, accumulator or widened(g.dtype)) for g in step.gradients.values()
        ]
        totals += [constant(False) for _ in step.conditions]

        def each_replica(
            carries: list[Value], rows: list[Value]
        ) -> tuple[list[Value], list[Value]]:
            number, *given = rows
            outcome = self.one(given[: len(arguments)], given[len(arguments) :], number)
            new = [
                self._accumulated(*pair, number)
                for pair in zip(carries, outcome.gradients.values(), strict=False)
            ]
            new += map(op.Or, carries[len(new) :], outcome.conditions.values())
            return new, [
                *outcome.changed.values(),
                *(outcome.outputs[k] for k in (*kept, *stacked)),
            ]

        def each_round(carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
            old_totals, old_state, old_kept = _split(carries, len(totals), len(changed))
            new_totals, results = _repeat(each_replica, old_totals, [*rows, *old_state])
            state, new_kept, new_stacked = _split(results, len(changed), len(kept))
            sums = [self._keeping[name].mode == "sum" for name in kept]
            new_kept = [a + b if s else b for a, b, s in zip(old_kept, new_kept, sums, strict=True)]
            return [*new_totals, *state, *new_kept], new_stacked

        numbers = full((batching.accumulation * replicas,), 1, INT64)
        numbers = op.CumSum(numbers, axis=0, reverse=False).reshape(batching.accumulation, replicas)
        nothing = [full((replicas, *step.outputs[k].shape), 0, step.outputs[k].dtype) for k in kept]
        rows = [numbers, *map(self._dealt, arguments, step.arguments.values())]
        carries, stacks = _repeat(each_round, [*totals, *changed.values(), *nothing], rows)
        gradients, conditions, state, finals = _split(
            carries, len(step.gradients), len(step.conditions), len(changed)
        )
        if batching.is_mean and not batching.is_running_mean:
            gradients = [g.cast(widened(g.dtype)) / numbers.size for g in gradients]
        return Outcome(
            dict(zip((*kept, *stacked), (*finals, *stacks), strict=True)),
            dict(zip(changed, state, strict=True)),
            dict(zip(step.gradients, gradients, strict=True)),
            dict(zip(step.conditions, conditions, strict=True)),
        )

    def _dealt(self, whole: Value, like: Value) -> Value:
        """An argument as [accumulation, replicas, one micro-batch]."""
        chunks = self._batching.chunks
        pieces = whole.reshape(self._batching.accumulation, max(chunks) + 1, *like.shape)
        return (
            pieces
            if len(set(chunks)) == len(chunks)
            else op.Gather(pieces, np.array(chunks), axis=1)
        )

    def _accumulated(self, total: Value, g: Value, count: Value) -> Value:
        interpreter, wide = current_interpreter(), widened(g.dtype)
        with interpreter.attributing(interpreter.origin._replace(phase="accumulation")):
            change = g.cast(wide)
            if self._batching.is_mean and self._batching.is_running_mean:
                change = (change - total.cast(wide)) / count.cast(wide)
            return (total.cast(wide) + change).cast(total.dtype)


def _synthetic(mode: Synthetic, like: Value) -> Value:
    if mode == "zeros" or like.dtype not in FLOATS:
        return full(like.shape, 0, like.dtype)
    return (randn if mode == "normal" else rand)(like.shape, like.dtype)


def _split(values: Sequence[Value], *lengths: int) -> list[list[Value]]:
    """Parts of these lengths, and the rest."""
    remaining = iter(values)
    return [*([next(remaining) for _ in range(n)] for n in lengths), list(remaining)]


def _repeat(body: Body, carries: list[Value], rows: list[Value]) -> tuple[list[Value], list[Value]]:
    if rows[0].shape[0] != 1:
        return scan(body, carries, rows)
    new, outputs = body(carries, [x.reshape(*x.shape[1:]) for x in rows])
    return list(new), [y.reshape(1, *y.shape) for y in outputs]
