"""The plain attributes that `forward` reads: host edits to them, and state kept in them."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import tilegrad
from judges import Model, check_training


class Configured(nn.Module):
    of_the_class = 1

    def __init__(self):
        super().__init__()
        self.w, self.squash = nn.Parameter(torch.ones(2)), nn.Tanh()
        self.config = SimpleNamespace(beta=1.0, parts={"kl": 1.0, "other": 0}, steps=0)
        self.gains, self.shares, self.log = [1.0], {0: 1.0}, []

    def forward(self, x):
        self.log.append(None)
        factor = self.config.beta * self.config.parts["kl"] * sum(self.gains) * self.shares[0]
        return self.squash(self.w * x).sum() * factor * self.of_the_class * getattr(self, "new", 1)


@pytest.mark.parametrize(
    "edit",
    [
        lambda m: setattr(m, "new", 3),
        lambda m: setattr(m, "of_the_class", 3),
        lambda m: setattr(m.squash, "forward", torch.sin),
        lambda m: setattr(m.config, "beta", 3.0),
        lambda m: m.config.parts.update(kl=3.0),
        lambda m: m.shares.update({0: 3.0}),
        lambda m: m.gains.append(3.0),
    ],
)
def test_an_edit_to_what_forward_reads_reaches_the_next_call(edit):
    twins = check_training(Configured(), x := torch.randn(2))
    twins.both(edit)
    twins.check(x)


def test_an_edit_beside_what_forward_reads_compiles_nothing():
    step = tilegrad.trainingModel(model := Configured())
    step(x := torch.randn(2))
    model.config.steps += 1
    model.config.parts["other"] += 1
    model.log.clear()
    step(x)
    assert not model.log


@pytest.mark.parametrize("keep", [nn.Module.__setattr__, nn.Module.register_buffer])
def test_state_that_forward_creates_draws_a_warning(keep):
    def forward(m, x):
        if not hasattr(m, "first"):
            keep(m, "first", x * 1)
        return (m.w * m.first).sum()

    with pytest.warns(UserWarning, match="reads and then changes Model.first"):
        tilegrad.trainingModel(Model(forward, w=torch.ones(2)))(torch.ones(2))


def test_tracing_leaves_the_model_as_it_was():
    def forward(m, x):
        m.last = m.norm(x)
        assert tilegrad.isRunningOnIpu()
        return m.last.sum()

    model = Model(forward, norm=nn.BatchNorm1d(2))
    weight = model.norm.weight
    tilegrad.trainingModel(model).compile(torch.randn(4, 2))
    assert not hasattr(model, "last") and not tilegrad.isRunningOnIpu()
    assert model.norm.weight is weight and model.norm.num_batches_tracked == 0


def test_state_in_a_plain_attribute_draws_a_warning():
    def forward(m, x):
        m.calls += 1
        return (m.w * x * m.calls).sum()

    with pytest.warns(UserWarning, match="Model.calls"):
        tilegrad.trainingModel(Model(forward, w=torch.ones(2), calls=0))(torch.ones(2))
