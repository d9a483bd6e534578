"""A vision transformer with attention pooling, for inference on one IPU."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PATCH = 14


def attend(q: Tensor, k: Tensor, v: Tensor, heads: int) -> Tensor:
    """On [batch, positions, width]."""
    q, k, v = (x.unflatten(-1, (heads, -1)).transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


def perceptron(width: int, hidden: int) -> nn.Module:
    """After a norm."""
    up, down = nn.Linear(width, hidden), nn.Linear(hidden, width)
    return nn.Sequential(nn.LayerNorm(width), up, nn.GELU("tanh"), down)


class Block(nn.Module):
    """Attention and a perceptron, each after a norm."""

    def __init__(self, width: int, heads: int, hidden: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.perceptron = perceptron(width, hidden)

    def forward(self, x: Tensor) -> Tensor:
        """Adds the work of both to its input."""
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        x = x + self.out(attend(q, k, v, self.heads))
        y: Tensor = x + self.perceptron(x)
        return y


class Vit(nn.Module):
    """From images of `positions` patches to one vector each."""

    def __init__(self, depth: int, width: int, heads: int, hidden: int, positions: int) -> None:
        super().__init__()
        self.heads, self.patches = heads, nn.Conv2d(3, width, PATCH, PATCH)
        self.positions = nn.Parameter(torch.zeros(positions, width))
        self.blocks = nn.Sequential(*(Block(width, heads, hidden) for _ in range(depth)))
        self.norm, self.probe = nn.LayerNorm(width), nn.Parameter(torch.zeros(1, 1, width))
        self.q, self.kv, self.out = (nn.Linear(width, n * width) for n in (1, 2, 1))
        self.perceptron = perceptron(width, hidden)

    def forward(self, images: Tensor) -> Tensor:
        """One learnt query pools the positions."""
        x = self.blocks(self.patches(images).flatten(2).transpose(1, 2) + self.positions)
        k, v = self.kv(self.norm(x)).chunk(2, -1)
        pooled = self.out(attend(self.q(self.probe).expand(len(x), -1, -1), k, v, self.heads))[:, 0]
        y: Tensor = pooled + self.perceptron(pooled)
        return y
