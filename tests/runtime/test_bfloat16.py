"""The kernels that read and write bfloat16, against float64, on every instruction set here."""

from itertools import permutations

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graphs import build, caller, on_cpu, on_numpy, program_of
from tilegrad.backends.cpu.backend import Cpu, lower_for_cpu
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.native._native import instruction_sets
from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.dtypes import BFLOAT16, FLOAT32
from tilegrad_compiler.core.symbols import Symbol
from tilegrad_compiler.core.values import Array, Value, apply, op
from tilegrad_compiler.graph.nodes import value_of
from tilegrad_compiler.operators.windows import Windows

pytestmark = pytest.mark.parametrize("instruction_set", instruction_sets())
PADDED = 301, 150, 131
"""The sizes of a product that has rows of zeros."""


def halves(random, *shape):
    return random.normal(size=shape).astype(BFLOAT16)


def whole_numbers(random, *shape):
    """Float32 holds any sum of their products, so a result is exact before it is rounded."""
    return random.integers(-9, 10, shape).astype(BFLOAT16)


def kernels_of(function, arrays):
    graph, _ = build(function, map(Array, arrays))
    lower_for_cpu(graph, True, lambda *_: None)
    return [(x.op_type, value_of(x.outputs[0]).dtype) for x in graph if x.domain]


def assert_same(got, want):
    assert got.dtype == want.dtype
    assert_array_equal(got.astype(FLOAT32), want.astype(FLOAT32), strict=True)


@pytest.mark.parametrize("flips", [(False, False), (False, True), (True, False), (True, True)])
@pytest.mark.parametrize("sizes", [(1, 1, 1), (33, 65, 17), (801, 31, 50), (45, 1061, 403), PADDED])
def test_a_product_rounds_its_weight_and_its_result(sizes, flips, instruction_set):
    random, (rows, depth, columns) = np.random.default_rng(0), sizes
    shapes = (rows, depth)[:: 1 - 2 * flips[0]], (depth, columns)[:: 1 - 2 * flips[1]], (columns,)
    arrays = [whole_numbers(random, *shape) for shape in shapes]
    arrays[0][random.random(len(arrays[0])) < 0.3 * (sizes == PADDED)] = 0
    arrays += [x.astype(FLOAT32) * np.float32(1.001) for x in arrays[:2]]

    def function(a, b, bias, wide_a, wide_b):
        flags = {"transA": flips[0], "transB": flips[1]}
        return [
            op.Gemm(a, wide_b.cast(BFLOAT16), bias, **flags),
            op.Gemm(wide_a.cast(BFLOAT16).cast(FLOAT32), b.cast(FLOAT32), **flags),
        ]

    assert kernels_of(function, arrays) == [("Product", BFLOAT16), ("Product", FLOAT32)]
    results = on_cpu(function, arrays, True, instruction_set)
    for got, want in zip(results, on_numpy(function, arrays), strict=True):
        assert_same(got, want)


def test_a_product_takes_any_size(instruction_set):
    random, (a, b) = np.random.default_rng(0), map(Symbol.named, "ab")
    types = [Value(shape, BFLOAT16) for shape in [(2, a, b), (2, b, 40)]]
    image = Cpu().lower(program_of(lambda x, y: [x @ y], types), lambda *_: None)
    step = caller(CpuExecutable(image, 2, instruction_set))
    for rows, depth in (3, 0), (0, 3), (70, 515), (1, 1):
        x, y = whole_numbers(random, 2, rows, depth), whole_numbers(random, 2, depth, 40)
        assert_same(*step(x, y), (x.astype(FLOAT32) @ y.astype(FLOAT32)).astype(BFLOAT16))


def test_a_chain_rounds_as_numpy_does(instruction_set):
    random = np.random.default_rng(0)
    bits = np.arange(2**16, dtype=np.uint32)[:, None] << 16 | [0, 1, 0x7FFF, 0x8000, 0xFFFF]
    arrays = [bits.astype(np.uint32).view(FLOAT32).T.copy(), halves(random, 2**16)]
    arrays += [halves(random, 5, 1), halves(random, 3, 7)]

    def function(x, row, column, odd):
        narrow = x.cast(BFLOAT16)
        return [narrow, (narrow * row + column).cast(FLOAT32), -odd]

    assert {name for name, _ in kernels_of(function, arrays)} == {"Fused"}
    results = on_cpu(function, arrays, True, instruction_set)
    with np.errstate(all="ignore"):
        for got, want in zip(results, on_numpy(function, arrays), strict=True):
            assert_same(got, want)


