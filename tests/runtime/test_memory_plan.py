"""What saves a step's memory changes none of its numbers."""

import copy

import onnx
import torch
from torch import nn
from torch.nn import functional as F

import tilegrad
from judges import check_training, regression
from tilegrad.backends.cpu import executable as cpu
from tilegrad.backends.cpu import forgetting
from tilegrad.backends.cpu.bundling import bundled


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
    graph = onnx.ModelProto.FromString(
        bundled(step._jitted.programs[0].loaded.executable.image.model)
    )
    sizes = [a.i for node in graph.graph.node for a in node.attribute if a.name == "block"]
    return (losses, step.state_dict()), sizes


def test_forgetting_and_bundling_give_the_same_bits(monkeypatch):
    model, x = regression(nn.Sequential(*(Residual() for _ in range(4)))), torch.randn(2, 4, 30, 30)
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 0)
    ours, _ = trained(model, x)
    check_training(copy.deepcopy(model), x, x, steps=1)
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 2**60)
    monkeypatch.setattr(cpu, "bundled", lambda model: model)
    torch.testing.assert_close(ours, trained(model, x)[0], rtol=0, atol=0)


def test_a_network_keeps_about_one_value_for_each_convolution(monkeypatch):
    layers = [nn.Conv2d(4, 4, 3, padding=1, bias=False), nn.BatchNorm2d(4), nn.ReLU()]
    model = regression(nn.Sequential(*(copy.deepcopy(x) for x in layers * 16)))
    x = torch.randn(2, 4, 30, 30)
    assert sum(trained(model, x)[1]) > 31 * x.numel()
    monkeypatch.setattr(forgetting, "_WORTHWHILE", 0)
    assert sum(trained(model, x)[1]) < 24 * x.numel()
