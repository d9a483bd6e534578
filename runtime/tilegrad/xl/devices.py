"""Which back end stands behind each device name."""

from __future__ import annotations

from functools import cache

from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.interface import Backend
from tilegrad.logs import logger
from tilegrad.poptorch.lowering import simulator_of
from tilegrad.poptorch.options import Options
from tilegrad.xl.errors import check

DEVICES = ("cpu", "ipu_model", "ipu_hw")


def backend_of(device: str) -> Backend:
    check(device in DEVICES, f"The device should be one of {DEVICES}, not {device!r}.")
    if device == "ipu_hw":
        _say_that_there_is_no_hardware()
    return Cpu() if device == "cpu" else simulator_of(Options(), Cpu(), trains=False)


@cache
def _say_that_there_is_no_hardware() -> None:
    logger.warning('No hardware is involved: the device "ipu_hw" runs on the simulator.')
