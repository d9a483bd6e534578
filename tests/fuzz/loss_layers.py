"""Losses, as functions `(draw, x)` of [batch, features]."""

import torch
import torch.nn.functional as F


def target(d, x):
    return (d.tokens[:, :1] + d.buffer(x.shape[1])).sin()


def labels(d, x):
    return d.tokens[:, 0] % x.shape[1]


def reduced(d, loss, *args, **kwargs):
    return loss(*args, reduction=d.of("mean", "mean", "sum", "none"), **kwargs).mean()


def regression(d, x):
    loss = d.of(F.mse_loss, F.l1_loss, F.smooth_l1_loss, F.huber_loss, F.soft_margin_loss)
    return reduced(d, loss, x, target(d, x))


def cross_entropy(d, x):
    weight = d.buffer(x.shape[1]).abs() + 0.1 if d.flag(0.3) else None
    settings = {"weight": weight, "label_smoothing": d.of(0, 0, 0.2)}
    if d.flag(0.2):
        return reduced(d, F.cross_entropy, x, target(d, x).softmax(1), **settings)
    is_ignored = (d.tokens[:, -1] < d.of(0, 2)) & (torch.arange(len(x)) > 0)
    return reduced(d, F.cross_entropy, x, labels(d, x).masked_fill(is_ignored, -100), **settings)


def per_position(d, x):
    x = d.ranked(x, d.of(3, 4))
    classes = d.positions(x.shape[1], *x.shape[2:])
    if d.flag():
        return reduced(d, F.cross_entropy, x, classes)
    return reduced(d, F.nll_loss, x.log_softmax(1), classes)


def binary(d, x):
    chance = target(d, x).abs()
    if d.flag():
        return reduced(d, F.binary_cross_entropy, x.tanh().sigmoid(), chance)
    weight = d.of(None, d.buffer(x.shape[1]).abs())
    return reduced(d, F.binary_cross_entropy_with_logits, x, chance, pos_weight=weight)


LOSSES = {f.__name__: f for f in (regression, cross_entropy, per_position, binary)} | {
    "divergence": lambda d, x: F.kl_div(x.log_softmax(1), target(d, x).abs(), reduction="sum"),
    "margin": lambda d, x: reduced(d, F.multi_margin_loss, x, labels(d, x), d.of(1, 2)),
    "gaussian": lambda d, x: F.gaussian_nll_loss(x, target(d, x), x.cos() + 1.5),
    "weighted_mean": lambda d, x: (x * target(d, x)).mean(),
}
