"""Measures what a training step adds to the peak memory, without and with checkpoints."""

from __future__ import annotations

import multiprocessing
import resource

import torch
from torch import Tensor, nn

import tilegrad


class Deep(nn.Module):
    def __init__(self, recompute: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(36))
        self.recompute = recompute

    def forward(self, x: Tensor) -> Tensor:
        for number, layer in enumerate(self.layers, 1):
            x = nn.functional.gelu(layer(x))
            if self.recompute and number % 6 == 0:
                x = tilegrad.recomputationCheckpoint(x)
        return x.square().mean()


def added_megabytes(recompute: bool) -> float:
    step, x = tilegrad.trainingModel(Deep(recompute)), torch.randn(32768, 64)
    step.compile(x)
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for _ in range(2):
        step(x)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


if __name__ == "__main__":
    for name, recompute in (("all kept", False), ("a checkpoint every 6 layers", True)):
        with multiprocessing.get_context("fork").Pool(1) as fresh_process:
            print(f"{name}: {fresh_process.apply(added_megabytes, (recompute,)):.0f} MiB")
