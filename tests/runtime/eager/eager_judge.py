"""Holds a function of tensors against PyTorch, finite differences and its compiled form."""

import numpy as np
import torch

import tilegrad
from tilegrad import eager


def as_numpy(x):
    return x.detach().numpy()


def same(actual, expected, rtol=1e-7, atol=1e-9):
    """Equal in shape, type and elements. Either side may be of either library, or nested."""
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, (tuple, list)):
        for a, b in zip(actual, expected, strict=True):
            same(a, b, rtol, atol)
    elif isinstance(expected, (torch.Tensor, eager.Tensor)):
        np.testing.assert_allclose(as_numpy(actual), as_numpy(expected), rtol, atol, strict=True)
    else:
        assert actual == expected


def leaves(T, arrays):
    return [T.tensor(a, requires_grad=a.dtype.kind == "f") for a in arrays]


def listed(result):
    return list(result) if isinstance(result, (tuple, list)) else [result]


def weighted_sum(T, results):
    """A loss to which each element adds in its own way, or None if nothing has a gradient."""
    terms = [
        (y * T.tensor(np.cos(np.arange(y.numel()) + i).reshape(tuple(y.shape)))).sum()
        for i, y in enumerate(results)
        if getattr(y, "requires_grad", False)
    ]
    return sum(terms) if terms else None


def run(T, function, arrays):
    inputs = leaves(T, arrays)
    results = listed(function(T, *inputs))
    if (loss := weighted_sum(T, results)) is not None:
        loss.backward()
    gradients = [T.zeros_like(x) if x.grad is None else x.grad for x in inputs]
    return results, [getattr(y, "requires_grad", None) for y in results], gradients


def check_against_pytorch(function, arrays):
    """`function(library, *tensors)` gives the same results and gradients on both."""
    same(run(eager, function, arrays), run(torch, function, arrays))


def check_derivatives(function, arrays):
    def bound(*tensors):
        return function(eager, *tensors)

    inputs = leaves(eager, arrays)
    if weighted_sum(eager, listed(bound(*inputs))) is not None:
        assert eager.autograd.gradcheck(bound, inputs)
        assert eager.autograd.gradgradcheck(bound, inputs)


class Model(eager.nn.Module):
    """A module made of a function `forward(self, ...)` and its members."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            setattr(self, name, eager.nn.Parameter(member) if eager.is_tensor(member) else member)

    def forward(self, *args, **kwargs):
        return self.function(self, *args, **kwargs)


def check_compiled(function, arrays):
    """A compiled step of SGD with a rate of 1 moves the weights by their eager gradients."""
    expected, _, gradients = run(eager, function, arrays)
    inputs = leaves(eager, arrays)
    floats = {f"w{i}": x for i, x in enumerate(inputs) if x.requires_grad}

    def forward(model, *given):
        results = listed(
            function(eager, *(getattr(model, f"w{i}", x) for i, x in enumerate(given)))
        )
        loss = weighted_sum(eager, results)
        return results, None if loss is None else tilegrad.identity_loss(loss, "none")

    model = Model(forward, **floats)
    if weighted_sum(eager, expected) is None:
        step = tilegrad.inferenceModel(model)
    else:
        step = tilegrad.trainingModel(model, optimizer=eager.optim.SGD(model.parameters(), lr=1))
    same(step(*(x.detach().clone() for x in inputs))[0], expected)
    for x, start, gradient in zip(inputs, arrays, gradients, strict=True):
        if x.requires_grad:
            same(eager.tensor(start) - x, gradient)


def check_everything(function, arrays):
    check_against_pytorch(function, arrays)
    check_derivatives(function, arrays)
    check_compiled(function, arrays)
