"""A GPU whose memory is the host's. tilegrad takes every tensor to be on it."""

from contextlib import contextmanager, nullcontext
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch

from cuda import emulator
from tilegrad.backends.cuda import device, provider_kernels, replays
from tilegrad.backends.kernels import has_standard_kernel
from tilegrad.backends.ports import array_at
from tilegrad.backends.sessions import CPU
from tilegrad.frontends import gpus
from tilegrad_compiler.capture.pytorch import devices

CUDA = torch.device("cuda", 0)


@cache
class StandIn(gpus.Gpu):
    memory, number, stream, place, in_turn = "cpu", 0, 0, devices.HOST, nullcontext

    def __init__(self, provider, driver):
        self.providers = lambda: [(provider, {})]

    def current_stream(self):
        return 0

    def flag(self):
        array = gpus.GpuArray(torch.zeros((), dtype=torch.int64))
        return SimpleNamespace(array=array, expect=lambda: None, read=array.tensor.item)

    def borrow(self, address, size):
        return torch.from_numpy(array_at(address, (size,), np.dtype("uint8")))


@contextmanager
def standing_in(provider, driver):
    gpu = StandIn(provider, driver)
    with (
        patch.object(devices, "device_of", lambda _: CUDA),
        patch.object(gpus, "gpu_for", lambda _: gpu),
        patch.object(device, "Driver", driver),
    ):
        yield gpu


@contextmanager
def emulating():
    """The CPU's provider runs the session. A recording would miss what that computes itself."""
    with (
        standing_in(CPU, emulator.Driver) as gpu,
        patch.object(provider_kernels, "is_on_cuda", has_standard_kernel),
        patch.object(replays, "NEVER_WAITING", {"Shape"}),
    ):
        yield gpu
