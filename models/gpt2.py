"""GPT-2, marked for a pipeline of IPUs."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilegrad
from models.pipelined import LanguageModel

SMALL = 768, 12, 12
MEDIUM = 1024, 16, 24
LARGE = 1280, 20, 36
"""The width, the heads and the depth."""
DROPOUT = 0.1


class Embeddings(nn.Module):
    """Of words and positions."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words, self.positions = nn.Embedding(vocabulary, width), nn.Embedding(1024, width)

    def forward(self, ids: Tensor) -> Tensor:
        """From [batch, length] to [batch, length, width]."""
        x = self.words(ids) + self.positions.weight[: ids.shape[1]]
        return F.dropout(x, DROPOUT, self.training)


class DecoderLayer(nn.Module):
    """Causal attention and a perceptron, each after a norm."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """The result is a checkpoint."""
        rate = DROPOUT * self.training
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=rate, is_causal=True)
        x = x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), rate)
        x = x + F.dropout(self.down(F.gelu(self.up(self.norm2(x)), approximate="tanh")), rate)
        checkpoint: Tensor = tilegrad.recomputationCheckpoint(x)
        return checkpoint


class Head(nn.Module):
    """The logits are too large to hold twice, so the loss takes `piece` positions at a time."""

    def __init__(self, vocabulary: int, width: int, piece: int) -> None:
        super().__init__()
        self.piece = piece
        self.norm, self.words = nn.LayerNorm(width), nn.Linear(width, vocabulary, bias=False)

    def forward(self, x: Tensor, labels: Tensor) -> Tensor:
        """The mean loss over all positions."""
        logits = self.words(self.norm(x)).flatten(0, 1)
        pieces = zip(logits.split(self.piece), labels.flatten().split(self.piece), strict=True)
        losses = [F.cross_entropy(*piece, reduction="none") for piece in pieces]
        return torch.cat(losses).mean()


class Gpt2(LanguageModel):
    """By default the vocabulary is padded to a multiple of 32."""

    def __init__(
        self, width: int, heads: int, depth: int, vocabulary: int = 50272, loss_piece: int = 128
    ) -> None:
        super().__init__()
        self.embeddings = embeddings = Embeddings(vocabulary, width)
        self.layers = nn.Sequential(*(DecoderLayer(width, heads) for _ in range(depth)))
        self.head = head = Head(vocabulary, width, loss_piece)
        head.words.weight = embeddings.words.weight

    def forward(self, ids: Tensor, labels: Tensor) -> Tensor:
        """The loss. `labels` has each position's next word."""
        loss: Tensor = self.head(self.layers(self.embeddings(ids)), labels)
        return loss


def micro_batch(size: int, length: int) -> tuple[Tensor, ...]:
    """Inputs of the right shapes."""
    return tuple(torch.zeros(size, length, dtype=torch.int64) for _ in range(2))
