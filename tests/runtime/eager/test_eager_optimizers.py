"""Optimizers and schedules against PyTorch's, stepped by hand and compiled."""

import numpy as np
import pytest
import torch

import tilegrad
from runtime.eager.eager_judge import Model, leaves, same
from tilegrad import eager

START = [np.array([1.0, -2, 3]), np.array([[0.5]]), np.array([7.0])]
OPTIMIZERS = [
    ("SGD", {}),
    ("SGD", {"momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"momentum": 0.5, "nesterov": True, "maximize": True}),
    ("Adam", {"weight_decay": 0.1}),
    ("Adam", {"amsgrad": True, "betas": (0.5, 0.6)}),
    ("AdamW", {}),
    ("RMSprop", {}),
    ("RMSprop", {"centered": True, "momentum": 0.4, "weight_decay": 0.1}),
]


def loss_of(a, b, unused):
    return (a * b).sin().sum()


def optimizer_of(T, name, settings, weights):
    groups = [{"params": weights[:1], "lr": 0.2}, {"params": weights[1:]}]
    return getattr(T.optim, name)(groups, lr=0.05, **settings)


def by_hand(optimizer, weights, steps):
    def closure():
        optimizer.zero_grad(set_to_none=False)
        (loss := loss_of(*weights)).backward()
        return loss

    return [optimizer.step(closure) for _ in range(steps)]


def state_of(optimizer):
    return {n: dict(sorted(state.items())) for n, state in optimizer.state_dict()["state"].items()}


@pytest.mark.parametrize(("name", "settings"), OPTIMIZERS, ids=str)
def test_eager_and_compiled_steps_and_resuming_follow_pytorch(name, settings):
    theirs = leaves(torch, START)
    expected = by_hand(judge := optimizer_of(torch, name, settings, theirs), theirs, 6)

    a, b, unused = leaves(eager, START)
    model = Model(lambda m: loss_of(m.a, m.b, m.unused), a=a, b=b, unused=unused)
    weights = list(model.parameters())
    losses = by_hand(first := optimizer_of(eager, name, settings, weights), weights, 2)
    resumed = getattr(eager.optim, name)([{"params": weights[:1]}, {"params": weights[1:]}])
    resumed.load_state_dict(first.state_dict())
    step = tilegrad.trainingModel(model, optimizer=resumed)
    losses += [step(), *by_hand(resumed, weights, 1), step(), step()]
    same([losses, weights, state_of(resumed)], [expected, theirs, state_of(judge)])


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("StepLR", (3, 0.5)),
        ("MultiStepLR", ([2, 2, 5],)),
        ("ExponentialLR", (0.9,)),
        ("CosineAnnealingLR", (4, 0.01)),
        ("LambdaLR", (lambda epoch: 1 / (epoch + 2),)),
    ],
)
def test_schedules(name, arguments):
    def rates(T):
        optimizer = optimizer_of(T, "SGD", {}, leaves(T, START))
        schedule = getattr(T.optim.lr_scheduler, name)(optimizer, *arguments)
        for _ in range(10):
            yield from schedule.get_last_lr()
            optimizer.step()
            schedule.step()
            schedule.load_state_dict(schedule.state_dict())

    assert list(rates(eager)) == pytest.approx(list(rates(torch)))


def test_bad_arguments(T):
    x = T.ones(1, requires_grad=True)
    for refused in [
        lambda: T.optim.SGD([]),
        lambda: T.optim.SGD([x * 2]),
        lambda: T.optim.SGD([x], lr=-1),
        lambda: T.optim.SGD([x], nesterov=True),
        lambda: T.optim.Adam([x], betas=(0.9, 1.0)),
        lambda: T.optim.Adam([{"params": x}, {"params": x}]),
    ]:
        with pytest.raises(ValueError):
            refused()


def test_an_optimizer_of_the_users_own_steps_eagerly_and_compiled():
    class Sign(eager.optim.SGD):
        @eager.no_grad()
        def step(self):
            for weight in self.param_groups[0]["params"]:
                weight -= weight.grad.sign()

    model = Model(lambda m: m.w.square().sum(), w=eager.tensor([3.0, -3]))
    model().backward()
    (optimizer := Sign(model.parameters())).step()
    assert model.w.tolist() == [2, -2]
    tilegrad.trainingModel(model, optimizer=optimizer)()
    assert model.w.tolist() == [1, -1]
