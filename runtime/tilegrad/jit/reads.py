"""Finds, among traces that took different ways at a tensor's value, the one for a call."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tilegrad.backends.interface import FAILED, Backend
from tilegrad_compiler.capture.reading import Read, complaint_of
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.routines import Routine
from tilegrad_compiler.core.values import Step, Value, interpreting
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.builder import GraphBuilder
from tilegrad_compiler.training.program import Output, Program
from tilegrad_compiler.training.step import FINAL


class Surprise(NamedTuple):
    """What a failed check has shown about a call."""

    confirmed: Sequence[Read]
    refuted: Read

    @staticmethod
    def of(error: Error, reads: Sequence[Read]) -> Surprise | None:
        failed = (i for i in range(len(reads)) if error.message.endswith(complaint_of(i)))
        return next((Surprise(reads[:i], reads[i]) for i in failed), None)

    def rules_out(self, reads: Sequence[Read]) -> bool:
        for known, read in zip(self.confirmed, reads, strict=False):
            if known != read:
                return known.location == read.location and known.is_value and read.is_value
        return self.refuted in reads[len(self.confirmed) :][:1]

    def among_micro_batches(self) -> Error:
        return Error(
            f"{FAILED}: this reads a tensor's value, and not all micro-batches of the call give "
            "the same answer. Each would need a trace of its own, which deviceIterations, "
            "gradientAccumulation and replicas cannot give it. Use torch.where or tilegrad.cond.",
            self.refuted.location,
        )

    def despite_tracing(self) -> Error:
        return Error(
            f"{FAILED}: this reads a tensor's value that comes out otherwise each time that it is "
            "computed. Use torch.where or tilegrad.cond.",
            self.refuted.location,
        )


def computed_by(
    backend: Backend, steps: Sequence[Step], inputs: Mapping[Value, NDArray]
) -> dict[Value, NDArray]:
    """For a value so near to a tie that numpy rounds it to the other side."""
    builder, made = GraphBuilder(), [y for step in steps for y in step.outputs]
    given = [builder.input(f"x{i}", x) for i, x in enumerate(inputs)]
    with interpreting(builder):
        results = Routine(list(inputs), steps, made)(*given)
    names = [builder.output(f"y{i}", y) for i, y in enumerate(results)]
    outputs = {name: Output(FINAL, y) for name, y in zip(names, made, strict=True)}
    program = Program(builder.graph, [str(x.source.name) for x in given], outputs=outputs)
    found = backend.load(program).run(list(inputs.values()), lambda array: array)
    return {y: found[name] for name, y in zip(names, made, strict=True)}
