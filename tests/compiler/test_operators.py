"""Every row of the operator table, against PyTorch, finite differences and onnxruntime."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from compiler.operator_cases import CASES, TESTED_APART
from graphs import on_cpu, on_numpy
from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.dtypes import FLOATS
from tilegrad_compiler.core.values import OPERATORS, Array, apply, constant, zeros_like

each_case = pytest.mark.parametrize("case", CASES, ids=str)
DIFFERENTIABLE = [c for c in CASES if c.smooth and any(isinstance(x, tuple) for x in c.inputs)]


def weights(shape):
    return np.cos(np.arange(np.prod(shape, dtype=int))).reshape(shape)


def outputs_of(case):
    return lambda *inputs: apply(case.name, *inputs, **case.attributes)


def gradients_of(function):
    """The gradients of a weighted sum of the function's first output."""

    def gradients(*inputs):
        y = function(*inputs)[0]
        if y.dtype not in FLOATS:
            return []
        needed = [x.dtype in FLOATS for x in inputs]
        seed = constant(weights(y.shape), y.dtype)
        found = pull_back_function(lambda xs: function(*xs)[:1], inputs, [seed], needed)
        return [g or zeros_like(x) for g, x in zip(found, inputs, strict=True) if x.dtype in FLOATS]

    return gradients


def values_and_gradients(case):
    return lambda *xs: [*outputs_of(case)(*xs), *gradients_of(outputs_of(case))(*xs)]


def pytorch(case, arrays):
    inputs = [torch.tensor(x, requires_grad=x.dtype in FLOATS) for x in arrays]
    outputs = case.judge(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    if outputs[0].is_floating_point():
        if outputs[0].requires_grad:
            (outputs[0] * torch.tensor(weights(outputs[0].shape))).sum().backward()
        floats = [x for x in inputs if x.is_floating_point()]
        outputs += [torch.zeros_like(x) if x.grad is None else x.grad for x in floats]
    return [y.detach().numpy() for y in outputs]


def assert_same(actual, expected, tolerance):
    for got, want in zip(actual, expected, strict=True):
        assert_allclose(got, want, rtol=tolerance, atol=tolerance, strict=True)


def test_every_operator_has_a_row():
    assert {case.name for case in CASES} | TESTED_APART.keys() == OPERATORS.keys()


@each_case
def test_numpy_matches_pytorch(case):
    arrays = case.arrays(np.float64)
    assert_same(on_numpy(values_and_gradients(case), arrays), pytorch(case, arrays), 1e-10)


@each_case
@pytest.mark.parametrize("native", [True, False], ids=["native", "standard"])
def test_onnxruntime_matches_pytorch(case, native):
    arrays = case.arrays(np.float32)
    assert_same(on_cpu(values_and_gradients(case), arrays, native), pytorch(case, arrays), 2e-5)


@each_case
def test_declared_types_are_the_actual_ones(case):
    inputs = list(map(Array, case.arrays(np.float32)))
    declared = OPERATORS[case.name].output_types(inputs, case.attributes)
    assert list(map(repr, declared)) == list(map(repr, outputs_of(case)(*inputs)))


@pytest.mark.parametrize("case", DIFFERENTIABLE, ids=str)
@pytest.mark.parametrize("order", [1, 2])
def test_gradients_match_finite_differences(case, order):
    arrays, random = case.arrays(np.float64), np.random.default_rng(1)
    first = gradients_of(outputs_of(case))
    count = len(on_numpy(first, arrays))
    functions = (
        [outputs_of(case)]
        if order == 1
        else [lambda *xs, i=i: [first(*xs)[i]] for i in range(count)]
    )
    for function in functions[:count]:
        moves = [random.normal(size=x.shape) if x.dtype in FLOATS else None for x in arrays]

        def total(step, function=function, moves=moves):
            moved = [
                x if d is None else np.asarray(x + step * d)
                for x, d in zip(arrays, moves, strict=True)
            ]
            y = on_numpy(function, moved)[0]
            return (y * weights(y.shape)).sum()

        gradients = on_numpy(gradients_of(function), arrays)
        directions = [d for d in moves if d is not None]
        slope = sum((g * d).sum() for g, d in zip(gradients, directions, strict=True))
        assert slope == pytest.approx((total(1e-6) - total(-1e-6)) / 2e-6, rel=1e-6, abs=1e-6)
