"""The kernels for a GPU, each held against PyTorch on the CPU.

`make test-cuda` runs them on one. `test_emulated.py` runs them on a stand-in.
"""

import copy

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilegrad
from compiler.operator_cases import CASES
from compiler.test_operators import assert_same, pytorch, values_and_gradients
from cuda.training import adam, gpu_off
from graphs import program_of
from judges import Model, Twins
from tilegrad.backends.cuda.backend import Cuda
from tilegrad.frontends import gpus
from tilegrad_compiler.core.values import Array

BATCHES = 8
"""Several operators are one program, since compiling takes most of the time."""


@pytest.mark.parametrize("batch", range(BATCHES))
def test_every_operator_and_its_gradient(gpu, batch):
    cases = CASES[batch::BATCHES]
    arrays = [case.arrays(np.float32) for case in cases]

    def all_of_them(*inputs):
        given = iter(inputs)
        return [y for x in cases for y in values_and_gradients(x)(*(next(given) for _ in x.inputs))]

    flat = [np.array(x, order="C") for each in arrays for x in each]
    executable = Cuda(gpus.gpu_for(gpu)).load(program_of(all_of_them, list(map(Array, flat))))
    for _ in range(3):  # launched, recorded and replayed
        found = executable.run(flat, np.asarray)
        executable.finish()
        results = (np.asarray(found[f"y{i}"]) for i in range(len(found)))
        for case, each in zip(cases, arrays, strict=True):
            with gpu_off():
                expected = pytorch(case, each)
            assert_same([next(results) for _ in expected], expected, 2e-5)


def check(gpu, function, *inputs, calls=1, **tolerance):
    """Its results and gradients, against PyTorch's in float64."""

    def with_gradients(*xs):
        ys = function(*xs)
        ys = ys if isinstance(ys, tuple) else (ys,)
        total = sum(y.float().flatten().cos().sum() for y in ys if y.requires_grad)
        gradients = (
            torch.autograd.grad(total, [x for x in xs if x.requires_grad])
            if ys[0].requires_grad
            else ()
        )
        return [y.detach() for y in (*ys, *gradients)]

    def leaves(convert):
        return [convert(x).requires_grad_(x.is_floating_point()) for x in copy.deepcopy(inputs)]

    expected = with_gradients(*leaves(lambda x: x.double() if x.is_floating_point() else x))
    step, tolerance = tilegrad.jit(with_gradients), tolerance or {"rtol": 1e-4, "atol": 1e-4}
    for _ in range(calls):
        found = step(*leaves(lambda x: x.to(gpu)))
        assert_close(
            found, expected, check_dtype=False, check_device=False, equal_nan=True, **tolerance
        )


@pytest.mark.parametrize(
    "shape, axes",
    [
        ((3, 70001), 1),
        ((2051, 40), 0),
        ((6, 5, 36, 36), (0, 2, 3)),
        ((37, 1028), 1),
        ((5, 33, 3, 7), (1, 3)),
        ((9, 130, 3), 1),
        ((300, 301), (0, 1)),
    ],
    ids=str,
)
def test_reductions_in_every_layout(gpu, shape, axes):
    def reduced(x):
        centered = x - x.mean(axes, keepdim=True)
        return centered * centered.amax(axes, keepdim=True), (x > 0).sum(axes), x.amin(axes)

    check(gpu, reduced, torch.randn(shape), rtol=1e-3, atol=2e-2)


def test_moves_whose_axes_straddle_each_other(gpu):
    def moved(x, rows):
        y = x.permute(2, 0, 1).reshape(5, 42).t().reshape(14, 15)[1::3, 2:]
        z = torch.cat([F.pad(y, (2, 1, 0, 1), value=3.0), x.view(-1)[:96].view(6, 16).exp()], 1)
        return z[rows].flip(0) * z.sum(0), z.argmax(1), z.gather(1, rows[:, None].abs())

    check(gpu, moved, torch.randn(6, 7, 5), torch.tensor([5, -1, 0, 2]))


@pytest.mark.parametrize(
    "settings", [(2,), (3, 2, 1), (3, 1, 1, 1), ((2, 3), 2, 1, 2, True)], ids=str
)
def test_max_pooling_with_ties_and_nan(gpu, settings):
    x = torch.randn(2, 3, 9, 10).relu()
    x[1, 2, 4, 4] = torch.nan
    check(gpu, lambda x: F.max_pool2d(x, *settings, return_indices=True), x)


