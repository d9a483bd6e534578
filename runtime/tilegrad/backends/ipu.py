"""The IPU simulator: another back end computes, with an IPU's limits and number formats."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from tilegrad.backends.image import Image
from tilegrad.backends.interface import Backend, Executable
from tilegrad.logs import logger
from tilegrad_compiler.core.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, INT32, INT64
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.core.values import Step, Value, constant, interpreting
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.passes.pipeline import Observer
from tilegrad_compiler.training.program import NEXT, Program
from tilegrad_sim.lowering.flattening import FlatStep, flatten
from tilegrad_sim.lowering.slices import with_one_slice
from tilegrad_sim.numerics.formats import Formats, in_device_formats
from tilegrad_sim.report import text
from tilegrad_sim.report.report import OutOfMemoryError, Report
from tilegrad_sim.report.summary import summarize
from tilegrad_sim.settings import Settings
from tilegrad_sim.simulator import Simulation, simulate
from tilegrad_sim.targets.target import Target


class Ipu(Backend):
    """Without `formats` it only estimates, and the numbers are those of `host`."""

    takes_symbols = False

    def __init__(
        self, host: Backend, pod: Settings, formats: Formats | None, report_folder: str | None
    ) -> None:
        self._host, self._pod, self._formats, self._folder = host, pod, formats, report_folder
        self.settings = *host.settings, *([formats] if formats else [])
        if formats:
            self.argument_types = {BFLOAT16: FLOAT32}
            self.result_types = {INT64: INT32, FLOAT64: FLOAT32}

    def on(self, target: Target) -> Ipu:
        return Ipu(self._host, replace(self._pod, target=target), self._formats, self._folder)

    def has_kernel(self, step: Step) -> bool:
        return self._host.has_kernel(step)

    def lower(self, program: Program, observe: Observer) -> Image:
        graph, formats = program.graph, self._formats
        if formats:
            if formats.stochastic_rounding and all(x.name != RANDOM_STATE for x in graph.inputs):
                with interpreting(builder := GraphBuilder(graph)):
                    state = builder.input(RANDOM_STATE, Value((2,), INT64))
                    builder.output(RANDOM_STATE + NEXT, state + constant([0, 1], INT64))
            graph = in_device_formats(graph, formats, program.arguments)
            observe("use_device_formats", graph)
        return self._host.lower(replace(program, graph=graph), observe)

    def open(self, image: Image) -> Executable:
        return self._host.open(image)

    def check(self, program: Program) -> Report:
        if (report := self.estimate(program)).verdict == "overflows":
            raise OutOfMemoryError(report)
        if report.verdict == "undecided":
            logger.warning("%s: %s.", text.verdict(report), text.reason(report))
        return report

    def workload(self, program: Program) -> tuple[FlatStep, Settings]:
        """One micro-batch, and how the pod runs it."""
        one = program.micro_batch() if program.micro_batch else program
        return with_one_slice(flatten(one.graph, one.arguments)), self.pod_for(program)

    def pod_for(self, program: Program) -> Settings:
        pod = self._pod
        if step := program.step:
            if pod.io_tiles:
                pod = replace(pod, overlapped={*pod.overlapped, *step.overlaps})
            if step.training and step.training.accumulator == FLOAT16:
                pod = replace(pod, accumulator_bytes=2)
        return pod

    def estimate(self, program: Program) -> Report:
        step, pod = self.workload(program)
        return self.report(step, simulate(step, pod))

    def report(self, step: FlatStep, simulation: Simulation) -> Report:
        samples = next((fixed(x.shape[0]) for x in step.arguments if x.shape), 1)
        report = summarize(simulation, samples)
        if self._folder:
            report.save(Path(self._folder, "report.html"))
            report.save_trace(Path(self._folder, "trace.json"))
        return report
