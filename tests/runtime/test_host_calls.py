"""`CPU` and `ipu_print_tensor`, which call Python in the middle of a step."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.testing import assert_close

import tilegrad
from judges import Model, Twins, batched, check_training


def test_printing_shows_the_value_and_its_gradient_in_every_step(capsys):
    def forward(m, x):
        tilegrad.ipu_print_tensor(x, "unused")
        return (tilegrad.ipu_print_tensor(m.w * x, "y", digits=2, float_format="fixed") * 3).sum()

    model = Model(forward, w=torch.ones(2))
    tilegrad.trainingModel(model, batched(2), torch.optim.SGD([model.w], 0))(torch.arange(4.0))
    lines = [
        "y: (0.00, 1.00)",
        "y_gradient: (3.00, 3.00)",
        "y: (2.00, 3.00)",
        "y_gradient: (3.00, 3.00)",
    ]
    assert capsys.readouterr().err.splitlines() == lines


def test_the_host_runs_any_python():
    seen = []

    def unique_count(x, offset):
        seen.append(x.tolist())
        return {"count": torch.tensor([len(np.unique(x.numpy())) + offset])}

    model = Model(lambda m, x: tilegrad.CPU(unique_count, "count")(x * 2, offset=10)["count"] * 2)
    assert tilegrad.inferenceModel(model, batched(2))(torch.tensor([1, 1, 2, 3])).tolist() == [
        22,
        24,
    ]
    assert seen == [[0, 0], [2, 2], [4, 6]]


def test_a_layer_on_the_host_trains():
    def forward(m, x):
        return tilegrad.CPU(m.outside, "outside")(m.inside(x)).sin().sum()

    outside = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3))
    check_training(Model(forward, inside=nn.Linear(2, 3), outside=outside), torch.randn(4, 2))


class Centred(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.zeros(3))

    def forward(self, x):
        self.mean = self.mean.lerp(x.detach().mean(0), 0.5)
        return (x - self.mean).sin()


@pytest.mark.parametrize("make", [Centred, lambda: spectral_norm(nn.Linear(3, 3))])
def test_a_gradient_reads_the_buffers_that_the_hosts_call_read(make):
    def forward(m, x):
        return tilegrad.CPU(m.outside, "outside")(m.w * x).square().sum()

    check_training(Model(forward, w=torch.ones(3), outside=make()), torch.randn(4, 3))


def test_a_failed_update_leaves_the_buffers_of_a_layer_on_the_host():
    norm = nn.BatchNorm1d(3, affine=False)

    def forward(m, x, labels):
        return nn.functional.cross_entropy(tilegrad.CPU(norm, "norm")(m.w * x), labels)

    step, x = tilegrad.trainingModel(Model(forward, w=torch.ones(3))), torch.randn(2, 3)
    with pytest.raises(tilegrad.Error, match="out of range"):
        step(x, torch.tensor([0, 3]))
    step(x, torch.tensor([0, 2]))
    assert_close(norm.running_mean, 0.1 * x.mean(0))


def test_what_the_host_writes_to_its_input_is_kept():
    def forward(m, x):
        y = m.w * x
        return (tilegrad.CPU(nn.ReLU(inplace=True), "relu")(y) + y.sin()).sum()

    check_training(Model(forward, w=torch.ones(8)), torch.randn(8))


@pytest.mark.parametrize(
    "write",
    [
        lambda x: x.data.mul_(2),
        lambda x: x.detach().numpy().fill(0),
        lambda x: x.any() and x.add_(1),
    ],
)
@pytest.mark.parametrize("simulated", [False, True])
def test_a_write_that_the_dry_run_cannot_see_is_refused(write, simulated):
    def outside(x):
        write(x)
        return x + 1

    model = Model(lambda m: tilegrad.CPU(outside, "f")(m.w).sum(), w=torch.ones(2))
    with pytest.raises(tilegrad.Error, match="f wrote to an argument"):
        tilegrad.trainingModel(model, tilegrad.Options().useIpuModel(simulated))()
    assert model.w.tolist() == [1, 1]


@pytest.mark.parametrize("settings", [{"max_norm": 0.5}, {"sparse": True}])
def test_an_embedding_on_the_host_trains(settings):
    def forward(m, x):
        return tilegrad.CPU(m.table, "table")(x).sin().sum()

    check_training(Model(forward, table=nn.Embedding(5, 3, **settings)), torch.tensor([1, 3, 1]))


@pytest.mark.parametrize("use", [lambda w, x: x * w, lambda w, x: w.exp(), lambda w, x: w])
def test_a_weight_that_the_host_was_not_given_is_refused(use):
    model = Model(lambda m, x: tilegrad.CPU(lambda y: use(m.w, y), "f")(x).sum(), w=torch.ones(2))
    with pytest.raises(tilegrad.Error, match="uses a tensor of the step that it was not given"):
        tilegrad.trainingModel(model)(torch.ones(2))


def directly(f, x):
    return f(x)


def in_loop(f, x):
    return tilegrad.for_loop(3, lambda y: f(y).sin(), [x])[0]


def in_way(f, x):
    return tilegrad.cond(x.sum() > 0, lambda y: f(y).sin(), [x], lambda y: f(y).exp(), [x])[0]


def in_way_in_loop(f, x):
    return in_loop(partial(in_way, f), x)


def in_loop_in_way(f, x):
    return in_way(partial(in_loop, f), x)


def in_recomputed_loop(f, x):
    return tilegrad.recomputationCheckpoint(in_loop(f, x).sin()).sin()


anywhere = pytest.mark.parametrize(
    "place", [directly, in_loop, in_way, in_way_in_loop, in_loop_in_way, in_recomputed_loop]
)


def check_with_equal_draws(model, options=None):
    twins = Twins(model, lambda weights: torch.optim.AdamW(weights, 0.05, eps=0.1), options)
    twins.step.compile(torch.ones(8, 3))
    for seed in range(4):
        x = torch.randn(8, 3) + (-1) ** seed
        with torch.random.fork_rng():
            result = twins.step(x)
            state = torch.get_rng_state()
        twins.eager_optimizer.zero_grad()
        (expected := twins.eager(x)).backward()
        twins.eager_optimizer.step()
        assert state.equal(torch.get_rng_state())
        assert_close(result, expected.detach(), **twins.tolerance)
        assert_close(model.state_dict(), twins.eager.state_dict(), **twins.tolerance)


@anywhere
@pytest.mark.parametrize("simulated", [False, True])
def test_a_gradient_has_the_hosts_draws_and_counts_no_call(place, simulated):
    def forward(m, x):
        return place(tilegrad.CPU(m.outside, "outside"), m.w * x).square().sum()

    outside = nn.Sequential(nn.BatchNorm1d(3), nn.Dropout())
    model = Model(forward, w=torch.ones(3), outside=outside)
    check_with_equal_draws(model, tilegrad.Options().useIpuModel(simulated))


@pytest.mark.parametrize("place", [directly, in_loop, in_way])
def test_so_does_the_gradient_of_a_gradient(place):
    def forward(m, x):
        y = place(tilegrad.CPU(lambda z: nn.functional.dropout(z) ** 2, "outside"), m.w * x / 4)
        return torch.autograd.grad(y.sum(), m.w, create_graph=True)[0].square().sum()

    check_with_equal_draws(Model(forward, w=torch.ones(3)))


@anywhere
def test_a_way_that_the_host_chose_is_the_one_that_trains(place):
    def forward(m, x):
        def chosen(y):
            heads = tilegrad.CPU(lambda _: torch.rand(()) < 0.3, "coin")(y)
            return tilegrad.cond(heads, lambda z: z * m.a, [y], lambda z: z + m.b, [y])[0]

        return place(chosen, x).square().sum()

    check_with_equal_draws(Model(forward, a=torch.ones(3), b=torch.ones(3)))


def test_a_loop_prints_once_in_each_turn(capsys):
    def forward(m, x):
        show = partial(tilegrad.ipu_print_tensor, print_gradient=False)
        return tilegrad.for_loop(3, lambda y: show(y) * m.w, [x])[0].sum()

    tilegrad.trainingModel(Model(forward, w=torch.tensor([2.0])))(torch.ones(1))
    assert capsys.readouterr().err.split() == ["(1)", "(2)", "(4)"]


def test_a_loop_over_constants_calls_the_host_in_every_step():
    add_noise = tilegrad.CPU(lambda x: x + torch.rand(1), "noise")
    step = tilegrad.inferenceModel(Model(lambda m, x: x + in_loop(add_noise, torch.zeros(1))))
    assert step(torch.ones(1)) != step(torch.ones(1))


def test_a_gradient_is_refused_if_the_host_cannot_repeat_itself():
    draws = np.random.default_rng(0)
    scale = tilegrad.CPU(lambda x: x * draws.uniform(), "scale")
    model = Model(lambda m, x: scale(m.w * x).sum(), w=torch.ones(2))
    with pytest.raises(tilegrad.Error, match="scale gave other results when it ran again"):
        tilegrad.trainingModel(model)(torch.ones(2))
    assert model.w.tolist() == [1, 1]
