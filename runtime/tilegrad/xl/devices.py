"""Which back end stands behind each device name."""

from __future__ import annotations

import copy
import logging
from functools import cache

import onnx_ir as ir

from tilegrad.backends.cpu.executable import CpuExecutable, allowed_cpus
from tilegrad.backends.cpu.image import Image
from tilegrad.backends.cpu.lowering import lower_for_cpu
from tilegrad.poptorch.options import Options
from tilegrad.simulation import OutOfMemoryError
from tilegrad.simulation.workloads import Workload
from tilegrad.xl.errors import check
from tilegrad.xl.ir import Ir
from tilegrad.xl.lowering import lower
from tilegrad_sim.lowering.flattening import flatten
from tilegrad_sim.numerics.formats import Formats, in_device_formats

DEVICES = ("cpu", "ipu_model", "ipu_hw")


def require_fit(program: Ir, device: str) -> None:
    """An IPU holds one replica, and one transfer of each stream at a time."""
    check(device in DEVICES, f"The device should be one of {DEVICES}, not {device!r}.")
    if device != "cpu":
        one = copy.copy(program)
        one.replication_factor = one.num_host_transfers = 1
        lowered = lower(one)
        step = flatten(lowered.builder.graph, list(lowered.loads.values()))
        if not (report := Workload(step, None, Options(), set()).report()).fits:
            raise OutOfMemoryError(report)


def load(graph: ir.Graph, device: str) -> CpuExecutable:
    if device == "ipu_hw":
        _say_that_there_is_no_hardware()
    if device != "cpu":
        graph = in_device_formats(graph, Formats())
    lower_for_cpu(graph, True, unobserved)
    return CpuExecutable(graph, allowed_cpus())


def reload(image: Image) -> CpuExecutable:
    return CpuExecutable(image, allowed_cpus())


def unobserved(stage: str, graph: ir.Graph) -> None:
    pass


@cache
def _say_that_there_is_no_hardware() -> None:
    logging.getLogger("tilegrad").warning(
        'No hardware is involved: the device "ipu_hw" runs on the simulator.'
    )