@pytest.mark.parametrize("shape", [(3, 1, 270, 37), (70, 9, 13, 4)])
@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32])
def test_transposes_in_every_order(dtype, shape, instruction_set):
    arrays = [halves(np.random.default_rng(0), *shape).astype(dtype)]

    def function(x):
        return [op.Transpose(x, perm=order) for order in permutations(range(4))]

    assert kernels_of(function, arrays).count(("Permutation", dtype)) >= 20
    results = on_cpu(function, arrays, True, instruction_set)
    for got, want in zip(results, on_numpy(function, arrays), strict=True):
        assert_same(got, want)


def test_sums_read_bfloat16(instruction_set):
    arrays = [whole_numbers(np.random.default_rng(0), 70, 301)]

    def function(x):
        return [x.cast(FLOAT32).sum((axis,)) for axis in (0, 1)]

    assert kernels_of(function, arrays) == [("Sum", FLOAT32)] * 2
    results = on_cpu(function, arrays, True, instruction_set)
    for got, want in zip(results, on_numpy(function, arrays), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("sizes", [(5, 3, 7, 2), (131, 101, 40, 65)])
def test_attention_and_its_gradient(sizes, causal, instruction_set):
    random, (queries, keys, width, value_width) = np.random.default_rng(0), sizes
    shapes = (queries, value_width), (queries, width), (keys, width), (keys, value_width)
    arrays = [halves(random, 2, *shape) for shape in (*shapes, (1, keys))]
    attributes = {"scale": 0.2, "causal": causal, "rate": 0.0, "stream": 0}

    def function(g, *inputs):
        gradients = apply("ScaledAttentionGrad", g, *inputs, **attributes)
        return [op.ScaledAttention(*inputs, **attributes), *gradients]

    wanted = {("ScaledAttention", BFLOAT16), ("ScaledAttentionGrad", BFLOAT16)}
    assert wanted <= set(kernels_of(function, arrays))
    exact = on_numpy(function, [x.astype(np.float64) for x in arrays])
    for got, want in zip(on_cpu(function, arrays, True, instruction_set), exact, strict=True):
        # The weights and the result are each rounded once, by at most 2**-8.
        assert_allclose(got.astype(np.float64), want, rtol=0, atol=2**-7 * np.abs(want).max())


def with_gradient(forward):
    def function(g, x, *rest):
        def run(xs):
            return [forward(*xs, *rest)]

        return [*run([x]), *pull_back_function(run, [x], [g], [True])]

    return function


def normalized(axes):
    def forward(x, scale):
        scale = scale.cast(FLOAT32)
        return op.Normalization(x.cast(FLOAT32), scale, scale, axes=axes, epsilon=0.1).cast(x.dtype)

    return forward


POOL = vars(Windows((3, 3), (2, 2), (1,) * 4, (1, 1)))
NARROW = {  # a function, the shapes of its result and its operands, and its kernels' name
    "layer": (normalized((1,)), [(70, 37), (70, 37), (37,)], "Normalization"),
    "batch": (normalized((0, 2)), [(3, 5, 41), (3, 5, 41), (5, 1)], "Normalization"),
    "pooling": (lambda x: op.MaxPooling(x, **POOL), [(2, 3, 5, 19), (2, 3, 9, 37)], "MaxPooling"),
}


@pytest.mark.parametrize("name", NARROW)
def test_norms_and_pooling_read_and_write_bfloat16(name, instruction_set):
    random, (forward, shapes, kernel) = np.random.default_rng(0), NARROW[name]
    arrays, function = [halves(random, *shape) for shape in shapes], with_gradient(forward)
    assert [t for k, t in kernels_of(function, arrays) if kernel in k] == [BFLOAT16] * 2
    results = on_cpu(function, arrays, True, instruction_set)
    for got, want in zip(results, on_numpy(function, arrays), strict=True):
        assert_allclose(got.astype(FLOAT32), want.astype(FLOAT32), rtol=2**-7, atol=1e-6)


def test_cross_entropy_reads_and_writes_bfloat16(instruction_set):
    random = np.random.default_rng(0)
    arrays = [halves(random, 9).astype(FLOAT32), halves(random, 9, 77), np.arange(9) * 9]
    function = with_gradient(lambda x, labels: op.CrossEntropy(x.cast(FLOAT32), labels, ignored=9))
    wanted = [("CrossEntropy", FLOAT32), ("CrossEntropyGrad", BFLOAT16)]
    assert kernels_of(function, arrays) == wanted
    losses, gradient = on_cpu(function, arrays, True, instruction_set)
    exact = on_numpy(function, arrays)
    assert_allclose(losses, exact[0], rtol=1e-6)
    assert_allclose(gradient.astype(FLOAT32), exact[1].astype(FLOAT32), rtol=2**-7)
