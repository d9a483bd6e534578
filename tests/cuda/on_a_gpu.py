"""`make test-cuda` runs this file."""

import pytest
import torch

import tilegrad
from cuda.training import *  # noqa: F403
from cuda.training import batch, classifier
from judges import Twins


@pytest.fixture
def gpu():
    return torch.device("cuda", 0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast(gpu, dtype):
    twins = Twins(classifier(gpu), rtol=3e-2, atol=3e-2)
    with torch.autocast("cuda", dtype):
        twins.check(*batch(gpu))


def test_a_model_on_the_host_trains_on_the_provider():
    options = tilegrad.Options().useExecutionProviders(["CUDAExecutionProvider"])
    twins = Twins(classifier("cpu"), options=options)
    twins.check(*batch("cpu")), twins.check(*batch("cpu"))


def test_a_step_keeps_its_order_on_another_stream(gpu):
    twins = Twins(classifier(gpu))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(20):
            twins.check(*batch(gpu, 4096))
