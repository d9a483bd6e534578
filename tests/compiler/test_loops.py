"""`scan`, against the same loop written out in PyTorch."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from graphs import build, on_cpu, on_numpy
from tilegrad import Error
from tilegrad.backends.cpu.backend import lower_for_cpu
from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.dtypes import FLOAT32, INT64
from tilegrad_compiler.core.values import Value, constant, op
from tilegrad_compiler.operators.control_flow import scan


def ours(reverse):
    def loop(h, rows, w):
        def inner(carries, _):
            return [carries[0] * 0.5 + w.sum((0,))], []

        def body(carries, row):
            (state,), _ = scan(inner, [op.Tanh(carries[0] @ w + row[0])], length=2)
            return [state, carries[1] + 1], [state * carries[1].cast(h.dtype)]

        (last, _), (all_,) = scan(body, [h, constant(1, INT64)], [rows], reverse=reverse)
        return ((all_ * all_).sum((0, 1, 2)) + last.sum((0, 1))).reshape()

    def gradients(function):
        def of(*inputs):
            seed = [constant(1, inputs[0].dtype)]
            return pull_back_function(lambda xs: [function(*xs)], inputs, seed, [True] * 3)

        return of

    def penalty(*inputs):
        g = gradients(loop)(*inputs)[2]
        return (g * g).sum((0, 1)).reshape()

    return lambda *xs: [loop(*xs), *gradients(loop)(*xs), *gradients(penalty)(*xs)]


def theirs(arrays, reverse):
    h, rows, w = inputs = [torch.tensor(x, requires_grad=True) for x in arrays]
    total = 0
    for count, row in enumerate(rows.flip(0) if reverse else rows, 1):
        h = torch.tanh(h @ w + row)
        for _ in range(2):
            h = h * 0.5 + w.sum(0)
        total = total + (h * count).square().sum()
    total = total + h.sum()
    first = torch.autograd.grad(total, inputs, create_graph=True)
    second = torch.autograd.grad(first[2].square().sum(), inputs)
    return [y.detach().numpy() for y in (total, *first, *second)]


@pytest.mark.parametrize("run", [on_numpy, on_cpu])
@pytest.mark.parametrize("reverse", [False, True])
def test_nested_loops_and_their_first_two_derivatives(run, reverse):
    random = np.random.default_rng(0)
    arrays = [random.normal(size=shape) / 3 for shape in [(2, 3), (4, 2, 3), (3, 3)]]
    for got, want in zip(run(ours(reverse), arrays), theirs(arrays, reverse), strict=True):
        assert_allclose(got, want, rtol=1e-9)


def test_the_graph_does_not_grow_with_the_count():
    def size(length):
        def double(x):
            return scan(lambda c, _: ([c[0] * 2], []), [x], length=length)[0]

        graph, _ = build(double, [Value((2,), FLOAT32)])
        lower_for_cpu(graph, True, lambda *_: None)
        return len(list(graph.all_nodes()))

    assert size(10**4) == size(10**7) < 10


def test_a_carry_must_keep_its_type():
    with pytest.raises(Error, match=r"\[float32\[2\]\] became \[float32\[1\]\]"):
        scan(lambda c, _: ([c[0].sum((0,))], []), [constant([1, 2], FLOAT32)], length=2)
