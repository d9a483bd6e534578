"""Random operators, against scipy's distributions."""

import numpy as np
import pytest
import torch
from scipy import stats
from torch import distributions, nn

import tilegrad
from judges import Model

N = 20000


def sampled(draw):
    return tilegrad.inferenceModel(Model(lambda m, ones: draw(ones)))(torch.ones(N)).numpy()


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda x: torch.normal(x, x * 2), stats.norm(1, 2)),
        (lambda x: x.clone().normal_(3, 0.5), stats.norm(3, 0.5)),
        (lambda x: x.clone().exponential_(2), stats.expon(scale=0.5)),
        (lambda x: x.clone().cauchy_(1, 2), stats.cauchy(1, 2)),
        (lambda x: x.clone().log_normal_(0, 0.5), stats.lognorm(0.5)),
        (lambda x: distributions.Gamma(x * 0.3, 1).sample(), stats.gamma(0.3)),
        (lambda x: distributions.Gamma(x * 40, 1).sample(), stats.gamma(40)),
        (lambda x: distributions.Beta(x * 2, x * 5).sample(), stats.beta(2, 5)),
        (lambda x: nn.functional.rrelu(-x, 0.1, 0.3, training=True), stats.uniform(-0.3, 0.2)),
    ],
)
def test_continuous(draw, law):
    assert stats.kstest(sampled(draw), law.cdf).pvalue > 1e-3


@pytest.mark.parametrize(
    ("draw", "law"),
    [
        (lambda x: torch.randint(-3, 4, x.shape), stats.randint(-3, 4)),
        (lambda x: x.clone().random_(5), stats.randint(0, 5)),
        (lambda x: torch.randperm(N)[: N // 2] % 1000, stats.randint(0, 1000)),
        (lambda x: x.clone().geometric_(0.3), stats.geom(0.3)),
        (lambda x: torch.poisson(x * 3), stats.poisson(3)),
        (lambda x: torch.poisson(x * 50), stats.poisson(50)),
        (lambda x: torch.binomial(x * 12, x * 0.8), stats.binom(12, 0.8)),
        (lambda x: torch.binomial(x * 200, x * 0.3), stats.binom(200, 0.3)),
        (lambda x: torch.tensor([1.0, 2, 1]).multinomial(N, True), stats.binom(2, 0.5)),
        (
            lambda x: (x[:, None] * torch.tensor([1, 2, 1])).multinomial(2)[:, 0],
            stats.binom(2, 0.5),
        ),
        (
            lambda x: nn.functional.dropout2d(x.view(1, -1, 1, 1), 0.2).flatten() > 0,
            stats.bernoulli(0.8),
        ),
    ],
)
def test_discrete(draw, law):
    samples = sampled(draw).astype(float)
    values = np.unique(samples)
    below = np.searchsorted(np.sort(samples), values, "right") / len(samples)
    assert abs(below - law.cdf(values)).max() < 2 / np.sqrt(len(samples))


def test_a_permutation_has_each_number_once():
    assert np.array_equal(np.sort(sampled(lambda x: torch.randperm(N))), np.arange(N))


@pytest.mark.parametrize(
    ("law", "slope"),
    [
        (lambda a: distributions.Gamma(a, 2), 0.5),
        (lambda a: distributions.Beta(a, torch.tensor(3.0)), 3 / 25),
        (lambda a: distributions.Normal(a, a), 1),
    ],
)
def test_reparametrized_samples_give_the_slope_of_the_mean(law, slope):
    model = Model(lambda m: law(m.a).rsample((N,)).mean(), a=torch.tensor(2.0))
    tilegrad.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), 1))()
    assert 2 - model.a.item() == pytest.approx(slope, rel=0.03)


def test_dropout_between_recurrent_layers_differs_from_step_to_step():
    step = tilegrad.inferenceModel(nn.GRU(2, 3, num_layers=2, dropout=0.5))
    first, second = (step(torch.ones(4, 1, 2))[1] for _ in range(2))
    assert first[0].equal(second[0]) and not first[1].equal(second[1])
