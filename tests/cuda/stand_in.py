"""A GPU whose memory is the host's. tilegrad takes every tensor to be on it."""

from contextlib import contextmanager, nullcontext
from unittest.mock import patch

import numpy as np
import torch

from tilegrad.backends.ports import array_at
from tilegrad.frontends import gpus
from tilegrad_compiler.capture.pytorch import devices

CUDA = torch.device("cuda", 0)


class StandIn(gpus.Gpu):
    memory, number, place, in_turn = "cpu", 0, devices.HOST, nullcontext

    def __init__(self, provider):
        self.providers = lambda: [(provider, {})]

    def borrow(self, address, size):
        return torch.from_numpy(array_at(address, (size,), np.dtype("uint8")))


@contextmanager
def standing_in(provider):
    gpu = StandIn(provider)
    with (
        patch.object(devices, "device_of", lambda _: CUDA),
        patch.object(gpus, "gpu_for", lambda _: gpu),
    ):
        yield
