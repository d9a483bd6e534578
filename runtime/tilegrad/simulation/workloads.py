"""A model that is called with one micro-batch, as the simulator takes it."""

from __future__ import annotations

from typing import Any

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.ipu import Ipu
from tilegrad.compiled.arguments import bind_call
from tilegrad.compiled.function import Jitted
from tilegrad.poptorch.executor import state_of
from tilegrad.poptorch.lowering import ModelStep, simulator_of
from tilegrad.poptorch.options import Options
from tilegrad_compiler.errors import Error
from tilegrad_compiler.training.batching import Batching
from tilegrad_compiler.training.program import Program
from tilegrad_compiler.training.step import TracedStep
from tilegrad_sim.lowering.boxes import boxed


class _Boxed(ModelStep):
    def trace(self, *args: Any, **kwargs: Any) -> TracedStep:
        return boxed(super().trace(*args, **kwargs))


def lowered(
    model: Any, inputs: tuple[Any, ...], named: dict[str, Any], optimizer: Any, options: Options
) -> tuple[Ipu, Program]:
    step = _Boxed(state_of(model, options, optimizer), options, is_on_ipu=True)
    if optimizer is None and options.Training.gradient_accumulation != 1:
        raise Error("Without an optimizer there are no gradients: set gradientAccumulation to 1.")
    simulator = simulator_of(options, Cpu(), optimizer is not None)
    return simulator, Jitted(step, simulator, Batching()).lower(
        bind_call(step.signature, inputs, named)
    )
