"""Which back end stands behind each device name."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.interface import Backend
from tilegrad.backends.ipu import Ipu
from tilegrad.backends.rehearsal import Rehearsal, Rehearsed
from tilegrad.logs import logger
from tilegrad.poptorch.options import Options
from tilegrad.poptorch.simulator_settings import formats_of, settings_of
from tilegrad.xl.errors import check
from tilegrad.xl.ir import Ir
from tilegrad.xl.one_replica import program_of, remote_bytes
from tilegrad_sim.report.report import Report
from tilegrad_sim.settings import Execution

DEVICES = ("cpu", "ipu_model", "ipu_hw")


def backend_of(device: str, ir: Ir) -> Backend:
    check(device in DEVICES, f"The device should be one of {DEVICES}, not {device!r}.")
    if rehearsal := Rehearsal.current:
        return Rehearsed(rehearsal, _simulator(ir), "Session")
    if device == "ipu_hw":
        _say_that_there_is_no_hardware()
    return Cpu() if device == "cpu" else _simulator(ir)


def estimate(ir: Ir) -> Report:
    return _simulator(ir).estimate(program_of(ir))


def _simulator(ir: Ir) -> Ipu:
    settings = replace(
        settings_of(options := Options(), training=False),
        execution=Execution.EXPLICIT,
        remote_bytes=remote_bytes(ir),
        proportions=ir._proportions,
    )
    return Ipu(Cpu(), settings, formats_of(options), options.profile_dir)


@cache
def _say_that_there_is_no_hardware() -> None:
    logger.warning('No hardware is involved: the device "ipu_hw" runs on the simulator.')
