"""Finds, among traces that took different ways at a tensor's value, the one for a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilegrad.backends.image import NO_MEMORY
from tilegrad.backends.interface import FAILED, Backend
from tilegrad.compiled.guards import Change, Fact
from tilegrad.compiled.variant import Variant
from tilegrad.frontends.interface import Frontend
from tilegrad_compiler.capture.freedom import Freedom
from tilegrad_compiler.capture.reading import Read, complaint_of
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.values import Step, Value, interpreting
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.program import Output, Program
from tilegrad_compiler.training.step import FINAL

_AMONG_MICRO_BATCHES = (
    f"{FAILED}: this reads a tensor's value, and not all micro-batches of the call give the same "
    "answer. Each would need a trace of its own, which deviceIterations, gradientAccumulation and "
    "replicas cannot give it. Use torch.where or tilegrad.cond."
)
_UNSTEADY = (
    f"{FAILED}: this reads a tensor's value that comes out otherwise each time that it is "
    "computed. Use torch.where or tilegrad.cond."
)


class _Surprise(NamedTuple):
    """What a failed check has shown about a call."""

    confirmed: Sequence[Read]
    refuted: Read

    def rules_out(self, reads: Sequence[Read]) -> bool:
        for known, read in zip(self.confirmed, reads, strict=False):
            if known != read:
                return known.location == read.location and known.is_value and read.is_value
        return self.refuted in reads[len(self.confirmed) :][:1]


class Search:
    """What is known of one call, from the traces that have failed it."""

    def __init__(self, batching: Batching) -> None:
        self._batching = batching
        self._failed: list[Variant] = []
        self._surprises: list[_Surprise] = []
        self.traces: list[Freedom] = []
        """Those that were made for it."""

    @property
    def causes(self) -> list[Change]:
        facts = (Fact("Read", "", x.refuted.location) for x in self._surprises[-1:])
        return [Change(fact, None, None) for fact in facts]

    def allows(self, variant: Variant) -> bool:
        is_out = variant in self._failed or any(x.rules_out(variant.reads) for x in self._surprises)
        return not is_out

    def learn(self, variant: Variant, error: Error) -> None:
        """Raises an error if no other trace can help, or if updates of the call have been made."""
        reads, is_last = variant.reads, bool(self.traces) or self._batching.iterations > 1
        number = next(
            (i for i in range(len(reads)) if error.message.endswith(complaint_of(i))), None
        )
        self._failed.append(variant)
        if number is None:  # a wrong answer can also show as a misfit of sizes, before its check
            is_foreign = error.__cause__ or error.message.endswith(NO_MEMORY)
            if is_last or is_foreign or not (reads and error.message.startswith(FAILED)):
                raise error
            return
        if is_last and not self._batching.is_whole:
            raise Error(_AMONG_MICRO_BATCHES, reads[number].location) from None
        if is_last and (len(self.traces) > 1 or not self.traces[0].take_back()):
            raise Error(_UNSTEADY, reads[number].location) from None
        self._surprises.append(_Surprise(reads[:number], reads[number]))


def computed_by(
    frontend: Frontend, backend: Backend, steps: Sequence[Step], inputs: Mapping[Value, NDArray]
) -> dict[Value, NDArray]:
    """For a value so near to a tie that numpy rounds it to the other side."""
    builder, made = GraphBuilder(), [y for step in steps for y in step.outputs]
    given = [builder.input(f"x{i}", x) for i, x in enumerate(inputs)]
    with interpreting(builder):
        results = Routine(list(inputs), steps, made)(*given)
    names = [builder.output(f"y{i}", y) for i, y in enumerate(results)]
    outputs = {name: Output(FINAL, y) for name, y in zip(names, made, strict=True)}
    program = Program(builder.graph, [str(x.source.name) for x in given], outputs=outputs)
    with frontend.outside_trace():
        found = backend.load(program).run(list(inputs.values()), lambda array: array)
        return {y: np.asarray(found[name]) for name, y in zip(names, made, strict=True)}
