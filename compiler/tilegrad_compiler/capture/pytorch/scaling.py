"""The two kernels of `GradScaler`, which PyTorch does not decompose."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilegrad_compiler.capture.pytorch import private
from tilegrad_compiler.capture.pytorch.stand_ins import StandIns


def _unscale(_: StandIns, gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    for g in gradients:
        found.masked_fill_(~g.isfinite().all(), 1)
        g.mul_(factor.reshape(()))


def _update_scale(
    _: StandIns,
    scale: Tensor,
    successes: Tensor,
    found: Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> Tensor:
    has_failed, is_due = found.reshape(()) != 0, successes + 1 == interval
    grown = (scale * growth).where(is_due & (scale * growth).isfinite(), scale)
    successes.copy_(torch.where(has_failed | is_due, 0, successes + 1))
    return scale.copy_(torch.where(has_failed, scale * backoff, grown))


CALLS: dict[Any, Callable[..., Any]] = {
    private.unscale: _unscale,
    private.update_scale: _update_scale,
}
