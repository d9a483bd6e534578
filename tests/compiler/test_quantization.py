"""Fake quantization, as functions and as the layers of `torch.ao`."""

import pytest
import torch
from torch import nn
from torch.ao import quantization as ao
from torch.ao.quantization._learnable_fake_quantize import _LearnableFakeQuantize

import tilegrad
from judges import Model, Twins, check_training

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore:.*reduce_range")


@pytest.mark.parametrize(
    "quantize",
    [
        lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, 0.25, -2, -8, 7),
        lambda x, s, z: torch.fake_quantize_per_tensor_affine(x.half(), 0.25, 3, 0, 15).float(),
        lambda x, s, z: torch.fake_quantize_per_tensor_affine(x, s[0].detach(), z[0].int(), -8, 7),
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s.detach(), z.int(), 0, -8, 7),
        lambda x, s, z: torch.fake_quantize_per_channel_affine(x, s.detach(), z.detach(), 0, -8, 7),
        lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(x, s[:1], z[:1], -8, 7),
        lambda x, s, z: torch._fake_quantize_learnable_per_tensor_affine(x, s[2:], z[2:], -8, 7),
        lambda x, s, z: torch._fake_quantize_learnable_per_channel_affine(x, s, z, 0, -8, 7, 0.5),
    ],
)
def test_functions(quantize):
    def forward(m, x):
        return (y := quantize(m.w, m.scale, m.zero)), (y * x).mean()

    grid = {"scale": torch.tensor([0.25, 0.3, 0.2]), "zero": torch.tensor([-2.2, 0.0, 2.7])}
    w = torch.cat([torch.randn(3, 40) * 2, torch.arange(-20, 20).expand(3, -1) / 8], 1)
    check_training(Model(forward, w=w, **grid), torch.randn(3, 80), steps=1)


SYMMETRIC = {"dtype": torch.qint8, "quant_min": -8, "quant_max": 7}
CHANNELS = {"qscheme": torch.per_channel_symmetric, **SYMMETRIC}


def learnable():
    return _LearnableFakeQuantize(ao.MovingAverageMinMaxObserver, 0, 15, use_grad_scaling=True)


@pytest.mark.parametrize(
    "make",
    [
        ao.FakeQuantize,
        lambda: ao.FakeQuantize(ao.MinMaxObserver, qscheme=torch.per_tensor_symmetric, **SYMMETRIC),
        lambda: ao.FakeQuantize(ao.PerChannelMinMaxObserver, **CHANNELS),
        lambda: ao.FakeQuantize(ao.MovingAveragePerChannelMinMaxObserver, **CHANNELS),
        ao.default_fixed_qparams_range_neg1to1_fake_quant,
        ao.FusedMovingAvgObsFakeQuantize,
        ao.default_fused_wt_fake_quant,
        ao.default_fused_per_channel_wt_fake_quant,
        lambda: ao.FusedMovingAvgObsFakeQuantize(qscheme=torch.per_tensor_symmetric),
        learnable,
    ],
)
def test_layers_follow_their_switches(make):
    def forward(m, x):
        return (y := m.quantize(m.w)), (y * x).sum()

    twins = Twins(Model(forward, w=torch.randn(3, 8), quantize=make()))
    for edit in (id, id, ao.disable_observer, ao.disable_fake_quant, ao.enable_observer):
        twins.both(lambda m, edit=edit: edit(m.quantize))
        twins.check(torch.randn(3, 8))


def test_a_scale_is_learned():
    model = Model(
        lambda m, x: m.quantize(m.w * x).sin().sum(), w=torch.randn(9), quantize=learnable()
    )
    twins = check_training(model, torch.randn(9), steps=1)
    twins.both(lambda m: m.quantize.enable_param_learning())
    for _ in range(2):
        twins.check(torch.randn(9))


def test_a_model_that_is_prepared_for_quantization():
    net = nn.Sequential(ao.QuantStub(), nn.Linear(4, 5), nn.ReLU(), nn.Linear(5, 2))
    net.qconfig = ao.get_default_qat_qconfig("x86")
    model = Model(lambda m, x: m.net(x).square().mean(), net=ao.prepare_qat(net))
    check_training(model, torch.randn(6, 4))


def test_an_average_of_unknown_shape_is_refused():
    layer = ao.FakeQuantize(ao.MovingAveragePerChannelMinMaxObserver, **CHANNELS)
    with pytest.raises(tilegrad.Error, match="Call the model once"):
        tilegrad.inferenceModel(layer)(torch.randn(3, 4))
