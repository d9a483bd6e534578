"""How a language model whose head shares the embedding's table is spread over IPUs."""

from __future__ import annotations

from collections.abc import Sequence

from torch import nn

import tilegrad


class LanguageModel(nn.Module):
    """Has `embeddings`, `layers` and a `head`, which run in that order."""

    embeddings: nn.Module
    layers: nn.ModuleList | nn.Sequential
    head: nn.Module

    def split(self, layers_per_ipu: Sequence[int], options: tilegrad.Options) -> None:
        """Marks a pipeline. The head comes back to IPU 0, where the table that it shares is."""
        tilegrad.BeginBlock(self.embeddings, "embeddings", 0)
        ipus = (ipu for ipu, count in enumerate(layers_per_ipu) for _ in range(count))
        for number, (layer, ipu) in enumerate(zip(self.layers, ipus, strict=True)):
            tilegrad.BeginBlock(layer, f"layer {number}", ipu)
        tilegrad.BeginBlock(self.head, "head", 0)
        options.setExecutionStrategy(tilegrad.PipelinedExecution(tilegrad.AutoStage.AutoIncrement))
