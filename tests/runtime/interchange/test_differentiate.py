"""`differentiate`, judged by PyTorch and by finite differences on stock onnxruntime."""

from itertools import product

import numpy as np
import pytest
import torch
from onnx import numpy_helper
from torch import nn

import tilegrad
from tests.runtime.interchange.onnx_models import check_standard, exported, model_of, normal, run


@pytest.mark.parametrize(
    ("opset", "transposed", "has_bias"),
    [case for case in product((9, 13, 21), (0, 1), (True, False)) if case[0] > 9 or case[2]],
)
def test_gemm_of_every_opset_matches_finite_differences(opset, transposed, has_bias):
    shapes = {"w1": (4, 3) if transposed else (3, 4), "b": (4,), "w2": (5, 2), "c": (4, 1)}
    tensors = {name: normal(*shape).astype(np.float64) / 2 for name, shape in shapes.items()}
    model = model_of(
        f"""g (double[5,3] x) => (double[4,2] y) {{
            p = Gemm <alpha = 0.5, beta = 2.0, transB = {transposed}> (x, w1{", b" * has_bias})
            h = Tanh(p)
            q = Gemm <transA = 1, beta = 0.25> (h, w2, c)
            y = Mul(q, q)
        }}""",
        opset,
        **tensors,
    )
    check_standard(derived := tilegrad.differentiate(model, "y", list(tensors)))
    gradients = run(derived, x=(x := normal(5, 3, seed=2).astype(np.float64)))
    for stored, (name, value) in zip(model.graph.initializer, tensors.items(), strict=True):
        direction, totals = normal(*value.shape, seed=3).astype(np.float64), []
        for step in (1e-6, -1e-6, 0):
            stored.CopyFrom(numpy_helper.from_array(value + step * direction, name))
            totals.append(run(model, x=x)["y"].sum())
        slope = (gradients[f"{name}.grad"] * direction).sum()
        assert slope == pytest.approx((totals[0] - totals[1]) / 2e-6, rel=1e-5, abs=1e-8)


class Reshaping(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.linear = nn.Conv2d(2, 3, 3, padding=1), nn.Linear(12, 2)

    def forward(self, x):
        y = nn.functional.avg_pool2d(self.convolution(x).tanh(), 2)
        return self.linear(y.view(y.size(0), -1)).sin().mean(0)


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.GRU(3, 2, batch_first=True, bidirectional=True)

    def forward(self, x):
        return self.layer(x)[0]


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.places, self.query = nn.Parameter(torch.randn(1, 9, 4)), nn.Linear(4, 4)

    def forward(self, x):
        x = nn.functional.layer_norm(x + self.places[:, : x.size(1)], [4])
        heads = self.query(x).view(x.size(0), x.size(1), 2, 2).transpose(1, 2)
        return (heads @ heads.transpose(2, 3)).softmax(-1) @ heads


@pytest.mark.parametrize(
    ("make", "free", "shapes"),
    [
        (Reshaping, {0: "N"}, [(4, 2, 4, 4), (1, 2, 4, 4)]),
        (Sequences, {0: "N"}, [(2, 4, 3), (1, 4, 3)]),
        (Encoder, {0: "N", 1: "T"}, [(2, 5, 4), (3, 1, 4)]),
    ],
)
def test_twice_for_inputs_and_weights_with_free_dimensions(make, free, shapes, tmp_path):
    module, names = make(), {"input_names": ["x"], "output_names": ["y"]}
    example = (torch.randn(shapes[0]),)
    path = exported(module, example, tmp_path / "m.onnx", dynamic_axes={"x": free}, **names)
    name, weight = next(module.named_parameters())
    once = tilegrad.differentiate(path, "y", ["x", name])
    check_standard(twice := tilegrad.differentiate(once, "x.grad", ["x", name]))
    for shape in shapes:
        y = module(x := torch.randn(shape, requires_grad=True))
        first = torch.autograd.grad(y.sum(), [x, weight], create_graph=True)
        second = torch.autograd.grad(first[0].sum(), [x, weight])
        actual = run(twice, x=x.detach().numpy())
        assert list(actual) == ["y", "x.grad", f"{name}.grad", "x.grad.grad", f"{name}.grad.grad"]
        for got, want in zip(actual.values(), (y, *first, *second), strict=True):
            np.testing.assert_allclose(got, want.detach(), 1e-3, 1e-4)


def test_a_random_model_stays_random_and_its_gradient_sees_the_same_draw():
    model = model_of("g (float[9] x) => (float[9] y) { r = RandomNormalLike(x) y = Mul(x, r) }")
    check_standard(derived := tilegrad.differentiate(model, "y", "x"))
    results = run(derived, x=np.ones(9, np.float32))
    assert results["y"].std() > 0.1
    np.testing.assert_array_equal(results["y"], results["x.grad"])


def test_what_has_no_gradient_is_refused_by_name():
    text = """g (float[N,2] x, int64[N] n) => (float[N,2] y, int64[N] m) {
        q = QuantizeLinear(x, s)  d = Cast <to = 1> (q)  y = Add(x, d)  m = Neg(n) }"""
    model = model_of(text, s=np.float32(0.1))
    for of, wrt, cause in [
        ("y", "n", "'n' is not a float input"),
        ("m", "x", "'m' is int64"),
        ("z", "x", "tensor named 'z'"),
        ("d", "x", "through the QuantizeLinear node 'q'"),
    ]:
        with pytest.raises(tilegrad.Error, match=cause):
            tilegrad.differentiate(model, of, wrt)
