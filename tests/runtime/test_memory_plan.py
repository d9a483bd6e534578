"""What saves a step's memory changes none of its numbers."""

import copy
import gc
import tracemalloc

import pytest
import torch
from torch import nn
from torch.nn import functional as F

import tilegrad
from judges import check_training, regression
from tilegrad.backends.cpu import executable as cpu
from tilegrad.backends.cpu import forgetting
from tilegrad.backends.cpu.bundling import bundled
from tilegrad.backends.cpu.library import release_memory


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU())
        self.second = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.GroupNorm(2, 4))
        self.third = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4))

    def forward(self, x):
        return F.relu(self.third(self.second(self.first(x))) + x)


def trained(model, x):
    step = tilegrad.trainingModel(copy.deepcopy(model))
    losses = [step(x, x) for _ in range(2)]
    return losses, step.state_dict()


def arena_after(model, x, options=None):
    return arena_of(tilegrad.trainingModel(copy.deepcopy(model), options), x, x)


def arena_of(step, *batch):
    step(*batch)
    gc.collect()  # a session that goes takes the arena with it
    release_memory()
    step(*batch)
    return release_memory()


def peak_of(function, *arguments):
    """In Python's and numpy's memory."""
    tracemalloc.start()
    try:
        function(*arguments)
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_forgetting_and_bundling_give_the_same_bits(monkeypatch):
    model, x = regression(nn.Sequential(*(Residual() for _ in range(4)))), torch.randn(2, 4, 30, 30)
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 0)
    ours = trained(model, x)
    check_training(copy.deepcopy(model), x, x, steps=1)
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 2**60)
    monkeypatch.setattr(cpu, "bundled", lambda *given, one_by_one: bundled(*given, True))
    torch.testing.assert_close(ours, trained(model, x), rtol=0, atol=0)


def test_a_network_keeps_about_one_value_for_each_convolution(monkeypatch):
    layers = [nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()]
    model = regression(nn.Sequential(*(copy.deepcopy(x) for x in layers * 16)))
    x = torch.randn(16, 4, 64, 64)
    assert 16 * x.nbytes < arena_after(model, x) < 24 * x.nbytes
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 2**60)
    assert arena_after(model, x) > 31 * x.nbytes


def test_a_transformers_norms_and_gelus_are_repeated(monkeypatch):
    layers = [nn.LayerNorm(128), nn.Linear(128, 128), nn.GELU(), nn.Linear(128, 128)]
    model = regression(nn.Sequential(*(copy.deepcopy(x) for x in layers * 16)))
    x = torch.randn(16, 128, 128)
    ours = trained(model, x)
    assert 32 * x.nbytes < arena_after(model, x) < 44 * x.nbytes
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 2**60)
    assert arena_after(model, x) > 63 * x.nbytes
    torch.testing.assert_close(ours, trained(model, x), rtol=0, atol=0)


@pytest.mark.parametrize(("accumulation", "replicas"), [(3, 1), (1, 2), (2, 2)])
def test_micro_batches_add_their_gradients_in_place(accumulation, replicas):
    model = regression(nn.Sequential(*(nn.Linear(300, 300) for _ in range(12))))
    options = tilegrad.Options().replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    weights = sum(weight.nbytes for weight in model.parameters())
    assert weights < arena_after(model, torch.randn(12, 300), options) < 2.3 * weights


def test_an_update_reads_a_bfloat16_gradient_where_it_lies():
    model = regression(nn.Sequential(*(nn.Linear(300, 300, bias=False) for _ in range(12))))
    weights = sum(weight.nbytes for weight in model.parameters())
    with torch.autocast("cpu", torch.bfloat16):
        assert weights / 2 < arena_after(model, torch.randn(12, 300)) < 0.8 * weights


def clipping(model, optimizer):
    def step(x):
        optimizer.zero_grad()
        model(x, x).backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
        return norm

    return step


@pytest.mark.parametrize("is_narrow", [False, True])
def test_clipping_makes_no_copy_of_the_gradients(is_narrow):
    model = regression(nn.Sequential(*(nn.Linear(300, 300, bias=False) for _ in range(12))))
    gradients, x = sum(w.nbytes for w in model.parameters()) / (1 + is_narrow), torch.randn(12, 300)
    optimizer = tilegrad.optim.AdamW(model.parameters(), 0.1, max_grad_norm=0.01)
    with torch.autocast("cpu", torch.bfloat16, enabled=is_narrow):
        step = tilegrad.trainingModel(model, optimizer=optimizer)
        assert gradients < arena_of(step, x, x) < 1.5 * gradients


def test_jit_clips_the_gradients_where_it_leaves_them():
    model, x = (
        regression(nn.Sequential(*(nn.Linear(300, 300) for _ in range(12)))),
        torch.randn(4, 300),
    )
    models = model, copy.deepcopy(model)
    ours, theirs = (clipping(m, torch.optim.SGD(m.parameters(), 9, momentum=0.9)) for m in models)
    ours = tilegrad.jit(ours)
    assert arena_of(ours, x) < sum(weight.nbytes for weight in model.parameters()) / 4
    theirs(x), theirs(x)
    torch.testing.assert_close(ours(x), theirs(x))
    for a, b in zip(*(m.parameters() for m in models), strict=True):
        torch.testing.assert_close((a, a.grad * 1e3), (b, b.grad * 1e3))


def test_long_causal_attention_compiles_without_its_mask():
    class Long(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    assert peak_of(tilegrad.inferenceModel(Long()).compile, torch.zeros(1, 1, 8192, 4)) < 8192**2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_every_nth_iteration_alone_is_stored(dtype):
    class Spread(nn.Module):
        def forward(self, x):
            return x.to(dtype).expand(-1, 2**16)

    options = tilegrad.Options().deviceIterations(50).outputMode(tilegrad.OutputMode.EveryN, 20)
    step, x = tilegrad.inferenceModel(Spread(), options), torch.arange(50.0)[:, None]
    assert step(x).equal(wanted := Spread()(x[19::20]))
    assert peak_of(step, x) + arena_of(step, x) < 4 * wanted.nbytes
