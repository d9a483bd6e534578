import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model, regression
from tilegrad_compiler.core.values import OPERATORS


def network():
    layers = [nn.Conv1d(3, 4, 3), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(), nn.Linear(6, 2)]
    return regression(nn.Sequential(*layers))


def batch():
    return torch.randn(5, 3, 8), torch.randn(5, 4, 2)


def test_it_compares_everything_and_changes_nothing():
    model = network()
    optimizer, before = torch.optim.Adam(model.parameters()), copy.deepcopy(model.state_dict())
    result = tilegrad.verify(model, *batch(), optimizer=optimizer)
    assert result.trained and max(result.errors.values()) < 1e-3
    for what in (
        "the output of body.2 (Tanh)",
        "the gradient at the output of body.0 (Conv1d)",
        "the gradient of body.4.bias",
        "the new value of body.1.running_var",
    ):
        assert what in result.errors
    assert "training step equals eager" in str(result)
    assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not optimizer.state and all(p.grad is None for p in model.parameters())


def test_without_a_loss_it_compares_the_forward_pass():
    result = tilegrad.verify(nn.Sequential(nn.Linear(3, 2), nn.GELU()), input=torch.randn(4, 3))
    assert not result.trained and "the output of 1 (GELU)" in result.errors


@pytest.mark.parametrize(
    "finish",
    [
        lambda y: (F.mse_loss(y, y.detach() + 1), y)[1],
        lambda y: (tilegrad.identity_loss(y, "sum"), y)[1],
    ],
)
def test_a_loss_that_is_not_returned(finish):
    model = Model(lambda m, x: finish(m.w * x), w=torch.randn(3))
    assert "the gradient of w" in tilegrad.verify(model, torch.randn(3)).errors


def test_both_sides_get_the_same_noise():
    def forward(m, x):
        noisy = m.attention(x + torch.randn_like(x))
        return (F.gumbel_softmax(F.dropout(noisy)) * x).sum()

    model = Model(forward, attention=nn.TransformerEncoderLayer(4, 2, 8, dropout=0.5))
    assert tilegrad.verify(model, torch.randn(3, 2, 4)).trained


def test_it_names_the_layer_whose_output_differs():
    class Unsteady(nn.Module):
        def forward(self, x):
            return x * 1.1 if tilegrad.isRunningOnIpu() else x

    model = network()
    model.body[3] = Unsteady()
    with pytest.raises(tilegrad.MismatchError, match=r"first in the output of body.3 \(Unsteady\)"):
        tilegrad.verify(model, *batch())


def test_a_rounding_error_that_flips_a_relu_is_no_difference():
    class Rounded(nn.Module):
        def forward(self, x):
            return x + 1e-9 * tilegrad.isRunningOnIpu()

    body = nn.Sequential(Rounded(), nn.ReLU())
    model = Model(lambda m: m.body(m.w).sum(), body=body, w=torch.tensor([0.0, 1.0]))
    assert tilegrad.verify(model).errors["the gradient of w"] == 0


def test_it_finds_a_wrong_gradient_rule(monkeypatch):
    monkeypatch.setattr(OPERATORS["Tanh"], "gradient", lambda g, y, x: [lambda: g])
    with pytest.raises(tilegrad.MismatchError) as caught:
        tilegrad.verify(network(), *batch())
    assert caught.value.what == "the gradient at the output of body.1 (BatchNorm1d)"


def test_it_finds_a_wrong_update(monkeypatch):
    def wrong(w, g, step, lr, *_, **__):
        return w - g * lr.cast(w.dtype) * 1.1, step + 1

    monkeypatch.setattr(OPERATORS["SgdUpdate"], "expansion", wrong)
    with pytest.raises(tilegrad.MismatchError, match=r"the new value of body.0.weight"):
        tilegrad.verify(network(), *batch(), options=tilegrad.Options().useNativeKernels(False))
