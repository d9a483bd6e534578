"""The simulator's values: what the CPU hides, and what both agree on."""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilegrad
from tests.device_sim.simulated import Calling, Stack, simulator
from tilegrad_compiler.core.values import Array
from tilegrad_sim.numerics.rounding import stochastically_rounded


def run(function, *inputs, options=None):
    return tilegrad.inferenceModel(Calling(function), options or simulator())(*inputs)


def rounding_at_random(seed=0, accumulation=1):
    options = simulator(accumulation=accumulation).randomSeed(seed)
    options.Precision.enableStochasticRounding(True)
    return options


def with_half_partials():
    options = simulator()
    options.Precision.setPartialsType(torch.float16)
    return options


def test_float32_agrees_with_onnxruntime_in_loops_and_with_dropout():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(4, 4, batch_first=True)

        def forward(self, x):
            return F.mse_loss(F.dropout(self.lstm(x)[0], 0.5), x)

    model, x, results = Model(), torch.randn(16, 3, 4), []
    for simulated in (False, True):
        options = simulator(accumulation=2).useIpuModel(simulated).randomSeed(1)
        options.replicationFactor(2).deviceIterations(2)
        step = tilegrad.trainingModel(copy.deepcopy(model), options)
        results.append((step(x), step(x), list(step.parameters())))
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(("scale", "trains"), [(1.0, False), (1024.0, True)])
def test_small_half_gradients_vanish_without_loss_scaling(scale, trains):
    """The gradient is 1e-8, and the smallest float16 is 6e-8."""

    def loss(x, w):
        return tilegrad.identity_loss((w * x).float() * 1e-4, "sum")

    model = Calling(loss, w=torch.zeros(4).half())
    optimizer = tilegrad.optim.SGD(model.parameters(), lr=1e5, loss_scaling=scale)
    tilegrad.trainingModel(model, simulator(), optimizer)(torch.full((4,), 1e-4).half())
    assert model.w.tolist() == pytest.approx([-1e-3 * trains] * 4, rel=0.02)


def descended(options, steps=100):
    """Each update is 1e-4, and the next float16 below 1 is 5e-4 away."""
    model = Calling(lambda x, w: tilegrad.identity_loss(w * x, "sum"), w=torch.ones(512).half())
    step = tilegrad.trainingModel(model, options, torch.optim.SGD(model.parameters(), lr=1e-4))
    for _ in range(steps):
        step(torch.ones(512).half())
    return model.w.detach().float()


def test_small_updates_survive_only_with_stochastic_rounding():
    assert descended(simulator()).eq(1).all()
    assert descended(rounding_at_random()).mean().item() == pytest.approx(0.99, abs=5e-4)


def test_stochastic_rounding_follows_the_seed():
    first, again, other = (descended(rounding_at_random(seed), 5) for seed in (1, 1, 2))
    assert torch.equal(first, again) and not torch.equal(first, other)


def test_poparts_key_turns_stochastic_rounding_on_too():
    (options := simulator().randomSeed(1))._Popart.set("enableStochasticRounding", True)
    assert torch.equal(descended(options, 5), descended(rounding_at_random(1), 5))


def test_each_turn_of_a_loop_rounds_differently():
    def creep(x):
        return tilegrad.for_loop(100, lambda y: y + 1e-4, [x])[0]

    y = run(creep, torch.ones(512).half(), options=rounding_at_random()).float()
    assert y.mean().item() == pytest.approx(1.01, abs=5e-4) and y.max() < 1.03


def test_stochastic_rounding_gives_a_neighbour_in_proportion():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16)
    low, high = halves[:-1].astype(np.float32), halves[1:].astype(np.float32)

    def rounded(x, uniform):
        return stochastically_rounded(Array(x), Array(np.full_like(x, uniform))).data

    for uniform, expected in ((0.0, high), (0.24, high), (0.26, low), (1 - 2**-24, low)):
        np.testing.assert_array_equal(rounded(low + (high - low) / 4, uniform), expected)
        np.testing.assert_array_equal(rounded(-low, uniform), -low)
    special = np.array([np.inf, -np.inf, np.nan, 1e6], np.float32)
    np.testing.assert_array_equal(rounded(special, 0.5), [np.inf, -np.inf, np.nan, np.inf])


def test_float16_rounds_and_overflows_after_each_operator():
    x = torch.tensor([1.0, 60000.0]).half()
    assert run(lambda x: (x + 2048) - 2048, x)[0] == 0
    assert run(lambda x: x * 2 / 2, x).tolist() == [1, float("inf")]


