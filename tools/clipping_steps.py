"""The usual step with AdamW and clipping, by each of the ways in and by their peers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import tilegrad

Step = Callable[[Any, Any], Any]
RATE, LIMIT = 2e-5, 1.0


def _weights(model: nn.Module) -> list[nn.Parameter]:
    return [x for x in model.parameters() if x.requires_grad]


def own_step(model: Any) -> Step:
    optimizer = torch.optim.AdamW(_weights(model), RATE, fused=True)

    def step(x: Tensor, labels: Tensor) -> Any:
        optimizer.zero_grad()
        loss = model(x, labels)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), LIMIT)
        optimizer.step()
        return loss.detach()

    return step


def executor(model: nn.Module) -> Step:
    optimizer = tilegrad.optim.AdamW(_weights(model), RATE, max_grad_norm=LIMIT)
    return tilegrad.trainingModel(model, optimizer=optimizer)


CLIPPING: dict[str, Callable[[Any, nn.Module], Step]] = {
    "trainingModel": lambda _, model: executor(model),
    "jit": lambda _, model: tilegrad.jit(own_step(model)),
    "back end": lambda _, model: own_step(torch.compile(model, backend="tilegrad")),
    "own loop": lambda _, model: own_step(model),
    "Inductor": lambda _, model: own_step(torch.compile(model)),
}
