"""In eval without gradients, PyTorch's transformers take a path with results of its own."""

import threading

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tilegrad
from judges import Model

pytestmark = pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")

TRAILING = torch.arange(4) >= torch.tensor([[4], [2], [1]])
MASKS = [TRAILING, TRAILING.roll(1, 1), TRAILING | torch.tensor([[False], [True], [False]])]


def encoder(norm=None, **settings):
    layer = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True, **settings)
    return nn.TransformerEncoder(layer, 2, norm, not settings.get("norm_first"))


def check(call, layer, masks, grad=False):
    def forward(m, x, mask):
        with torch.set_grad_enabled(grad):
            return call(m.layer, x, mask)

    step = tilegrad.inferenceModel(model := Model(forward, layer=layer).eval())
    for mask in masks:
        x = torch.randn(3, 4, 4)
        assert_close(step(x, mask), model(x, mask), rtol=1e-4, atol=1e-5, equal_nan=True)
    return step


def padded(layer, x, mask):
    return layer(x, src_key_padding_mask=mask)


@pytest.mark.parametrize(
    "settings", [{}, {"norm": nn.LayerNorm(4)}, {"norm_first": True, "activation": "gelu"}]
)
def test_padding(settings):
    check(padded, encoder(**settings), MASKS)


def test_gradients_close_it_unless_the_layers_are_frozen():
    check(padded, encoder(), MASKS[:1], grad=True)
    check(padded, encoder().requires_grad_(False), MASKS[:1], grad=True)


def test_a_mask_of_floats():
    check(lambda layer, x, mask: layer(x, mask), encoder(), [torch.randn(4, 4).triu(1)])


@pytest.mark.parametrize("need_weights", [False, True])
def test_attention(need_weights):
    def call(layer, x, mask):
        y, weights = layer(x, x, x, mask, need_weights)
        return y.view(-1), weights

    check(call, nn.MultiheadAttention(4, 2, batch_first=True), MASKS)


def test_the_switch_is_followed_and_left_alone():
    def call(layer, x, mask):
        thread = threading.Thread(target=lambda: seen.append(mha.get_fastpath_enabled()))
        thread.start(), thread.join()
        return padded(layer, x, mask)

    seen, mha, x = [], torch.backends.mha, torch.randn(3, 4, 4)
    step = check(call, encoder(), MASKS[:1])
    assert all(seen) and not step(x, TRAILING)[TRAILING].any()
    mha.set_fastpath_enabled(False)
    try:
        assert step(x, TRAILING)[TRAILING].all()
    finally:
        mha.set_fastpath_enabled(True)
