"""`forward` seeds, saves and restores PyTorch's generator."""

import pytest
import torch
import torch.nn.functional as F
from torch import manual_seed
from torch.testing import assert_close

import tilegrad
from judges import Model, check_training


def seeded(m, x):
    manual_seed(3)
    y = F.dropout((m.w * x).t(), 0.5).t() + torch.randn_like(x) + torch.empty(6).uniform_()
    y = F.scaled_dot_product_attention(y, y, y, dropout_p=0.3)
    return y[torch.randperm(4)] * torch.randint(5, (6,)) * torch.full((6,), 0.7).bernoulli()


def test_draws_after_a_seed_are_eagers():
    model = Model(lambda m, x: (y := seeded(m, x), y.mean()), w=torch.randn(4, 6))
    twins = check_training(model, x := torch.randn(4, 6))
    twins.eager(x)
    expected = torch.rand(3)
    twins.step(x)
    assert_close(torch.rand(3), expected)


def test_the_steps_own_stream_goes_on_after_a_fork():
    def forward(m, p):
        before = torch.rand(64)
        with torch.random.fork_rng():
            torch.manual_seed(1)
            first = p.bernoulli(), p.bernoulli()
            torch.manual_seed(1)
            again = p.bernoulli()
        return before, *first, again, torch.rand(64)

    step = tilegrad.inferenceModel(Model(forward), tilegrad.Options().randomSeed(0))
    state = torch.get_rng_state()
    one, two = (step(torch.full((64,), 0.5)) for _ in range(2))
    assert list(map(torch.equal, one, two)) == [False, True, True, True, False]
    assert [torch.equal(one[i], one[j]) for i, j in ((1, 3), (1, 2), (0, 4))] == [1, 0, 0]
    assert torch.equal(torch.get_rng_state(), state)


def test_a_restored_state_repeats_its_draws():
    def forward(m, x):
        state = torch.get_rng_state()
        first = F.dropout(x)
        torch.set_rng_state(state)
        return first, F.dropout(x), F.dropout(x)

    step = tilegrad.inferenceModel(Model(forward))
    first, again, other = step(torch.ones(64))
    assert torch.equal(first, again) and not torch.equal(first, other)
    assert not torch.equal(first, step(torch.ones(64))[0])


def test_a_seed_in_a_loop_is_refused():
    def body(x):
        torch.manual_seed(0)
        return [x.bernoulli()]

    with pytest.raises(tilegrad.Error, match="inside for_loop"):
        tilegrad.inferenceModel(Model(lambda m, x: tilegrad.for_loop(2, body, [x])))(torch.ones(2))


def test_verify_gives_host_calls_the_same_numbers():
    def noisy(y):
        return F.dropout(y) * torch.rand_like(y)

    def forward(m, x):
        return (tilegrad.CPU(noisy, "noisy")(m.w * x) * torch.randn_like(x)).sum()

    report = tilegrad.verify(Model(forward, w=torch.randn(32)), torch.randn(32))
    assert "equals eager" in str(report)


def test_a_seed_that_would_fix_the_next_calls_earlier_draws_is_refused():
    def forward(m, x):
        y = F.dropout(x)
        torch.manual_seed(0)
        return y

    with pytest.raises(tilegrad.Error, match=r"(?s)fork_rng.*manual_seed\(0\)"):
        tilegrad.inferenceModel(Model(forward))(torch.ones(2))
