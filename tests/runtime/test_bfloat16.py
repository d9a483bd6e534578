"""The kernels that read and write bfloat16, against float64, on every instruction set here."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graphs import build, caller, on_cpu, on_numpy, program_of
from tilegrad.backends.cpu import unfolding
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


def test_a_product_is_the_same_however_it_is_split(instruction_set):
    random = np.random.default_rng(0)
    for dtype in BFLOAT16, FLOAT32:
        arrays = [halves(random, *shape).astype(dtype) for shape in [(3, 150, 600), (3, 600, 210)]]
        program = program_of(lambda a, b: [a.cast(FLOAT32) @ b.cast(FLOAT32)], map(Array, arrays))
        image = Cpu().lower(program, lambda *_: None)
        alone, split = (caller(CpuExecutable(image, n, instruction_set)) for n in (1, 64))
        assert_same(*alone(*arrays), *split(*arrays))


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


@pytest.mark.parametrize(
    ("windows", "sizes"),
    [
        (Windows((3, 3), (1, 1), (1, 1, 1, 1), (1, 1)), (19, 21)),
        (Windows((3, 5), (1, 1), (2, 1, 2, 3), (2, 1)), (2, 3)),
        (Windows((3, 2), (2, 3), (1, 0, 1, 1), (1, 2)), (10, 9)),
        (Windows((2, 1, 3), (1, 2, 1), (0,) * 6, (1, 1, 1)), (3, 4, 5)),
    ],
)
def test_a_convolution_and_its_gradients_as_products(windows, sizes, instruction_set, monkeypatch):
    monkeypatch.setattr(unfolding, "multiplies_bfloat16", lambda: True)
    shapes = (4, *sizes), (6, 4, *windows.kernel_shape), (6,), (6, *windows.counts(sizes))

    def convolve(xs):
        return [op.Conv(*xs, group=1, **vars(windows))]

    def function(x, w, bias, g):
        y = convolve([x, w, bias])
        return [*y, *pull_back_function(convolve, [x, w], [g], [True, True])]

    def shaped(batch):
        return (batch, *shapes[0]), *shapes[1:3], (batch, *shapes[3])

    types = [Value(shape, BFLOAT16) for shape in shaped(Symbol.named("a"))]
    image = Cpu().lower(program_of(function, types), lambda *_: None)
    assert image.model.count(b"node_Product_") >= 3 and b"Conv" not in image.model
    step, random = caller(CpuExecutable(image, 2, instruction_set)), np.random.default_rng(0)
    for batch in 5, 0, 1:
        arrays = [whole_numbers(random, *shape) for shape in shaped(batch)]
        for got, want in zip(step(*arrays), on_numpy(function, arrays), strict=True):
            assert_same(got, want)
