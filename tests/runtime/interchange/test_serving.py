"""What a server sees of an export, and what writing one leaves of earlier files."""

import shutil

import numpy as np
import onnx
import pytest
import torch
from safetensors.numpy import load_file
from torch import nn

import tilegrad
from tests.runtime.interchange.onnx_models import check_standard, run, session_of
from tilegrad.storage import onnx_models as writing


@pytest.fixture
def path(tmp_path):
    return tmp_path / "m.onnx"


class Repeating(nn.Linear):
    def forward(self, x, segments, labels=None):
        h = super().forward(x)
        return (h, nn.functional.mse_loss(h, labels)) if self.training else (h, h, x)


def test_inputs_and_results_keep_their_places_and_can_be_named(path):
    model, x = Repeating(3, 3), torch.randn(2, 3)
    names = {"input_names": ["ids", "kinds"], "output_names": ["a", "b", "c"]}
    tilegrad.trainingModel(model).exportOnnx(
        path, x, x + 1, x + 2, **names, dynamic_axes={"ids": [0], "labels": [0]}
    )
    check_standard(path)
    assert [x.name for x in session_of(path).get_inputs()] == ["ids", "kinds"]
    served = run(path, ids=x.numpy(), kinds=x.numpy())
    assert list(served) == ["a", "b", "c"]
    for got, want in zip(served.values(), model.eval()(x, x), strict=True):
        np.testing.assert_allclose(got, want.detach(), atol=1e-6)
    with pytest.raises(tilegrad.Error, match="would be named 'weight'"):
        tilegrad.inferenceModel(model).exportOnnx(path, x, x + 1, output_names=["weight"])


def test_batch_norms_fold_or_are_one_node(path):
    net = nn.Sequential(
        nn.Conv2d(2, 4, 3, groups=2), nn.BatchNorm2d(4), nn.ReLU(), nn.BatchNorm2d(4, affine=False),
        nn.Flatten(), nn.Linear(16, 3), nn.BatchNorm1d(3),
    )  # fmt: skip
    for x in net.state_dict().values():
        x.copy_(torch.rand(x.shape) + 0.5)
    tilegrad.inferenceModel(net.eval()).exportOnnx(
        path, x := torch.randn(2, 2, 4, 4), dynamic_axes={}
    )
    check_standard(path)
    kinds = [node.op_type for node in onnx.load(path).graph.node]
    assert kinds == ["Conv", "Relu", "BatchNormalization", "Reshape", "Gemm"]
    np.testing.assert_allclose(run(path, input=x.numpy())["output"], net(x).detach(), 1e-4, 1e-4)


@pytest.mark.parametrize(
    "pool", [nn.MaxPool2d(2), nn.MaxPool2d(2, 2, 1, 2), nn.MaxPool2d(3, 2, ceil_mode=True)]
)
def test_pooling_keeps_nans_and_infinities(pool, path):
    x = torch.randn(6, 1, 4, 4)
    x[range(6), 0, [0, 0, 1, 1, 2, 2], [0, 1, 0, 1, 2, 2]] = torch.tensor(
        [*[np.nan] * 4, np.inf, -np.inf]
    )
    tilegrad.inferenceModel(pool).exportOnnx(path, x)
    np.testing.assert_array_equal(run(path, input=x.numpy())["output"], pool(x))


class Decoder(nn.Linear):
    def forward(self, x, cache):
        keys, values = (torch.cat([old, super(Decoder, self).forward(x)], 1) for old in cache)
        return nn.functional.scaled_dot_product_attention(x, keys, values), (keys, values)


def test_a_decoder_takes_and_gives_its_cache(path):
    model, past = Decoder(4, 4), ["keys", "values"]
    example = torch.ones(2, 3, 4), (torch.randn(2, 5, 4), torch.randn(2, 5, 4))
    tilegrad.inferenceModel(model).exportOnnx(path, *example, input_names=["x", *past])
    cache = torch.randn(1, 1, 4), torch.randn(1, 1, 4)
    served = [x.numpy() for x in cache]
    for x in torch.randn(3, 1, 1, 4):
        y, cache = model(x, cache)
        got, *served = run(path, x=x.numpy(), **dict(zip(past, served, strict=True))).values()
        np.testing.assert_allclose(got, y.detach(), atol=1e-5)


def test_data_stays_while_a_copy_of_the_old_file_names_it(path, monkeypatch):
    monkeypatch.setattr(writing, "EMBEDDED_LIMIT", 2000)
    first, x = nn.Linear(32, 32), torch.ones(1, 32)
    tilegrad.inferenceModel(first).exportOnnx(path, x)
    shutil.copy(path, kept := path.with_name("best.bak"))
    for _ in range(2):
        tilegrad.inferenceModel(nn.Linear(32, 32)).exportOnnx(path, x)
    assert len(list(path.parent.glob("*.data"))) == 2
    np.testing.assert_allclose(run(kept, input=x.numpy())["output"], first(x).detach(), atol=1e-6)


class Adapted(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.base, self.adapter = nn.Linear(4, 4).requires_grad_(False), nn.Linear(4, 1)

    def forward(self, x):
        return self.adapter(self.base(x)).square().mean()


def test_a_checkpoint_without_frozen_weights_checks_them(tmp_path):
    (step := tilegrad.trainingModel(Adapted(0)))(x := torch.ones(2, 4))
    step.saveCheckpoint(path := tmp_path / "state", {"epoch": "1"}, frozen=False)
    assert not any(name.startswith("base") for name in load_file(path))
    assert (same := tilegrad.trainingModel(Adapted(0))).loadCheckpoint(path) == {"epoch": "1"}
    assert same(x) == step(x)
    other = tilegrad.trainingModel(Adapted(1))
    with pytest.raises(tilegrad.Error, match="frozen weight base"):
        other.loadCheckpoint(path)
    assert other.adapter.bias == Adapted(1).adapter.bias


def test_load_unpickles_only_a_trusted_file(tmp_path):
    tilegrad.inferenceModel(nn.Linear(2, 2)).compileAndExport(tmp_path / "saved", torch.ones(1, 2))
    with pytest.raises(tilegrad.Error, match="trusted=True"):
        tilegrad.load(tmp_path / "saved")
