"""Compiled eager modules serve many sizes and values from a few traces."""

import copy

import numpy as np
import pytest

import tilegrad
from runtime.eager.eager_judge import Model, listed, same
from scripts.both_ways import counts
from tilegrad import eager
from tilegrad.eager import nn
from tilegrad.eager.nn import functional as F

SHAPES = [(6, 5), (3, 7), (1, 4), (5, 1), (1, 1), (4, 4), (2, 9)]


def traces_for(function, shapes=SHAPES):
    """Trains compiled and eagerly, and compares. `function(model, x)` ends with the loss."""

    def forward(model, x):
        *results, y = listed(function(model, x))
        return *results, tilegrad.identity_loss(y.sin(), "sum")

    eager.manual_seed(0)
    layers = {
        "fc": nn.Linear(4, 4),
        "table": nn.Embedding(5, 4),
        "conv": nn.Conv1d(4, 2, 3, 2, 1),
        "attention": nn.MultiheadAttention(4, 2, batch_first=True),
    }
    ours, theirs = Model(forward, **layers), Model(forward, **copy.deepcopy(layers))
    step = tilegrad.trainingModel(ours, optimizer=eager.optim.SGD(ours.parameters(), lr=0.01))
    optimizer = eager.optim.SGD(theirs.parameters(), lr=0.01)
    for shape in shapes:
        expected = theirs(x := eager.randn(*shape, 4))
        expected[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
        actual = step(x)
        same(actual[-1], expected[-1], 1e-4, 1e-4)
        for got, want in zip(actual[:-1], expected[:-1], strict=True):
            assert type(got) is type(want) and np.allclose(got, want, 1e-4, 1e-5)
    same(ours.state_dict(), theirs.state_dict(), 1e-4, 1e-5)
    return counts(step)[1]


def written_in_place(m, x):
    y = m.fc(x)
    y[:, 0] *= 2
    y.transpose(0, 1)[-1].mul_(3)
    return y


def routed(m, x):
    y = eager.zeros_like(x)
    for chosen in (x[..., 0] > 1, x[..., 0] <= 1):
        y[chosen] = m.fc(x[chosen])
    return y


class Doubled(eager.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, g):
        return g * 2 / g.size(1)


FREE = {
    "len": lambda m, x: m.fc(x) / len(x) * (1 / x.numel()),
    "isinstance": lambda m, x: m.fc(x) * (2 if isinstance(x.shape[1], int) else 1),
    "reshape": lambda m, x: m.fc(x).transpose(0, 1).reshape(-1, x.size(0), 2).flatten(1).cumsum(1),
    "slices": lambda m, x: eager.cat([m.fc(x)[:, 1:], x[:, :-1], x[:, -1, None]], 1).cumsum(1),
    "creation": lambda m, x: m.fc(x) * eager.arange(x.size(1))[:, None] + eager.ones(x.shape),
    "stack": lambda m, x: eager.stack([m.fc(x), x]).repeat_interleave(2, 1).cumsum(1),
    "attention": lambda m, x: m.attention(x, x, x)[0],
    "convolution": lambda m, x: F.interpolate(m.conv(x.mT), scale_factor=2),
    "loss": lambda m, x: F.mse_loss(m.fc(x), x) + F.cross_entropy(m.fc(x[:, 0]), x[:, 0].argmax(1)),
    "embedding": lambda m, x: m.table(x.argmax(2)),
    "in place": written_in_place,
    "function": lambda m, x: Doubled.apply(m.fc(x)),
    "returned": lambda m, x: (x.size(0) * 2, x.size(1) / 2, x.max().item(), m.fc(x)),
    "mask": lambda m, x: m.fc(x[x[..., 0] > 1]),
    "routing": routed,
    "item": lambda m, x: m.fc(x) * x.max().item() + (x > 0).sum().item(),
    "one_hot": lambda m, x: m.fc(x).sum() * F.one_hot((x > 1).sum(2)).float().mean(),
}


@pytest.mark.parametrize("name", FREE)
def test_the_second_trace_serves_all_sizes(name):
    assert traces_for(FREE[name]) == 2


def shared_for_some_sizes(m, x):
    y = m.fc(x).transpose(0, 1)
    y.reshape(-1, 4).mul_(2)
    return y


ASKING = {
    "equal sizes": lambda m, x: m.fc(x) * (2 if x.size(0) == x.size(1) else 3),
    "key": lambda m, x: m.fc(x) * {4: 2}.get(x.size(1), 3),
    "text": lambda m, x: m.fc(x) * (2 if "4" in f"{x.shape}" else 3),
    "strides": lambda m, x: m.fc(x) * (x.stride(0) % 3) * (1 + x.transpose(0, 1).is_contiguous()),
    "loop": lambda m, x: sum(m.fc(row) for row in x),
    "numpy": lambda m, x: m.fc(x) * float(np.sqrt(x.size(1))),
    "branch": lambda m, x: m.fc(x) * (2 if (x > 2).any() else 3),
    "view or copy": shared_for_some_sizes,
}


@pytest.mark.parametrize("name", ASKING)
def test_what_the_model_asks_is_guarded(name):
    assert traces_for(ASKING[name]) <= len(SHAPES)
