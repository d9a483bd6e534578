"""Random optimizers, and for those of `tilegrad.optim` a judge made of PyTorch's."""

import math
from typing import NamedTuple

import torch

import tilegrad


class Lamb(torch.optim.Optimizer):
    def __init__(self, groups):
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self):
        for group, w in [(g, w) for g in self.param_groups for w in g["params"]]:
            if w.grad is None:
                continue
            state, (first, second) = self.state[w], group["betas"]
            t = state["t"] = state.get("t", 0) + 1
            m = state["m"] = first * state.get("m", 0) + (1 - first) * w.grad
            v = state["v"] = second * state.get("v", 0) + (1 - second) * w.grad**2
            move = m / (1 - first**t) / ((v / (1 - second**t)).sqrt() + group["eps"])
            move += group["weight_decay"] * w
            w -= group["lr"] * move * (w.norm() / move.norm() if w.any() and move.any() else 1)


class Recipe(NamedTuple):
    kind: str
    groups: list[dict]
    shared: dict | None
    """What only `tilegrad.optim` takes, or None for `torch.optim`."""

    def _grouped(self, weights):
        count = len(self.groups)
        return [
            {"params": weights[i::count], **g} for i, g in enumerate(self.groups[: len(weights)])
        ]

    def compiled(self, weights):
        if self.shared is None:
            return self.eager(weights)
        return getattr(tilegrad.optim, self.kind)(self._grouped(weights), lr=1, **self.shared)

    def eager(self, weights):
        kind = Lamb if self.kind == "LAMB" else getattr(torch.optim, self.kind)
        return kind(self._grouped(weights))

    def clip(self, gradients):
        limit = (self.shared or {}).get("max_grad_norm", math.inf)
        if limit < math.inf:
            factor = (limit / torch.nn.utils.get_total_norm(gradients)).clamp(max=1)
            for g in gradients:
                g *= factor


def _group(d, kind, is_torch):
    """Epsilon is mostly large: under a small one, Adam takes full steps on rounding errors."""
    group = {"lr": d.of(0.01, 0.03), "weight_decay": d.of(0, 0, 0.1)}
    if kind != "LAMB":
        group["maximize"] = d.flag(0.1)
    if kind != "SGD":
        group["eps"] = 1e-8 if d.flag(0.02) else d.of(1e-2, 1e-3)
    if "Adam" in kind or kind == "LAMB":
        group["betas"] = d.of((0.9, 0.999), (0.5, 0.6), (0.0, 0.9))
    match kind:
        case "SGD":
            group["momentum"] = d.of(0, 0.9)
            if group["momentum"]:
                group |= d.of({}, {"nesterov": True}, {"dampening": 0.3 * is_torch})
        case "Adam" | "AdamW":
            group["amsgrad"] = d.flag(0.3)
        case "RMSprop":
            group |= {"alpha": d.of(0.5, 0.9), "momentum": d.of(0, 0.5), "centered": d.flag()}
        case "NAdam" | "RAdam":
            group["decoupled_weight_decay"] = d.flag()
        case "Adagrad":
            group["lr_decay"] = d.of(0, 0.2)
    return group


def random_recipe(d):
    if d.flag(0.7):
        rare = d.of("Adagrad", "Adadelta", "Adamax", "NAdam", "RAdam")
        kind, shared = d.of("SGD", "SGD", "SGD", "Adam", "AdamW", "RMSprop", rare, rare), None
    else:
        kind = d.of("SGD", "SGD", "Adam", "AdamW", "RMSprop", "LAMB")
        shared = {"loss_scaling": d.of(1, 8, 100)}
        if kind not in ("RMSprop", "LAMB") and d.flag():
            shared["max_grad_norm"] = d.of(0.1, 2)
    return Recipe(kind, [_group(d, kind, shared is None) for _ in range(d.of(1, 1, 2, 3))], shared)
