"""Small models and options that the simulator's tests share."""

import torch
from torch import nn

import tilegrad

SMALL = tilegrad.Target.load("mk2").replace(name="small", tiles=16, tile_bytes=131072, gap_bytes=0)


class Calling(nn.Module):
    def __init__(self, function, **parameters):
        super().__init__()
        self.function = function
        for name, value in parameters.items():
            setattr(self, name, nn.Parameter(value))

    def forward(self, *inputs):
        return self.function(*inputs, **dict(self.named_parameters()))


class Stack(nn.Module):
    def __init__(self, width=256, depth=4, checkpoints=False):
        super().__init__()
        self.checkpoints = checkpoints
        self.layers = nn.ModuleList(
            nn.Sequential(nn.Linear(width, width), nn.Tanh(), nn.Linear(width, width), nn.Tanh())
            for _ in range(depth)
        )

    def forward(self, x):
        for layer in self.layers:
            x = layer(x)
            x = tilegrad.recomputationCheckpoint(x) if self.checkpoints else x
        return nn.functional.mse_loss(x, torch.ones_like(x))

    def on_ipus(self, *ipus):
        for number, (layer, ipu) in enumerate(zip(self.layers, ipus, strict=True)):
            tilegrad.BeginBlock(layer, str(number), ipu)
        return self


def simulator(target="mk2", accumulation=1):
    options = tilegrad.Options().useIpuModel(True).ipuTarget(target)
    options.Training.gradientAccumulation(accumulation)
    return options


def trained(model, options=None, rows=64, optimizer=torch.optim.Adam):
    """The report for training a `Stack`."""
    first = next(model.parameters())
    x = torch.zeros(rows, first.shape[1], dtype=first.dtype, device="meta")
    return tilegrad.estimate(model, x, options=options, optimizer=optimizer(model.parameters()))


def inferred(function, *shapes, options=None, dtype=torch.float32):
    inputs = [torch.zeros(shape, dtype=dtype, device="meta") for shape in shapes]
    return tilegrad.estimate(Calling(function), *inputs, options=options)


def held(report, role, ipu=0):
    return report.memory[ipu].bytes_by_role.get(role, 0)
