"""Gives a trace its program: one that another trace of its form has, or a new one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from tilegrad.backends.interface import Backend
from tilegrad.compiled.disk_cache import DiskCache, key_of
from tilegrad.compiled.schedules import Scheduled
from tilegrad.compiled.variant import Loaded
from tilegrad.frontends.interface import Frontend, Tensor
from tilegrad_compiler.core.assumptions import Condition
from tilegrad_compiler.core.values import Array
from tilegrad_compiler.operators.host import host_functions
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.assembly import assemble
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.lifting import Outline, Place, lifted, outline_of, places_of
from tilegrad_compiler.training.program import Program
from tilegrad_compiler.training.step import TracedStep
from tilegrad_sim.report.report import Report


class Compiled(NamedTuple):
    loaded: Loaded
    backend: Backend
    outline: Outline
    """Of the trace that it was compiled from."""
    varying: set[Place]
    """The numbers there that are inputs."""
    fixed: Outline
    """Of the trace with those inputs."""
    key: str | None
    """In the disk cache."""
    report: Report | None
    conditions: Sequence[Condition]
    """On the sizes: those of the trace, then any that lowering has added."""


@dataclass
class Compiler:
    backend: Backend
    batching: Batching
    cache: DiskCache
    frontend: Frontend
    _on_gpus: dict[object, Backend] = field(default_factory=dict)

    def backend_for(self, device: object) -> Backend:
        """That of a trace."""
        if device and device not in self._on_gpus:
            self._on_gpus[device] = self.backend.for_gpu(self.frontend.gpu(device))
        return self._on_gpus[device] if device else self.backend

    def assemble(self, step: TracedStep, observe: Observer) -> Program:
        observe("update", (program := assemble(step, self.batching)).graph)
        return program

    def program_for(
        self, scheduled: Scheduled, known: Iterable[Compiled], observe: Observer
    ) -> tuple[TracedStep, Compiled]:
        """Also gives the step with the numbers as inputs that are inputs of that program."""

        def host(x: Array) -> Tensor:
            is_fed = x in scheduled.fed
            return scheduled.fed[x] if is_fed else self.frontend.from_numpy(x.data.copy())

        if (step := scheduled.step).device:  # a session is opened for these settings
            step = replace(step, device_settings=self.frontend.gpu_probe().now())
        outline, varying = outline_of(step), (fed := places_of(step, scheduled.fed))
        for program in (x for x in known if x.outline.form == outline.form):
            fitted = lifted(step, program.varying, host)
            found = outline_of(fitted) if program.varying else outline
            is_met = all(x.holds(step.assumptions.examples) for x in program.conditions)
            if is_met and fed <= program.varying and found == program.fixed:
                return fitted, program
            varying = varying | program.varying | outline.varying(program.outline)
        fitted = lifted(step, varying, host)
        return fitted, self._compile(fitted, outline, varying, observe)

    def _compile(
        self, step: TracedStep, outline: Outline, varying: set[Place], observe: Observer
    ) -> Compiled:
        backend, fixed = self.backend_for(step.device), outline_of(step) if varying else outline
        report = backend.check(program := self.assemble(step, observe))
        if self.batching.peers:
            self.batching.peers.join(program.exchanged)
        assumed = list(map(str, conditions := step.assumptions.conditions))
        key = key_of(program.graph, backend.settings, program.iterations, assumed)
        if not (image := self.cache.get(key)):
            image = backend.lower(program, observe)
            key = key if len(conditions) == len(assumed) else None  # it would not say which more
            self.cache.put(key, image)
        slots = {name: slot for name, slot in program.state.items() if name in image.inputs}
        types, functions = dict(backend.result_types), host_functions(step.steps)
        loaded = Loaded(backend.open(image), slots, program.outputs, types, functions)
        return Compiled(loaded, backend, outline, varying, fixed, key, report, conditions)
