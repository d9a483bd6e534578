"""BERT for pre-training, marked for a pipeline of IPUs.

`python -m models.bert [report.html]` estimates BERT-Large on 16 Bow IPUs.
"""

from __future__ import annotations

import sys

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import tilegrad
from models.pipelined import LanguageModel

BASE = 768, 12, 12
LARGE = 1024, 16, 24
"""The width, the heads and the depth."""
DROPOUT = 0.1


class Embeddings(nn.Module):
    """Of words, segments and positions."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.words = nn.Embedding(vocabulary, width)
        self.positions = nn.Embedding(512, width)
        self.segments = nn.Embedding(2, width)
        self.norm = nn.LayerNorm(width)

    def forward(self, ids: Tensor, segments: Tensor) -> Tensor:
        """From [batch, length] to [batch, length, width]."""
        x = self.words(ids) + self.segments(segments) + self.positions.weight[: ids.shape[1]]
        return F.dropout(self.norm(x), DROPOUT, self.training)


class EncoderLayer(nn.Module):
    """Attention and a perceptron, each followed by a norm."""

    def __init__(self, width: int, heads: int, checkpoint: bool) -> None:
        super().__init__()
        self.heads, self.checkpoint = heads, checkpoint
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        """`mask` is added to the attention scores."""
        rate = DROPOUT * self.training
        q, k, v = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        scores = (q * q.shape[-1] ** -0.5) @ k.transpose(-1, -2) + mask
        mixed = F.dropout(scores.softmax(-1), rate) @ v
        x = self.norm1(x + F.dropout(self.out(mixed.transpose(1, 2).flatten(2)), rate))
        x = self.norm2(x + F.dropout(self.down(F.gelu(self.up(x), approximate="tanh")), rate))
        y: Tensor = tilegrad.recomputationCheckpoint(x) if self.checkpoint else x
        return y


class Heads(nn.Module):
    """Predicts the masked words, with the embedding's table, and whether two sentences belong."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.transform, self.norm = nn.Linear(width, width), nn.LayerNorm(width)
        self.words = nn.Linear(width, vocabulary)
        self.pooler, self.sentences = nn.Linear(width, width), nn.Linear(width, 2)

    def forward(self, x: Tensor, masked: Tensor, words: Tensor, follows: Tensor) -> Tensor:
        """The sum of both losses."""
        starts = torch.arange(len(x), device=x.device)[:, None] * x.shape[1]
        hidden = self.transform(x.flatten(0, 1).index_select(0, (masked + starts).flatten()))
        logits = self.words(self.norm(F.gelu(hidden, approximate="tanh")))
        sentences = self.sentences(self.pooler(x[:, 0]).tanh())
        return F.cross_entropy(logits, words.flatten()) + F.cross_entropy(sentences, follows)


class Bert(LanguageModel):
    """With `checkpoints`, each layer's result is kept and its inside recomputed."""

    def __init__(
        self,
        width: int,
        heads: int,
        depth: int,
        vocabulary: int = 30522,
        *,
        checkpoints: bool = True,
    ) -> None:
        super().__init__()
        self.embeddings = embeddings = Embeddings(vocabulary, width)
        self.layers = nn.ModuleList(EncoderLayer(width, heads, checkpoints) for _ in range(depth))
        self.head = head = Heads(vocabulary, width)
        head.words.weight = embeddings.words.weight

    def forward(
        self,
        ids: Tensor,
        segments: Tensor,
        present: Tensor,
        masked: Tensor,
        words: Tensor,
        follows: Tensor,
    ) -> Tensor:
        """The loss. `masked` has the positions of `words`, and `present` is 0 for padding."""
        x = self.embeddings(ids, segments)
        mask = (present.to(x.dtype)[:, None, None] - 1) * 1000
        for layer in self.layers:
            x = layer(x, mask)
        loss: Tensor = self.head(x, masked, words, follows)
        return loss


def micro_batch(size: int, length: int) -> tuple[Tensor, ...]:
    """Inputs of the right shapes, with 15% of the positions masked."""
    shapes = [(size, length)] * 3 + [(size, round(0.15 * length) + 1)] * 2 + [(size,)]
    return tuple(torch.zeros(shape, dtype=torch.int64) for shape in shapes)


if __name__ == "__main__":
    with torch.device("meta"):
        model, inputs = Bert(*LARGE).half(), micro_batch(8, 128)
    options = tilegrad.Options().ipuTarget("bow").replicationFactor(4)
    options.Training.gradientAccumulation(2048)
    options.Precision.setPartialsType(torch.float16)
    options.setAvailableMemoryProportion({"IPU0": 0.15, "IPU1": 0.25, "IPU2": 0.25, "IPU3": 0.25})
    options.TensorLocations.setOptimizerLocation(
        tilegrad.TensorLocationSettings().useOnChipStorage(False).useReplicatedTensorSharding(True)
    )
    model.split([3, 7, 7, 7], options)
    optimizer = tilegrad.optim.LAMB(model.parameters(), accum_type=torch.float16)
    print(report := tilegrad.estimate(model, *inputs, options=options, optimizer=optimizer))
    if len(sys.argv) > 1:
        report.save(sys.argv[1])
