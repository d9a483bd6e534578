"""`poptorch._utils`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import torch


def combine_batch_tensors_gen(batches: Sequence[Sequence[torch.Tensor]]) -> Iterator[torch.Tensor]:
    """Joins the batches' first tensors, then their second ones, and so on."""
    for tensors in zip(*batches, strict=True):
        yield torch.cat([x if x.ndim else x[None] for x in tensors])
