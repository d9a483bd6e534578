"""ResNet-50 v1.5 and ResNeXt-50, with checkpoints that let a replica train on one IPU."""

from __future__ import annotations

from collections.abc import Collection
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilegrad

CHECKPOINTS = (0, 1, 2, 4, 6, 9)
"""The blocks whose results are kept: closer together where activations are large."""


def conv_norm(
    inputs: int, outputs: int, kernel: int, stride: int = 1, groups: int = 1
) -> nn.Module:
    """A convolution that pads to the same size, and a batch norm."""
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, groups=groups, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class Bottleneck(nn.Module):
    """A residual block whose 3 x 3 convolution has fewer channels."""

    def __init__(self, inputs: int, outputs: int, stride: int, groups: int) -> None:
        super().__init__()
        width = outputs // (4 if groups == 1 else 2)
        self.narrow = conv_norm(inputs, width, 1)
        self.mix = conv_norm(width, width, 3, stride, groups)
        self.widen = conv_norm(width, outputs, 1)
        self.skip = nn.Identity() if inputs == outputs else conv_norm(inputs, outputs, 1, stride)

    def forward(self, x: Tensor) -> Tensor:
        """Adds the block's work to its input."""
        return F.relu(self.widen(F.relu(self.mix(F.relu(self.narrow(x))))) + self.skip(x))


class ResNet50(nn.Module):
    """With 32 groups it is ResNeXt-50 32x4d. Images may be bytes, which the IPU converts."""

    def __init__(self, groups: int = 1, checkpoints: Collection[int] = CHECKPOINTS) -> None:
        super().__init__()
        self.checkpoints = checkpoints
        self.stem = nn.Sequential(conv_norm(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        widths = [64] + [256] * 3 + [512] * 4 + [1024] * 6 + [2048] * 3
        self.blocks = nn.ModuleList(
            Bottleneck(a, b, 2 if b == 2 * a else 1, groups) for a, b in pairwise(widths)
        )
        self.classes = nn.Linear(2048, 1000)

    def forward(self, images: Tensor, labels: Tensor | None = None) -> Tensor:
        """The logits, or with labels the loss."""
        x = self.stem(images.to(self.classes.weight.dtype) / 255)
        for number, block in enumerate(self.blocks):
            x = block(x)
            if number in self.checkpoints:
                x = tilegrad.recomputationCheckpoint(x)
        logits: Tensor = self.classes(x.mean((2, 3)))
        return logits if labels is None else F.cross_entropy(logits, labels)


def micro_batch(size: int) -> tuple[Tensor, ...]:
    """Images and labels of the right shapes."""
    return torch.zeros(size, 3, 224, 224, dtype=torch.uint8), torch.zeros(size, dtype=torch.int64)
