"""Runs a script in eager PyTorch and compiled, and compares what it returns."""

import random
import re

import numpy as np
import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import batched, tensors_in


def net(forward, **members):
    """With a layer `fc`. Plain tensors stay plain attributes."""
    model = type("Net", (nn.Module,), {"forward": forward})()
    for name, member in {"fc": nn.Linear(4, 4), **members}.items():
        setattr(model, name, member)
    return model


def scaled(factor, **members):
    """Its loss is multiplied by `factor(model)`."""
    return net(lambda m, x: m.fc(x).square().mean() * factor(m), **members)


def eagerly(model, iterations=1, accumulation=1, optimizer=None):
    optimizer, pieces = (
        optimizer or torch.optim.SGD(model.parameters(), 0.1),
        iterations * accumulation,
    )

    def step(*args):
        for i in range(pieces):
            piece = [x.chunk(pieces)[i] if pieces > 1 and torch.is_tensor(x) else x for x in args]
            (tensors_in(result := model(*piece))[-1] / accumulation).backward()
            if (i + 1) % accumulation == 0:
                optimizer.step()
                optimizer.zero_grad()
        return result

    return step


def counts(step):
    """How often it has been compiled, and traced."""
    text = step.explain()
    programs = len(re.findall("^Program", text, re.MULTILINE))
    return programs, programs + sum(map(int, re.findall(r"no new program: (\d+)", text)))


def compare(script, compiles=None, traces=None):
    """`script(wrap, x)`, within these counts for its last executor. Gives that."""
    found, steps = [], []

    def compiled(model, iterations=1, accumulation=1, optimizer=None):
        optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
        steps.append(tilegrad.trainingModel(model, batched(iterations, accumulation), optimizer))
        return steps[-1]

    for wrap in (eagerly, compiled):
        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        found.append((script(wrap, torch.randn(8, 4)), random.random(), np.random.rand()))
    assert_close(found[1], found[0], rtol=1e-4, atol=1e-5)
    programs, traced = counts(steps[-1])
    assert programs <= (compiles or programs) and traced <= (traces or traced), steps[-1].explain()
    return steps[-1]


def as_eager(compiles=None, traces=None):
    """Makes a test of a script."""

    def make(script):
        return lambda: compare(script, compiles, traces) and None

    return make
