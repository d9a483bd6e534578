"""A run of a script in which each program is estimated, and none is compiled or computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np

from tilegrad.backends.image import Image
from tilegrad.backends.interface import Backend, Executable
from tilegrad.backends.ipu import Ipu
from tilegrad.backends.ports import Port
from tilegrad.backends.timeline import Profile
from tilegrad_compiler.core.dtypes import NDArray
from tilegrad_compiler.core.shapes import fixed_shape
from tilegrad_compiler.core.values import Step
from tilegrad_compiler.errors import Error
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import NEXT, Program
from tilegrad_sim.report.report import Report
from tilegrad_sim.targets.target import Target

MOST_CALLS = 10_000


class Finished(BaseException):
    """Ends the script, past its own `except Exception`. With a message, it may have had more."""


@dataclass
class Rehearsal:
    current: ClassVar[Rehearsal | None] = None
    target: Target | None = None
    """In the place of each program's own."""
    most_programs: int | None = None
    reports: list[Report] = field(default_factory=list)
    calls: int = 0
    """Since the latest new program."""

    def add(self, report: Report) -> None:
        if report not in self.reports:  # as from an executor that each epoch makes anew
            self.reports.append(report)
            self.calls = 0
        if len(self.reports) == self.most_programs:
            raise Finished


class Rehearsed(Backend):
    """Stands in for the simulator. Its results are all ones, and it changes no state."""

    settings, takes_symbols = (), False

    def __init__(self, rehearsal: Rehearsal, simulator: Ipu, name: str) -> None:
        self._rehearsal, self._name = rehearsal, name
        self._simulator = simulator.on(rehearsal.target) if rehearsal.target else simulator
        self.argument_types, self.result_types = simulator.argument_types, simulator.result_types

    def has_kernel(self, step: Step) -> bool:
        return self._simulator.has_kernel(step)

    def check(self, program: Program) -> Report:
        self._rehearsal.add(report := replace(self._simulator.estimate(program), name=self._name))
        return report

    def lower(self, program: Program, observe: Observer) -> Image:
        outputs = {}
        for y in program.graph.outputs:
            if not (name := str(y.name)).endswith(NEXT):
                is_stacked = program.iterations > 1 and name not in program.carried
                shape = *[program.iterations] * is_stacked, *fixed_shape(value_of(y).shape)
                outputs[name] = int(y.dtype or 0), shape
        return Image(b"", {}, dict(outputs), {}, {}, 0)

    def open(self, image: Image) -> Executable:
        return _Ones(self._rehearsal, image)


@dataclass
class _Ones:
    rehearsal: Rehearsal
    image: Image

    def bind(self, arrays: Mapping[str, NDArray]) -> None:
        pass

    def run(self, arguments: list[Any], to_numpy: Callable[[Any], NDArray]) -> dict[str, NDArray]:
        self.rehearsal.calls += 1
        if self.rehearsal.calls > MOST_CALLS:
            raise Finished(f"it made {MOST_CALLS:,} calls without a new program")
        ports = (Port.of(name, *kind) for name, kind in self.image.outputs.items())
        return {port.name: np.ones(port.shape, port.dtype) for port in ports}

    def finish(self) -> None:
        """Nothing runs."""

    def profile(self) -> Profile:
        raise Error("Nothing runs under tilegrad estimate, so there is nothing to profile.")
