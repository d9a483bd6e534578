"""Runs a script with and without the line that compiles it, and compares what it returns."""

import random

import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from scripts.both_ways import counts


def network(*more):
    return nn.Sequential(nn.Linear(4, 8), *more, nn.Tanh(), nn.Linear(8, 3))


def batches(count=4, rows=8):
    return [(torch.randn(rows, 4), torch.randint(3, (rows,))) for _ in range(count)]


def gradients(*models):
    return [p.grad for model in models for p in model.parameters()]


def compare(script, compiles=None, traces=None, options=None):
    """`script(jit)`, within these counts for its last function. Gives that."""
    found, made = [], []

    def jit(function):
        made.append(tilegrad.jit(function, options))
        return made[-1]

    for wrap in (lambda function: function, jit):
        torch.manual_seed(0), random.seed(0)
        found.append((script(wrap), random.random()))
    assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)
    programs, traced = counts(made[-1])
    assert 0 < programs <= (compiles or programs), made[-1].explain()
    assert traced <= (traces or traced), made[-1].explain()
    return made[-1]


def as_eager(compiles=None, traces=None):
    """Makes a test of a script."""
    return lambda script: lambda: compare(script, compiles, traces) and None
