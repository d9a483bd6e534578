"""Which back end stands behind each device name."""

from __future__ import annotations

import logging
from functools import cache

import onnx_ir as ir

from tilegrad.backends.cpu import CpuExecutable, allowed_cpus, lower_for_cpu
from tilegrad.xl.errors import check

DEVICES = ("cpu", "ipu_model", "ipu_hw")


def load(graph: ir.Graph, device: str) -> CpuExecutable:
    check(device in DEVICES, f"The device should be one of {DEVICES}, not {device!r}.")
    if device == "ipu_hw":
        _say_that_there_is_no_hardware()
    lower_for_cpu(graph, True, unobserved)
    return CpuExecutable(graph, allowed_cpus())


def unobserved(stage: str, graph: ir.Graph) -> None:
    pass


@cache
def _say_that_there_is_no_hardware() -> None:
    logging.getLogger("tilegrad").warning(
        'No hardware is involved: the device "ipu_hw" runs on onnxruntime.'
    )
