import pytest
import torch

import tilegrad
from tests.models.architectures import SMALL
from tests.models.following import check_follows_eager


@pytest.mark.parametrize("name", SMALL)
def test_it_follows_eager_for_twenty_steps(name):
    make_model, make_batch = SMALL[name]
    check_follows_eager(make_model(), make_batch, rate=0.01)


@pytest.mark.parametrize("name", ["gpt2", "llama with lora", "resnet"])
def test_verify_agrees(name):
    make_model, make_batch = SMALL[name]
    model = make_model()
    assert tilegrad.verify(model, optimizer=torch.optim.AdamW(model.parameters()), **make_batch())