def test_half_partials_lose_what_float_partials_keep():
    a, b = torch.ones(1, 64).half(), torch.full((64, 1), 2.0**-5).half()
    b[0], b[1:16] = 2048, 0
    assert run(torch.matmul, a, b).item() == 2050  # the nearest to 2049.5
    assert run(torch.matmul, a, b, options=with_half_partials()).item() == 2048


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(40, 24), (20, 40)),
        (lambda: nn.Conv2d(36, 40, 3, 2, 1, groups=2), (3, 36, 5, 5)),
        (lambda: nn.ConvTranspose1d(36, 4, 3, 2, groups=2), (3, 36, 5)),
        (lambda: nn.TransformerEncoderLayer(24, 2, 20, 0, "gelu"), (18, 2, 24)),
    ],
)
def test_half_partials_train_as_float32_does_but_for_rounding(layer, shape):
    torch.manual_seed(0)
    layer, x = layer().half(), torch.randn(shape).half()
    model = Calling(lambda x, **_: tilegrad.identity_loss(layer(x * model.gain).sin(), "sum"))
    model.layer, model.gain = layer, nn.Parameter(torch.ones(shape).half())
    judge, gain = copy.deepcopy(layer).float(), torch.ones(shape, requires_grad=True)
    judge(x * gain).sin().sum().backward()
    tilegrad.trainingModel(model, with_half_partials(), torch.optim.SGD(model.parameters(), 1))(x)
    for found, old in zip(
        (model.gain, *layer.parameters()), (gain, *judge.parameters()), strict=True
    ):
        slack = 0.01 * max(1, old.grad.abs().max().item())
        torch.testing.assert_close(found.float(), old - old.grad, rtol=0, atol=slack)


def test_64_bits_are_narrowed():
    big, fine = torch.tensor([2**32 + 5, 2**16]), torch.tensor([1e-10], dtype=torch.float64)
    same, positive, lost = run(lambda i, x: (i + 0, i * i > 0, x + 1 - 1), big, fine)
    torch.testing.assert_close(same, torch.tensor([5, 2**16], dtype=torch.int32))
    torch.testing.assert_close(lost, torch.zeros(1))
    assert positive.tolist() == [True, False]


def test_random_integers_keep_their_range():
    draws = run(lambda x: torch.randint(3, 1000, x.shape), torch.zeros(2000))
    assert 3 <= draws.min() < 20 and 980 < draws.max() < 1000


def test_bfloat16_arguments_become_float32_and_weights_are_refused():
    y = run(lambda x: x + 2**-12, torch.ones(1).bfloat16())
    torch.testing.assert_close(y, torch.tensor([1 + 2**-12]), rtol=0, atol=0)
    with pytest.raises(tilegrad.Error, match="no bfloat16"):
        tilegrad.inferenceModel(Calling(lambda w: w * 2, w=torch.ones(1).bfloat16()), simulator())()


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize(
    ("function", "x"),
    [(lambda x: x * x, 300.0), (lambda x: 1 / x, 0.0), (lambda x: x.sqrt(), -1.0)],
)
def test_floating_point_exceptions_name_the_line(function, x, stochastic):
    options = simulator()
    options.Precision.enableFloatingPointExceptions(True).enableStochasticRounding(stochastic)
    model = tilegrad.inferenceModel(Calling(function), options)
    assert model(torch.ones(1).half()) == 1
    with pytest.raises(tilegrad.Error, match=r"(?s)Floating-point exception.*test_numerics\.py"):
        model(torch.tensor([x]).half())


def test_a_trapped_step_changes_nothing_and_a_sound_one_trains():
    options, model = simulator(), Stack(8, 1)
    options.Precision.enableFloatingPointExceptions(True)
    twin = copy.deepcopy(model)
    step = tilegrad.trainingModel(model, options, torch.optim.Adam(model.parameters()))
    with torch.no_grad():
        model.layers[0][0].weight.fill_(1), twin.layers[0][0].weight.fill_(1)
    with pytest.raises(tilegrad.Error, match="Floating-point exception"):
        step(torch.full((2, 8), 1e38))
    step(x := torch.randn(2, 8))
    twin(x).backward()
    torch.optim.Adam(twin.parameters()).step()
    torch.testing.assert_close(model.state_dict(), twin.state_dict())


def test_a_masks_infinity_is_no_exception():
    options, x = simulator(), torch.randn(1, 1, 4, 4).half()
    options.Precision.enableFloatingPointExceptions(True)

    def attend(x):
        return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    torch.testing.assert_close(run(attend, x, options=options), attend(x), rtol=0.01, atol=0.01)


def test_constants_raise_no_exception():
    options = simulator()
    options.Precision.enableFloatingPointExceptions(True)
    y = run(lambda x: x + torch.arange(2.0).log().exp(), torch.ones(2), options=options)
    assert y.tolist() == [1, 2]


def test_both_ways_of_a_branch_are_narrowed():
    def choose(flag, i):
        return tilegrad.cond(flag, lambda i: i * i > 0, [i], lambda i: i + 1 > 0, [i])[0]

    model = tilegrad.inferenceModel(Calling(choose), simulator())
    assert [model(torch.tensor(flag), torch.tensor(2**16)).item() for flag in (True, False)] == [
        False,
        True,
    ]
