"""A slice spares the layers before it the rows that it drops."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilegrad
from scripts.both_ways import compare, net
from tilegrad_compiler.training import narrowing


@pytest.fixture(autouse=True)
def always_worthwhile(monkeypatch):
    monkeypatch.setattr(narrowing, "_WORTHWHILE", 1)


def members():
    return {"up": nn.Linear(4, 6), "down": nn.Linear(6, 4), "norm": nn.LayerNorm(4), "seen": []}


def block(m, x, middle=F.gelu):
    h = m.norm(m.fc(x).cumsum(1) + x)
    return F.rms_norm(h + m.down(middle(m.up(h))), [4]) * m.norm.weight[None, None]


def hooked(m, x):
    def middle(h):
        h.register_hook(lambda g: g + g.mean())
        return h

    return block(m, x, middle)[:, 0]


CASES = {
    "first": (lambda m, x: block(m, x)[:, 0], True),
    "last two": (lambda m, x: block(m, x)[:, -2:], True),
    "a table by position": (lambda m, x: block(m, x, lambda h: h + x[0, :, :1])[:, 1], False),
    "across rows": (lambda m, x: block(m, x, lambda h: h.softmax(1))[:, 0], False),
    "two slices": (lambda m, x: (y := block(m, x))[:, 0] + y[:, 1], False),
    "hooked": (hooked, False),
}


@pytest.mark.parametrize("name", CASES)
def test_results_and_weights_are_eagers(name):
    forward, is_spared = CASES[name]

    def script(wrap, _):
        step = wrap(model := net(lambda m, x: forward(m, x).sin().mean(), **members()))
        return [step(torch.randn(3, length, 4)) for length in (9, 12, 2)], model.state_dict()

    graph = dict(compare(script).compilationStages(torch.ones(3, 9, 4)))["update"]
    assert ("float32[27,6] = Gemm" not in graph) == is_spared


def test_dropout_draws_the_same(monkeypatch):
    def trained():
        torch.manual_seed(0)
        model = net(lambda m, x: block(m, x, F.dropout)[:, 3].sin().mean(), **members())
        return tilegrad.trainingModel(model)(torch.randn(3, 9, 4)), model.state_dict()

    spared = trained()
    monkeypatch.setattr(narrowing, "_WORTHWHILE", 2**40)
    torch.testing.assert_close(spared, trained())


@pytest.mark.parametrize(
    ("mask", "is_causal"),
    [(lambda x: None, False), (lambda x: (x @ x.mT)[:, None] > 0.5, False), (lambda x: None, True)],
)
def test_attention_is_spared_its_queries(mask, is_causal):
    def forward(m, x):
        q, k, v = (f(x).unflatten(2, (2, -1)).transpose(1, 2) for f in (m.up, m.key, m.value))
        y = F.scaled_dot_product_attention(q, k, v, mask(x), is_causal=is_causal)
        return m.down(y.transpose(1, 2).flatten(2))[:, 1].sin().mean()

    def script(wrap, _):
        step = wrap(model := net(forward, key=nn.Linear(4, 6), value=nn.Linear(4, 6), **members()))
        return [step(torch.randn(3, length, 4)) for length in (9, 12, 2)], model.state_dict()

    stages = compare(script).compilationStages(torch.ones(3, 9, 4))
    assert ("float32[3,2,1,3] = tilegrad.ScaledAttention" in dict(stages)["update"]) != is_causal
    assert "interleaved=1" in stages[-1][1] and "interleaved=0" not in stages[-1][1]
