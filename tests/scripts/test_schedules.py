"""Python numbers that the host changes before every call."""

import math

import numpy as np
import pytest
import torch
from torch import nn

import tilegrad
from tests.scripts.both_ways import compare, net

BETAS = [0.1, 0.2, 0.3, 0.1, 0.5, 0.6]


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.clone()

    @staticmethod
    def backward(context, g):
        return -g * context.strength, None


def in_place(h, beta):
    view = h[0]
    view *= beta
    return h


FOLLOWED = {
    "product": lambda h, beta: beta * h + h * beta,
    "mixture": lambda h, beta: (1 - beta) * h + h.sin() / (beta**2 + 1) - beta,
    "on the left": lambda h, beta: beta - h + beta / (h.square() + 1),
    "scalar": lambda h, beta: h.mean() * -beta,
    "capped": lambda h, beta: h * min(beta, 10) if isinstance(beta, int | float) and beta else h,
    "gradient": Reversal.apply,
    "unused": lambda h, beta: h,
}
NOT_FOLLOWED = {
    "in C": lambda h, beta: h * math.exp(beta),
    "numpy": lambda h, beta: h * np.cos(beta),
    "operand": lambda h, beta: h.clamp(max=beta),
    "slope": lambda h, beta: nn.functional.leaky_relu(h, beta),
    "text": lambda h, beta: h * float(f"{beta:.1f}"),
    "exact type": lambda h, beta: h * beta if type(beta) is float else h,
    "in place": in_place,
    "on the host": lambda h, beta: tilegrad.CPU(torch.mul, "product")(h, beta),
    "half": lambda h, beta: (h.detach().round().half() * beta).float() + h,
}


def annealed(use, betas=BETAS, iterations=1):
    def script(wrap, x):
        model, losses = net(lambda m, x: use(m.fc(x), m.beta).square().mean()), []
        step = wrap(model, iterations)
        for model.beta in betas:
            losses.append(step(x).item())
            assert type(model.beta) is type(betas[0])
        return losses, model.state_dict()

    return script


@pytest.mark.parametrize("name", FOLLOWED)
def test_arithmetic_and_comparisons_need_no_more_traces(name):
    compare(annealed(FOLLOWED[name]), compiles=2, traces=2)


@pytest.mark.parametrize("betas", [range(1, 6), np.linspace(0.1, 1, 5)], ids=["int", "numpy"])
def test_so_do_other_numbers_and_device_iterations(betas):
    compare(annealed(lambda h, n: h * (n / 10), betas, iterations=2), compiles=2, traces=2)


@pytest.mark.parametrize("name", NOT_FOLLOWED)
def test_other_uses_need_traces_but_no_more_programs(name):
    compare(annealed(NOT_FOLLOWED[name]), compiles=2)


def test_a_comparison_that_flips_is_traced():
    compare(annealed(lambda h, beta: h * beta if beta < 0.35 else h.sin() + beta), 3, traces=3)


def test_a_division_by_zero_is_pythons_error():
    def script(wrap, x):
        step = wrap(net(lambda m, x, beta: m.fc(x).mean() * (1 / beta)))
        losses = [step(x, beta).item() for beta in BETAS]
        with pytest.raises(Exception, match="division by zero"):
            step(x, 0.0)
        return losses

    compare(script, compiles=2, traces=2)


@pytest.mark.parametrize("keep", [lambda beta: beta * 2, lambda beta: [beta]])
def test_a_number_that_is_kept_or_returned_is_a_plain_one(keep):
    def forward(m, x, beta=1.0):
        m.last = keep(beta)
        return {"beta": beta, "loss": m.fc(x).mean() * beta}

    def script(wrap, x):
        step = wrap(model := net(forward))
        seen = [(step(x, beta)["beta"], model.last) for beta in BETAS]
        assert all(type(x) is float for x in torch.utils._pytree.tree_leaves(seen))
        return seen

    compare(script, compiles=2)


def test_an_argument_may_fall_back_to_its_default():
    def script(wrap, x):
        step = wrap(net(lambda m, x, beta=2.0: m.fc(x).square().mean() * beta))
        return [step(x, *given).item() for given in ([0.1], [0.2], [0.3], [], [4], [0.5])]

    compare(script)
