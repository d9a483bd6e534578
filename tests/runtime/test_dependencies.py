"""What some releases of our dependencies get wrong. `make test-lowest-versions` runs these too."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import tilegrad
from judges import Model
from tests.runtime.interchange.onnx_models import model_of
from tilegrad import eager

INTEGERS = [torch.int64, torch.int32, torch.int8, torch.uint8]


def compiled(function, options=None):
    return tilegrad.inferenceModel(Model(lambda m, *xs: function(*xs)), options)


@pytest.mark.parametrize("dtype", INTEGERS, ids=str)
@pytest.mark.parametrize("divide", [torch.floor_divide, torch.fmod, torch.remainder])
def test_an_integer_division_by_zero_is_an_error(divide, dtype):
    step = compiled(lambda a, b: divide(a, b))
    a, b = torch.tensor([[7, 100, 0], [2, 7, 3]], dtype=dtype)
    with pytest.raises(tilegrad.Error, match=r"divided by zero\n.*test_dependencies.py"):
        step(b, a)
    assert_close(step(a, b), divide(a, b))


def test_no_integers_may_be_divided_by_zero():
    assert compiled(torch.floor_divide)(torch.ones(0).long(), torch.tensor([0])).shape == (0,)


@pytest.mark.parametrize("dtype", INTEGERS[:3], ids=str)
def test_the_lowest_integer_by_minus_one_wraps_around(dtype):
    lowest = torch.iinfo(dtype).min
    step = compiled(lambda a, b: (a // b, a % b))
    results = step(*torch.tensor([[lowest, lowest, 5], [-1, 2, -1]], dtype=dtype))
    assert [y.tolist() for y in results] == [[lowest, lowest // 2, -5], [0, 0, 0]]


def test_erf_keeps_nan():
    x = torch.linspace(-3, 3, 40).masked_fill(torch.arange(40) % 3 == 0, torch.nan)
    assert_close(compiled(torch.erf)(x), x.erf(), equal_nan=True)


def test_cosine_in_double_precision():
    x = torch.cat([torch.linspace(-9, 9, 99).double(), torch.arange(-8, 9).double() * torch.pi / 2])
    assert_close(compiled(torch.cos)(x), x.cos(), rtol=0, atol=1e-15)


def test_bfloat16_in_a_file():
    text = """g (float[2] x) => (float[2] y) {
        narrow = Cast<to=16>(x)  product = Mul(narrow, w)  y = Cast<to=1>(product) }"""
    module = eager.nn.OnnxModule(model_of(text, w=np.array([2, -0.5], ml_dtypes.bfloat16)))
    assert module(eager.tensor([1.001, 3.0])).tolist() == [2, -1.5]


def test_a_tensor_from_dlpack_can_be_written():
    theirs = torch.zeros(2)
    eager.from_dlpack(theirs)[0] += 10
    assert theirs.tolist() == [10, 0]
