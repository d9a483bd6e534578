"""Trains a model beside its eager copy, called as Hugging Face's docs call it."""

import copy
from functools import partial

import torch
from torch.testing import assert_close
from torch.utils._pytree import tree_map_only

import tilegrad


def check_follows_eager(model, make_batch, rate, steps=20, is_chaotic=False):
    """Every loss agrees, and so does the way that each weight and buffer has come.

    A chaotic model may also be as far from eager as eager is from itself in float64, twice over.
    """
    start, eager = copy.deepcopy(model.state_dict()), copy.deepcopy(model)
    twins = [eager, *[copy.deepcopy(model).double()] * is_chaotic]
    optimizers = [torch.optim.SGD(m.parameters(), rate, momentum=0.9) for m in (model, *twins)]
    step = tilegrad.trainingModel(model, optimizer=optimizers[0])
    for _ in range(steps):
        batch = make_batch()
        result, (expected, *_) = step(**batch), map(partial(_step, batch), twins, optimizers[1:])
        assert type(result) is type(expected) and result.keys() == expected.keys()
        assert_close(result["loss"], expected["loss"].detach(), rtol=1e-3, atol=1e-4)
    got, want, precise = (m.state_dict() for m in (model, eager, twins[-1]))
    for name, x in want.items():
        gap, way, spread = ((x.double() - y[name]).norm() for y in (got, start, precise))
        assert gap <= 0.02 * way + 2 * spread + 1e-6 * (x.double().norm() + 1), name
    assert any(not x.equal(start[name]) for name, x in model.named_parameters())
    return step


def _step(batch, model, optimizer):
    dtype = next(model.parameters()).dtype
    result = model(
        **tree_map_only(torch.Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, batch)
    )
    optimizer.zero_grad()
    result["loss"].backward()
    optimizer.step()
    return result
