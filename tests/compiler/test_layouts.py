"""Traced tensors have eager's strides, by which `contiguous` and `reshape` alias or copy."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model

LAYOUTS = [
    lambda x: x.mT.contiguous().mT,
    lambda x: x.contiguous(memory_format=torch.channels_last),
    lambda x: x.permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
]
BINARY = [
    *(torch.copysign, torch.floor_divide, torch.ldexp, torch.logaddexp, torch.heaviside),
    *(torch.logical_and, torch.logical_or, torch.logical_xor, torch.xlogy, torch.special.xlog1py),
    torch.normal,
    lambda a, b: torch.div(a, b, rounding_mode="floor"),
]
UNARY = [
    lambda m, x: F.batch_norm(x, None, None, training=True),
    lambda m, x: F.batch_norm(x[0], torch.zeros(3), torch.ones(3)),
    lambda m, x: F.pad(x, (1, 1, 1, 1), "reflect"),
    lambda m, x: F.pad(x, (1, 1, 1, 1), "replicate"),
    lambda m, x: F.max_pool1d(x[0], 2),
    lambda m, x: F.max_unpool2d(x, x.long(), 2),
    lambda m, x: F.binary_cross_entropy(x, x.contiguous(), reduction="none"),
    lambda m, x: F.nll_loss(x, x[:, 0].long(), reduction="none"),
    lambda m, x: F.channel_shuffle(x, 2),
    lambda m, x: F.one_hot(x.long(), 2),
    lambda m, x: m.lstm(x[0])[0],
    lambda m, x: m.gru(x[0])[0],
]


@pytest.mark.parametrize("lay_out", LAYOUTS)
def test_strides(lay_out):
    def forward(m, plain):
        x = lay_out(plain)
        results = [f(a, b) for f in BINARY for a, b in ((x, plain), (plain, x))]
        results += [f(m, x) for f in UNARY]
        return [[n for n, size in zip(y.stride(), y.shape) if size > 1] for y in results]  # noqa: B905

    model = Model(forward, lstm=nn.LSTM(5, 2, batch_first=True), gru=nn.GRU(5, 2))
    x = torch.rand(2, 4, 3, 5)
    expected = model(x)
    model.function = lambda m, x: (x, forward(m, x))
    assert tilegrad.inferenceModel(model)(x)[1] == expected


def test_a_write_after_contiguous_reaches_what_it_does_in_eager():
    def forward(m, x):
        y = m.gru(x)[0]
        h = y.mT // (y.mT.contiguous().abs() + 0.1)
        return y.contiguous().relu_() + y, h.contiguous().relu_() + h

    model, x = Model(forward, gru=nn.GRU(5, 2, batch_first=True)), torch.randn(2, 4, 5)
    with torch.no_grad():
        assert_close(tilegrad.inferenceModel(model)(x), model(x))
