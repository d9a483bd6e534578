"""What an executor does differently on the simulator."""

from __future__ import annotations

import inspect
from typing import Any

from tilegrad.poptorch.in_forward.context import Trace
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.simulator_settings import formats_of
from tilegrad.simulation.workloads import Workload
from tilegrad_compiler.capture.trees import flatten, unflatten
from tilegrad_compiler.core.dtypes import BFLOAT16, FLOAT32, FLOAT64, INT32, INT64, NDArray
from tilegrad_compiler.core.values import Value, constant, interpreting
from tilegrad_compiler.graph.builder import RANDOM_STATE, GraphBuilder
from tilegrad_compiler.training.optimizers import Training
from tilegrad_compiler.training.program import NEXT, Program, RandomState
from tilegrad_compiler.training.step import TracedStep
from tilegrad_sim.numerics.formats import in_device_formats
from tilegrad_sim.report.report import OutOfMemoryError, Report


def fitting_report(step: TracedStep, context: Trace, training: Training | None) -> Report:
    """The step's report. Raises `OutOfMemoryError` if it does not fit."""
    report = Workload.of(step, context, training).report()
    if not report.fits:
        raise OutOfMemoryError(report)
    return report


def use_device_formats(program: Program, options: Options) -> None:
    """Rewrites the program to round as an IPU does."""
    formats = formats_of(options)
    if formats.stochastic_rounding and RANDOM_STATE not in program.state:
        program.state[RANDOM_STATE] = RandomState()
        with interpreting(builder := GraphBuilder(program.graph)):
            state = builder.input(RANDOM_STATE, Value((2,), INT64))
            builder.output(RANDOM_STATE + NEXT, state + constant([0, 1], INT64))
    program.graph = in_device_formats(program.graph, formats)


def widen_bfloat16(call: inspect.BoundArguments, tensor_type: type) -> None:
    """An IPU has no such type, so the model is traced with float32 arguments."""
    for name, argument in call.arguments.items():
        tensors: list[Any] = []
        tree = flatten(argument, tensor_type, tensors)
        if any(chosen := [str(x.dtype).endswith("bfloat16") for x in tensors]):
            pairs = zip(tensors, chosen, strict=True)
            wide = (x.detach().float() if is_chosen else x for x, is_chosen in pairs)
            call.arguments[name] = unflatten(tree, wide)


def as_argument(array: NDArray) -> NDArray:
    """In the type that `widen_bfloat16` traced."""
    return array.astype(FLOAT32) if array.dtype == BFLOAT16 else array


def as_result(array: NDArray) -> NDArray:
    """Narrowed to 32 bits."""
    narrow = {INT64: INT32, FLOAT64: FLOAT32}.get(array.dtype)
    return array if narrow is None else array.astype(narrow)
