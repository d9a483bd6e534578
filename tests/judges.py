"""Holds compiled steps against eager PyTorch."""

import copy

import torch
from torch import nn
from torch.testing import assert_close
from torch.utils._pytree import tree_leaves

import tilegrad


class Model(nn.Module):
    """A module made of a function `forward(self, ...)` and its members."""

    def __init__(self, function, buffers=None, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            plain = type(member) is torch.Tensor
            setattr(self, name, nn.Parameter(member.clone()) if plain else member)
        for name, buffer in (buffers or {}).items():
            self.register_buffer(name, buffer.clone())

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def regression(body):
    return Model(lambda m, x, y: nn.functional.mse_loss(m.body(x), y), body=body)


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


class Twins:
    """A compiled model and an eager copy of it. The loss is the last tensor that they return."""

    def __init__(self, model, make_optimizer=sgd, options=None, **tolerance):
        self.model, self.eager = model, copy.deepcopy(model)
        self.optimizer = make_optimizer(self.model.parameters())
        self.eager_optimizer = make_optimizer(self.eager.parameters())
        self.step = tilegrad.trainingModel(model, options, self.optimizer)
        self.tolerance = tolerance or {"rtol": 1e-4, "atol": 1e-5}

    def both(self, edit):
        edit(self.model)
        edit(self.eager)

    def check(self, *args, **kwargs):
        self.eager_optimizer.zero_grad()
        eager_args, eager_kwargs = copy.deepcopy((args, kwargs))
        expected = tensors_in(self.eager(*eager_args, **eager_kwargs))
        loss, expected = expected[-1], [y.detach().clone() for y in expected]
        loss.backward()
        self.eager_optimizer.step()
        result = self.step(*args, **kwargs)
        assert_close(tensors_in(result), expected, equal_nan=True, **self.tolerance)
        assert_close(self.model.state_dict(), self.eager.state_dict(), **self.tolerance)
        return result


def tensors_in(nested):
    return [x for x in tree_leaves(nested) if isinstance(x, torch.Tensor)]


def check_training(model, *args, steps=3, make_optimizer=sgd, options=None, **tolerance):
    twins = Twins(model, make_optimizer, options, **tolerance)
    for _ in range(steps):
        twins.check(*copy.deepcopy(args))
    return twins


def batched(iterations=1, accumulation=1, replicas=1):
    options = tilegrad.Options().deviceIterations(iterations).replicationFactor(replicas)
    options.Training.gradientAccumulation(accumulation)
    return options


class Summed(nn.Module):
    """Saved files name this class."""

    def __init__(self):
        super().__init__()
        self.w = nn.Parameter(torch.ones(1))

    def forward(self, x):
        return (self.w * x).sum()
