"""Runs samples from PyTorch's own table of operators, compiled and eagerly."""

import copy
import random
import re
import warnings
from unittest import mock

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import tilegrad

_NO_SINGLE_ANSWER = re.compile(
    r"dropout|rrelu|bernoulli|normal$|^normal|fractional|lowrank|sparse|empty|attention|rand"
    r"|^(cauchy|exponential|geometric|multinomial|uniform)$|resize|jiterator|_scaled_mm"
)
OPERATORS = {op.full_name: op for op in op_db if not _NO_SINGLE_ANSWER.search(op.full_name)}


def _mixing(y):
    return torch.arange(y.numel()).double().sin().to(torch.promote_types(y.dtype, torch.float32))


class Sample(nn.Module):
    """Tensors that need a gradient are weights, and the other tensors are inputs."""

    def __init__(self, function, sample, in_place):
        super().__init__()
        leaves, self.tree = tree_flatten(((sample.input, *sample.args), sample.kwargs))
        self.function, self.in_place, self.inputs = function, in_place, []
        self.weights, self.leaves = nn.ParameterList([torch.ones(())]), []
        for x in leaves:
            if not isinstance(x, torch.Tensor):
                self.leaves.append((None, x))
            else:
                kept = self.weights if x.requires_grad else self.inputs
                self.leaves.append((x.requires_grad, len(kept)))
                kept.append(x.detach().clone())

    def forward(self, *inputs):
        sources = {True: self.weights, False: inputs}
        leaves = [x if kind is None else sources[kind][x] for kind, x in self.leaves]
        (first, *args), kwargs = tree_unflatten(leaves, self.tree)
        results = self.function(first.clone() if self.in_place else first, *args, **kwargs)
        results = [y for y in tree_leaves(results) if isinstance(y, torch.Tensor)]
        terms = [y.flatten() * _mixing(y) for y in results if y.requires_grad]
        loss = self.weights[0] + sum(term.sum() for term in terms)
        return results, tilegrad.identity_loss(loss, "none")


def _eagerly(model):
    results, loss = model(*copy.deepcopy(model.inputs))
    results = [y.detach().clone() for y in results]
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    return [*results, *model.parameters()]


def _compiled(model):
    step = tilegrad.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=1))
    return [*step(*copy.deepcopy(model.inputs))[0], *model.parameters()]


def shuffled_samples(op, dtype, seed, requires_grad=False):
    # The table reads the whole stack to find its test, and again to seed each absent device.
    with (
        mock.patch("inspect.stack", list),
        mock.patch("torch.manual_seed", torch.default_generator.manual_seed),
    ):
        samples = list(op.sample_inputs("cpu", dtype, requires_grad))
    random.Random(seed).shuffle(samples)
    return samples


def comparisons(op, dtype, count, seed=0, in_place=False):
    """For samples that PyTorch takes to finite numbers: a function for our tensors, and its."""
    warnings.simplefilter("ignore")
    learns = op.supports_autograd and dtype in op.supported_backward_dtypes("cpu")
    for sample in shuffled_samples(op, dtype, seed, learns and dtype.is_floating_point):
        if in_place and sample.broadcasts_input:
            continue
        try:
            model = Sample(op.inplace_variant if in_place else op.op, sample, in_place)
            expected = _eagerly(copy.deepcopy(model))
        except Exception:  # the table has samples that are meant for other variants
            continue
        if all(x.layout == torch.strided and x.isfinite().all() for x in expected):
            yield sample, lambda model=model: _compiled(model), expected
            if (count := count - 1) == 0:
                return
