"""Random operators follow their distributions, and never repeat by accident."""

import pytest
import torch
import torch.nn.functional as F

import tilegrad
from judges import Model


def two_dropouts(m):
    first, second = F.dropout(m.w, 0.5), F.dropout(m.w, 0.5)
    return first, second, first.sum()


def compiled(options=None):
    model = Model(two_dropouts, w=torch.ones(10000))
    return tilegrad.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=1))


def test_masks_are_independent_and_the_gradient_uses_the_same_one():
    step, masks = compiled(), []
    for _ in range(3):
        first, second, _ = step()
        assert torch.equal(1 - step.w, first)
        step.w.data.fill_(1)
        masks += [first, second]
    masks = torch.stack(masks)
    assert masks.unique().tolist() == [0, 2]
    assert (masks.mean(1) - 1).abs().max() < 0.04
    assert (masks.corrcoef() - torch.eye(6)).abs().max() < 0.04


def test_the_seed_decides_the_stream():
    def first_mask(seed, native=True):
        return compiled(tilegrad.Options().randomSeed(seed).useNativeKernels(native))()[0]

    assert torch.equal(first_mask(1), first_mask(1, native=False))
    assert not torch.equal(first_mask(1), first_mask(2))


def test_without_a_seed_the_hosts_generator_decides():
    def first_masks(seed):
        torch.manual_seed(seed)
        steps = compiled(), compiled()
        return torch.stack([step()[0] for step in steps])

    assert torch.equal(masks := first_masks(1), first_masks(1))
    assert not torch.equal(masks[0], first_masks(2)[0]) and not torch.equal(*masks)


def test_a_model_that_draws_nothing_leaves_the_hosts_generator_alone(tmp_path):
    step = tilegrad.trainingModel(Model(lambda m: m.w.sum(), w=torch.ones(1)))
    before = torch.get_rng_state()
    step(), step.saveCheckpoint(tmp_path / "state")
    assert torch.equal(before, torch.get_rng_state())


def test_the_stream_goes_on_after_destroy():
    step = tilegrad.inferenceModel(Model(lambda m: torch.rand(9)))
    first = step()
    step.destroy()
    assert not torch.equal(first, step())


@pytest.mark.parametrize(
    "draw",
    [
        torch.rand_like,
        torch.randn_like,
        lambda x: torch.empty(x.shape).uniform_(-3, 2),
        lambda x: torch.bernoulli(x * 0.3),
        lambda x: F.dropout(x, 0.2),
        lambda x: F.dropout1d(x.view(200, -1, 1), 0.2),
    ],
)
def test_distribution(draw):
    x = torch.ones(40000)
    ours, theirs = (
        tilegrad.inferenceModel(Model(lambda m, x: draw(x)))(x).flatten(),
        draw(x).flatten(),
    )
    # The two-sample Kolmogorov-Smirnov statistic, at a significance of about 1 in 10,000.
    points = torch.cat([ours, theirs]) + 1e-5
    below = [torch.searchsorted(s.sort().values, points) / len(s) for s in (ours, theirs)]
    assert (below[0] - below[1]).abs().max() < 0.016
    assert torch.stack([ours[1:], ours[:-1]]).corrcoef()[0, 1].abs() < 0.02
