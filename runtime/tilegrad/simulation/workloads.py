"""One traced micro-batch, ready to be simulated."""

from __future__ import annotations

import inspect
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tilegrad.frontends import frontend_of
from tilegrad.jit.arguments import bind_call
from tilegrad.poptorch.executor import PoplarExecutor
from tilegrad.poptorch.in_forward.context import Trace
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.simulator_settings import settings_of
from tilegrad.session.tracing import trace
from tilegrad.training.optimizers import OptimizerLink
from tilegrad_compiler.core.shapes import fixed
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.assembly import assemble
from tilegrad_compiler.training.optimizers import Training
from tilegrad_compiler.training.step import TracedStep
from tilegrad_sim.lowering.flattening import FlatStep, flatten
from tilegrad_sim.report.report import Report
from tilegrad_sim.report.summary import summarize
from tilegrad_sim.simulator import simulate


@dataclass
class Workload:
    """`overlaps` names the host transfers that the model asks to overlap with compute."""

    step: FlatStep
    training: Training | None
    options: Options
    overlaps: set[str]

    @staticmethod
    def of(step: TracedStep, context: Trace, training: Training | None) -> Workload:
        """Of a step that is traced already."""
        program = assemble(step, training)
        marked = {"FromHost": context.overlapped_inputs, "ToHost": context.overlapped_outputs}
        overlaps = {transfer for transfer, tensors in marked.items() if tensors}
        return Workload(
            flatten(program.graph, program.arguments), training, context.options, overlaps
        )

    @staticmethod
    def traced(
        model: Any,
        inputs: tuple[Any, ...],
        named: dict[str, Any],
        options: Options,
        optimizer: Any,
    ) -> Workload:
        """Of a model that is called with one micro-batch."""
        model = model.model if isinstance(model, PoplarExecutor) else model
        frontend, training = frontend_of(model), None
        if optimizer is not None:
            training = OptimizerLink(optimizer, frontend).training(model, options)
        elif options.Training.gradient_accumulation != 1:
            raise Error(
                "Without an optimizer there are no gradients: set gradientAccumulation to 1."
            )
        call = bind_call(inspect.signature(model.forward), inputs, named)
        return Workload.of(
            *trace(model, frontend, options, training, call, lambda *_: None), training
        )

    @property
    def micro_batch(self) -> int:
        """The first size of the first input that has one."""
        return next((fixed(x.shape[0]) for x in self.step.arguments if x.shape), 1)

    def report(self) -> Report:
        """Also writes the profile, if the options ask for one."""
        settings = settings_of(self.options, self.training, self.overlaps)
        report = summarize(simulate(self.step, settings), self.micro_batch)
        if folder := self.options.profile_dir:
            report.save(Path(folder, "report.html"))
            report.save_trace(Path(folder, "trace.json"))
        return report
