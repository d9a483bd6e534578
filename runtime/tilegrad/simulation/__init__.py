"""The IPU simulator's public names. What needs ONNX loads on first use."""

from __future__ import annotations

from typing import Any

from tilegrad.compiled.garbage import collecting_at_the_end
from tilegrad.poptorch.options import Options, given_options
from tilegrad.simulation.plans import Plan
from tilegrad_sim.report.report import Comparison, OutOfMemoryError, Report
from tilegrad_sim.targets.target import Target

__all__ = ["Comparison", "OutOfMemoryError", "Plan", "Report", "Target", "estimate", "plan"]


def estimate(
    model: Any, /, *inputs: Any, options: Options | None = None, optimizer: Any = None, **named: Any
) -> Report:
    """Whether a model fits IPUs and how fast it would be, without running it.

    The inputs are one micro-batch. They and the model may be on the `meta` device. Without an
    optimizer the model is taken to infer. Lack of memory shows in the report, not as an error.
    """
    from tilegrad.simulation.workloads import lowered

    with collecting_at_the_end():
        simulator, program = lowered(model, inputs, named, optimizer, given_options(options))
        return simulator.estimate(program)


def plan(
    model: Any,
    /,
    *inputs: Any,
    ipus: int,
    options: Options | None = None,
    optimizer: Any = None,
    **named: Any,
) -> Plan:
    """Searches for the fastest placement of an unmarked model on at most `ipus` IPUs.

    The arguments are those of `estimate`. Raises `OutOfMemoryError` if none fits.
    """
    from tilegrad.simulation.planning import find_plan

    with collecting_at_the_end():
        return find_plan(model, inputs, named, ipus, given_options(options), optimizer)
