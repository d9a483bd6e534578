"""Inference with float8 weights and products."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch import nn

import tilegrad
from tests.device_sim.simulated import Calling, held, simulator
from tilegrad_compiler.core.values import Array
from tilegrad_sim.numerics.rounding import through_float8


def options_for(use, target="c600"):
    (options := simulator(target)).Precision.setFloat8(use)
    return options


def narrowed(x):
    """The IPU's 1-4-3 format is ml_dtypes' with a bias of 8 and a single zero."""
    data = np.asarray(x.detach() if torch.is_tensor(x) else x, np.float32)
    scale = 2 ** (np.floor(np.log2(abs(data).max() / 240)) + 1)
    return torch.tensor((data / scale).astype(ml_dtypes.float8_e4m3fnuz).astype(np.float32) * scale)


@pytest.mark.parametrize("limit", [1e-3, 1, 239, 6e4])
def test_every_float16_is_rounded_to_its_nearest_float8(limit):
    every = np.arange(2**16, dtype=np.uint16).view(np.float16)
    x = every[abs(every) <= limit]
    np.testing.assert_array_equal(through_float8(Array(x)).data, narrowed(x).half())


@pytest.mark.parametrize("iterations", [1, 2])
@pytest.mark.parametrize("use", ["weights", "products"])
def test_the_operands_are_rounded(use, iterations):
    torch.manual_seed(0)
    model, x = nn.Linear(16, 8).half(), torch.randn(4, 16).half()
    options = options_for(use).replicationFactor(iterations)
    found = tilegrad.inferenceModel(model, options)(x.repeat(iterations, 1))[:4].float()
    rows = narrowed(x) if use == "products" else x.float()
    expected = rows @ narrowed(model.weight).T + model.bias.float()
    torch.testing.assert_close(found, expected.detach(), rtol=0, atol=2e-3)
    assert (found - model(x)).abs().max() > 1e-2


def test_float8_halves_the_weights_and_speeds_up_large_products():
    with torch.device("meta"):
        model, x = nn.Linear(4096, 4096, bias=False).half(), torch.zeros(2048, 4096).half()
    reports = []
    for use in (None, "weights", "products"):
        (options := options_for(use)).Precision.setPartialsType(torch.float16)
        reports.append(tilegrad.estimate(model, x, options=options.enableSyntheticData(True)))
    plain, stored, multiplied = reports
    for report in (stored, multiplied):
        assert held(report, "weights") == pytest.approx(held(plain, "weights") / 2, rel=0.05)
    assert (
        0.5 * plain.cycles < multiplied.cycles < 0.7 * plain.cycles < plain.cycles < stored.cycles
    )


def test_what_float8_cannot_do_is_refused():
    model, x = Calling(lambda x, w: (x @ w).sum(), w=torch.ones(2, 2)), torch.ones(2, 2)
    with pytest.raises(tilegrad.Error, match=r"Use model\.half"):
        tilegrad.estimate(model, x, options=options_for("weights"))
    with pytest.raises(tilegrad.Error, match="mk2 cannot multiply 8-bit"):
        tilegrad.estimate(model.half(), x.half(), options=options_for("products", "mk2"))
    with pytest.raises(tilegrad.Error, match="float8 is for inference"):
        tilegrad.trainingModel(model, options_for("weights"))(x.half())
    with pytest.raises(ValueError, match="setFloat8 takes"):
        options_for(True)
