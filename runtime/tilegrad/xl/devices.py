"""Which back end stands behind each device name."""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from typing import Any

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.interface import Backend
from tilegrad.backends.ipu import Ipu
from tilegrad.logs import logger
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.simulator_settings import formats_of, settings_of
from tilegrad.xl.errors import check
from tilegrad.xl.ir import Ir
from tilegrad.xl.one_replica import OneReplica
from tilegrad_compiler.training.program import Program
from tilegrad_sim.report.report import Report
from tilegrad_sim.settings import Execution

DEVICES = ("cpu", "ipu_model", "ipu_hw")


def backend_of(device: str) -> Backend:
    check(device in DEVICES, f"The device should be one of {DEVICES}, not {device!r}.")
    if device == "ipu_hw":
        _say_that_there_is_no_hardware()
    return Cpu() if device == "cpu" else _simulator()


def estimate(ir: Ir, must_fit: bool) -> Report:
    lowered = (replica := OneReplica(ir)).lower()
    simulator = _simulator(remote_bytes=replica.remote_bytes(), proportions=ir._proportions)
    program = Program(lowered.builder.graph, list(lowered.loads.values()))
    return simulator.check(program) if must_fit else simulator.estimate(program)


def _simulator(**changes: Any) -> Ipu:
    settings = settings_of(options := Options(), training=False)
    settings = replace(settings, execution=Execution.SHARDED, **changes)
    return Ipu(Cpu(), settings, formats_of(options), options.profile_dir)


@cache
def _say_that_there_is_no_hardware() -> None:
    logger.warning('No hardware is involved: the device "ipu_hw" runs on the simulator.')
