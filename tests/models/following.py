"""Trains a model beside its eager copy, called as Hugging Face's docs call it."""

import copy

import torch
from torch.testing import assert_close

import tilegrad


def check_follows_eager(model, make_batch, rate, steps=20):
    """Every loss agrees, and so does the way that each weight and buffer has come."""
    eager, start = copy.deepcopy(model), copy.deepcopy(model.state_dict())
    optimizers = [torch.optim.SGD(m.parameters(), rate, momentum=0.9) for m in (model, eager)]
    step = tilegrad.trainingModel(model, optimizer=optimizers[0])
    for _ in range(steps):
        batch = make_batch()
        result, expected = step(**batch), eager(**batch)
        assert type(result) is type(expected) and result.keys() == expected.keys()
        assert_close(result["loss"], expected["loss"].detach(), rtol=1e-3, atol=1e-4)
        optimizers[1].zero_grad()
        expected["loss"].backward()
        optimizers[1].step()
    for (name, got), want in zip(model.state_dict().items(), eager.state_dict().values(), strict=True):
        way, rounding = (want - start[name]).double().norm(), 1e-6 * (want.double().norm() + 1)
        assert (got - want).double().norm() <= 0.02 * way + rounding, name
    assert any(not x.equal(start[name]) for name, x in model.named_parameters())
