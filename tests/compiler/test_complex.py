"""Complex tensors inside a model, against eager PyTorch."""

import pytest
import torch

import tilegrad
from scripts.both_ways import compare, net


def turns(length):
    angles = torch.outer(torch.arange(length), torch.tensor([1.0, 0.1]))
    return torch.polar(torch.ones_like(angles), angles)


def numbers(m, x):
    return torch.view_as_complex(m.fc(x).reshape(*x.shape[:-1], 2, 2))


CASES = {
    "rotation": lambda m, x: numbers(m, x) * turns(x.shape[1])[None] * 0.5,
    "a table": lambda m, x: numbers(m, x) * m.table[: x.shape[1]].view(1, -1, 2),
    "a buffer": lambda m, x: numbers(m, x) * m.buffer[torch.arange(x.shape[1])],
    "arithmetic": lambda m, x: (
        -(z := numbers(m, x)).exp() / (z.conj_physical() * 2j + 3) - x[..., :2]
    ),
    "parts": lambda m, x: torch.complex((z := numbers(m, x)).imag * z.abs(), z.real),
    "moves": lambda m, x: (
        torch.cat([z := numbers(m, x), z * z], -1).permute(2, 0, -2).unsqueeze(-1)
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_they_train_at_any_size(name):
    def forward(m, x):
        pairs = torch.view_as_real(CASES[name](m, x))
        return pairs, (pairs * torch.tensor([1.0, 2.0])).sin().mean()

    def script(wrap, _):
        model = net(forward, table=turns(9))
        model.register_buffer("buffer", turns(9))
        step = wrap(model)
        return [step(torch.randn(3, length, 4)) for length in (4, 6, 1)], model.fc.weight

    compare(script, traces=2)


@pytest.mark.parametrize(
    "forward", [numbers, lambda m, x: numbers(m, x).sqrt().real, lambda m, x: torch.fft.fft(x).real]
)
def test_other_uses_are_refused(forward):
    with pytest.raises(tilegrad.Error, match="complex"):
        tilegrad.inferenceModel(net(forward))(torch.ones(2, 4))