@pytest.mark.parametrize(
    "kind, settings",
    [
        (nn.LSTM, {"bidirectional": True}),
        (nn.GRU, {"bidirectional": True}),
        (nn.RNN, {}),
        (nn.LSTM, {"hidden_size": 136, "bias": False}),
        (nn.GRU, {"hidden_size": 90}),
    ],
    ids=["LSTM", "GRU", "a loop", "a wide LSTM", "a wide GRU"],
)
def test_recurrent_layers(gpu, kind, settings):
    def forward(self, x):
        y, last = self.layer(x)
        return y, y.square().mean() + sum(state.sin().mean() for state in last)

    twins = Twins(Model(forward, layer=kind(5, **{"hidden_size": 7} | settings)).to(gpu))
    for shape in (6, 3), (6, 3), (6, 3), (4, 2):
        twins.check(torch.randn(*shape, 5, device=gpu))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_attention(gpu, dtype):
    def attend(x, mask):
        q, k, v = x.unflatten(-1, (3, 2, 8)).permute(2, 0, 3, 1, 4)
        attention = F.scaled_dot_product_attention
        return attention(q, k, v, is_causal=True), attention(q, k, v, mask[:, None, None])

    allowance = 1e-4 if dtype == torch.float32 else 8 * torch.finfo(dtype).eps
    x, mask = torch.randn(3, 12, 48).to(dtype), torch.rand(3, 12) < 0.7
    check(gpu, attend, x, mask, rtol=allowance, atol=allowance)


def test_dropout_draws_what_it_draws_on_the_cpu(gpu):
    def forward(self, x):
        q = F.dropout(self.fc(x), 0.3)[:, None]
        y = F.scaled_dot_product_attention(q, q, q, dropout_p=0.2) + torch.rand_like(q)
        return y, y.square().mean()

    model, x = Model(forward, fc=nn.Linear(8, 8)), torch.randn(5, 120, 8)
    steps = [
        tilegrad.trainingModel(
            twin, tilegrad.Options().randomSeed(2**40 + 7), adam(twin.parameters())
        )
        for twin in (copy.deepcopy(model).to(gpu), model)
    ]
    for _ in range(4):
        with gpu_off():
            expected = steps[1](x)
        assert_close(steps[0](x.to(gpu)), expected, check_device=False, rtol=1e-4, atol=1e-4)


def test_state_that_is_written_from_other_state(gpu):
    def shuffle(a, b, c):
        old = a.clone()
        a.copy_(b.t() + a), b.copy_(old), c.copy_(c.flip(0) + c[0])

    state = [torch.randn(shape, device=gpu) for shape in ((70, 70), (70, 70), (5000,))]
    expected, step = copy.deepcopy(state), tilegrad.jit(lambda: shuffle(*state))
    for _ in range(3):
        step(), shuffle(*expected)
        assert_close(state, expected)


def test_weights_and_arguments_at_odd_addresses(gpu):
    model = Model(lambda self, x: (self.w * x).square().mean(), w=torch.randn(4096)).to(gpu)
    twins = Twins(model, adam)
    model.w.data = torch.cat([model.w.data[:1], model.w.data])[1:]
    for _ in range(3):
        twins.check(torch.randn(4097, device=gpu)[1:])


def test_a_network_on_images_of_any_size_and_on_none(gpu):
    layers = nn.Sequential(
        *(nn.Conv2d(2, 6, 3, 2, 1), nn.GroupNorm(2, 6), nn.GELU(), nn.MaxPool2d(2)),
        nn.ConvTranspose2d(6, 4, 2, 2, groups=2),
    )
    forward = lambda self, x: (y := self.layers(x), y.square().sum() / 100)  # noqa: E731
    twins = Twins(Model(forward, layers=layers).to(gpu), rtol=1e-3, atol=1e-4)
    for rows, size in (2, 8), (3, 11), (4, 14), (3, 11), (3, 11), (4, 14), (0, 9):
        twins.check(torch.randn(rows, 2, size, size, device=gpu))
