"""Long runs leave the process's memory flat."""

import ctypes
import gc
from pathlib import Path

import pytest
import torch
from torch import nn

import tilegrad
from judges import regression
from tilegrad.backends import interface

pytestmark = pytest.mark.parametrize("on_simulator", [False, True])
MEGABYTE = 2**20


def resident_bytes():
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/status").read_text().partition("VmRSS:")[2].split()[0]) * 1024


def growth(action, warm_up, count):
    for _ in range(warm_up):
        action()
    before = resident_bytes()
    for _ in range(count):
        action()
    return resident_bytes() - before


def test_100_000_steps(on_simulator):
    options, x = tilegrad.Options().useIpuModel(on_simulator), torch.randn(2, 3)
    step = tilegrad.trainingModel(regression(nn.Linear(3, 3)), options)
    assert growth(lambda: step(x, x), 1000, 100_000) < MEGABYTE  # ten bytes a step


def test_200_rounds_of_compile_and_destroy(on_simulator, monkeypatch):
    monkeypatch.setattr(interface, "unobserved", lambda *_: None)
    options, x = tilegrad.Options().useIpuModel(on_simulator), torch.randn(1, 256)

    def one_round():
        step = tilegrad.trainingModel(regression(nn.Linear(256, 256, bias=False)), options)
        step(x, x)
        step.destroy()

    assert growth(one_round, 10, 200) < 4 * MEGABYTE  # the weights alone would be fifty
