"""ONNX files keep their free dimensions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import tilegrad
from scripts.both_ways import counts, net
from tests.runtime.interchange.onnx_models import (
    SquaredError,
    check_standard,
    exported,
    model_of,
    normal,
    run,
)
from tilegrad import eager


def decoder(m, x):
    batch, length, _ = x.shape
    heads = (m.fc(x) + m.places.weight[:length]).view(batch, length, 2, 2).transpose(1, 2)
    y = F.scaled_dot_product_attention(heads, heads, heads, is_causal=True)
    y = y.transpose(1, 2).reshape(batch * length, -1).view(batch, length, 4)
    return torch.cat([y[:, 1:], y[:, -1:] * torch.arange(1, 2 * length + 1, 2).sum()], 1).flip(1)


def segmenter(m, x):
    y = F.max_pool2d(m.conv(F.pad(x[:, None], (1, 0, 0, 1), "replicate")), 3, 2, 1)
    y = F.interpolate(F.avg_pool2d(m.up(y), 3, 1, 1, count_include_pad=False), scale_factor=2.0)
    return F.interpolate(y, x.shape[1:], mode="bilinear")[:, 0]


MODULES = {
    "decoder": lambda: net(decoder, places=nn.Embedding(12, 4)),
    "recurrent": lambda: net(
        lambda m, x: m.rnn(m.fc(x))[0], rnn=nn.LSTM(4, 2, batch_first=True, bidirectional=True)
    ),
    "segmenter": lambda: net(
        segmenter, conv=nn.Conv2d(1, 2, 3, 2, 1), up=nn.ConvTranspose2d(2, 1, 3)
    ),
    "masked": lambda: net(lambda m, x: x + m.fc(x[x[..., 0] > 0]).sum(0)),
}
SHAPES = [(3, 5, 4), (2, 8, 4), (1, 1, 4), (4, 4, 4), (1, 11, 4), (5, 2, 4)]


def file_of(name, folder):
    torch.manual_seed(0)
    module, free = MODULES[name](), {"x": {0: "batch size", 1: "past + 1"}}
    settings = {"input_names": ["x"], "output_names": ["y"], "dynamic_axes": free}
    return module, exported(module, (torch.randn(SHAPES[0]),), folder / "m.onnx", **settings)


@pytest.mark.parametrize("name", MODULES)
def test_the_second_program_trains_on_every_size(name, tmp_path):
    module, path = file_of(name, tmp_path)
    model, optimizer = SquaredError(path), torch.optim.SGD(module.parameters(), 0.001)
    step = tilegrad.trainingModel(model, optimizer=eager.optim.SGD(model.parameters(), 0.001))
    for shape in SHAPES:
        x, target = torch.randn(2, *shape)
        (loss := F.mse_loss(module(x), target)).backward()
        optimizer.step()
        optimizer.zero_grad()
        found = step(eager.tensor(x.numpy()), eager.tensor(target.numpy()))
        assert found.item() == pytest.approx(loss.item(), rel=1e-4)
    assert counts(step) == (2, 2), step.explain()


@pytest.mark.parametrize("name", MODULES)
def test_a_derivative_keeps_the_dimensions_and_their_names(name, tmp_path):
    module, path = file_of(name, tmp_path)
    check_standard(derived := tilegrad.differentiate(path, "y", "x"))
    names = [dim.dim_param for dim in derived.graph.output[1].type.tensor_type.shape.dim]
    assert names == ["batch size", "past + 1", ""]
    for shape in SHAPES:
        module(x := torch.randn(shape, requires_grad=True)).sum().backward()
        np.testing.assert_allclose(run(derived, x=x.detach().numpy())["x.grad"], x.grad, 1e-3, 1e-3)


def test_a_derivative_checks_what_it_has_assumed():
    text = "g (float[N] x) => (float[M] y) { y = Slice(x, start, end) }"
    derived = tilegrad.differentiate(model_of(text, start=[0], end=[3]), "y", "x")
    assert run(derived, x=normal(5))["x.grad"].tolist() == [1, 1, 1, 0, 0]
    with pytest.raises(Exception, match="out of data bounds"):
        run(derived, x=normal(2))


def test_a_derivative_fixes_no_dimension_unasked():
    text = "g (float[N] x) => (float[64] y) { y = Add(x, w) }"
    with pytest.raises(tilegrad.Error, match="fixed size for the free dimension 'N'"):
        tilegrad.differentiate(model_of(text, w=(64,)), "y", "x")


def test_same_padding_and_backward_slices_follow_the_size():
    model = model_of(
        """g (float[N,1,L] x) => (float[N,2,M] y) {
            c = Conv <auto_pad = "SAME_LOWER", strides = [2]> (x, w)
            y = Slice(c, last, first, axis, step)
        }""",
        w=(2, 1, 4), last=[-1], first=[-(2**31)], axis=[2], step=[-2],
    )  # fmt: skip
    predict = tilegrad.inferenceModel(eager.nn.OnnxModule(model))
    for length in (5, 8, 1, 2, 7):
        x = normal(2, 1, length)
        np.testing.assert_allclose(predict(eager.tensor(x)), run(model, x=x)["y"], 1e-5, 1e-6)
    assert counts(predict) == (2, 2), predict.explain()
