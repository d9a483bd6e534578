"""One program serves every size, 0 and 1 among them, on our kernels and on onnxruntime's.

These symbols have no example, so a pass that asked about one would raise an error.
"""

from typing import NamedTuple

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from graphs import Verifier, caller, on_numpy, program_of
from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.native import NATIVE
from tilegrad.backends.image import Image
from tilegrad.backends.provider import Provider
from tilegrad.backends.sessions import CPU
from tilegrad.native._native import instruction_sets
from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, INT64
from tilegrad_compiler.core.symbols import Symbol
from tilegrad_compiler.core.values import Value, apply, current_interpreter, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.assertions import checked
from tilegrad_compiler.operators.branching import branch
from tilegrad_compiler.operators.control_flow import scan
from tilegrad_compiler.operators.host import HostFunction, call_host
from tilegrad_compiler.operators.layout import narrow, pad

A, B = Symbol.named("a"), Symbol.named("b")
SIZES = [(3, 5), (0, 4), (1, 1), (40, 7), (2, 0), (1, 19), (0, 0), (17, 1), (3, 5)]
BACKENDS = {
    "native": Cpu(lambda: 2),
    "standard": Cpu(lambda: 2, native=False),
    "provider": Provider([(CPU, {})], lambda: 2),
}
WINDOWS = {"kernel_shape": (3, 2), "strides": (2, 1), "pads": (1, 0, 1, 1), "dilations": (1, 1)}


class Integers(NamedTuple):
    shape: tuple
    end: int


def type_of(operand):
    return Value(operand.shape, INT64) if isinstance(operand, Integers) else Value(operand, FLOAT32)


def drawn(random, operand):
    if isinstance(operand, Integers):
        return np.asarray(random.integers(operand.end, size=operand.shape))
    return np.asarray(random.normal(size=operand), np.float32)


def one(name, **attributes):
    return lambda *inputs: apply(name, *inputs, **attributes)


def with_gradients(function):
    def both(*inputs):
        outputs = function(*inputs)
        seeds = [y + 1 if y.dtype == FLOAT32 else None for y in outputs]
        wanted = [x.dtype == FLOAT32 for x in inputs]
        gradients = pull_back_function(lambda xs: function(*xs), inputs, seeds, wanted)
        return [*outputs, *filter(None, gradients)]

    return both


def recurrence(cell):
    return lambda *xs: apply("Recurrence", *xs[:3], None, *xs[3:], cell=cell, reverse=False)


def attention(**attributes):
    return one("ScaledAttention", scale=0.5, stream=1, **attributes)


def looped(x, rows):
    def turn(carries, row):
        new = op.Tanh(carries[0] + row[0])
        return [new], [new.mean((0,))]

    carries, stacked = scan(turn, [x], [rows])
    return [*carries, *stacked]


def norm(*axes):
    return one("Normalization", axes=axes, epsilon=0.1)


def reduced(name, *axes):
    return one(name, axes=axes, keepdims=False)


STATE = Integers((2,), 2**62)
CASES = {
    "convolution": (
        one("Conv", group=2, **WINDOWS),
        lambda a, b: [(a, 4, b + 1, b + 2), (6, 2, 3, 2), (6,)],
    ),
    "depthwise": (one("Conv", group=4, **WINDOWS), lambda a, b: [(a, 4, b + 1, 9), (4, 1, 3, 2)]),
    "max pooling": (one("MaxPooling", **WINDOWS), lambda a, b: [(a, 2, b + 1, b + 2)]),
    "average pooling": (
        one("AveragePool", kernel_shape=(2, 2), strides=(2, 2)),
        lambda a, b: [(a, 2, b + 2, 5)],
    ),
    "small gemm": (one("Gemm", transA=False, transB=True), lambda a, b: [(a, b), (5, b), (5,)]),
    "large gemm": (one("Gemm", transA=False, transB=False), lambda a, b: [(a, b), (b, 99), (99,)]),
    "matmul": (one("MatMul"), lambda a, b: [(a, 3, b), (a, b, 2)]),
    "broadcast matmul": (one("MatMul"), lambda a, b: [(2, a, b), (b, 3)]),
    "cross entropy": (
        one("CrossEntropy", ignored=1),
        lambda a, b: [(a, b + 3), Integers((a,), 3)],
    ),
    "softmax": (lambda x: [op.Softmax(x, axis=0), op.LogSoftmax(x, axis=1)], lambda a, b: [(a, b)]),
    "equal": (lambda x: [op.Equal(x, 1)], lambda a, b: [Integers((a, b), 3)]),
    "gather columns": (one("Gather", axis=1), lambda a, b: [(a, b + 2), Integers((b,), 2)]),
    "gather rows": (one("Gather", axis=0), lambda a, b: [(b + 2, a), Integers((b, 2), 2)]),
    "gather elements": (
        one("GatherElements", axis=1),
        lambda a, b: [(a, b + 2), Integers((a, b), 2)],
    ),
    "scatter": (
        one("ScatterElements", axis=1, reduction="add"),
        lambda a, b: [(a, 3), Integers((a, b), 3), (a, b)],
    ),
    "batch norm": (norm(0, 2), lambda a, b: [(a, 3, b), (3, 1), (3, 1)]),
    "group norm": (norm(2, 3), lambda a, b: [(a, 2, 3, b), (2, 3, 1), (2, 3, 1)]),
    "layer norm": (norm(1), lambda a, b: [(a, b), (b,), (b,)]),
    "attention": (
        attention(causal=False, rate=0.25),
        lambda a, b: [(2, a, 4), (2, b, 4), (2, b, 3), (2, 1, b), STATE],
    ),
    "causal attention": (attention(causal=True, rate=0.0), lambda a, b: [(a, b, 4)] * 3),
    "dropout": (one("SeededDropout", rate=0.3, stream=1), lambda a, b: [(a, b), STATE]),
    "uniform": (one("SeededUniform", stream=1), lambda a, b: [(a, b), STATE]),
    "lstm": (recurrence("lstm"), lambda a, b: [(b + 1, a, 12), (12, 3), (12,), (a, 3), (a, 3)]),
    "gru": (recurrence("gru"), lambda a, b: [(b + 1, a, 9), (9, 3), (9,), (a, 3)]),
    "chain": (
        lambda x, row, column: [op.Tanh(x * row + column) / (x.size + 1)],
        lambda a, b: [(a, b), (b,), (a, 1)],
    ),
    "broadcasts": (
        lambda x, y, z: [
            op.Where(x > 0, y, z),
            op.Max(x, y),
            op.Pow(op.Abs(x) + 1, y),
            op.Min(z, x),
        ],
        lambda a, b: [(a, 1), (b,), ()],
    ),
    "integer quotients": (
        lambda x, y: [x / (y + 1), op.Mod(x, y + 1), op.Max(x, y), *reduced("ReduceMax", 1)(x)],
        lambda a, b: [Integers((a, 2, b), 99), Integers((b,), 9)],
    ),
    "doubles": (
        lambda x, y: [(x.cast(FLOAT64) @ y.cast(FLOAT64)).swap(0, 1).cast(FLOAT32)],
        lambda a, b: [(a, b), (b, 3)],
    ),
    "sums": (
        lambda x: [x.sum(axes) for axes in ((0,), (1,), (2,), (0, 2), (0, 1, 2))],
        lambda a, b: [(a, 3, b)],
    ),
    "integer sums": (
        lambda x: [*reduced("ReduceSum", 0)(x), *reduced("ReduceProd", 0, 1)(x + 1)],
        lambda a, b: [Integers((a, b), 2**60)],
    ),
    "counts": (lambda x: [(x > 0).cast(INT64).sum((0,))], lambda a, b: [(a, b)]),
    "extremes": (
        lambda x: [*reduced("ReduceMax", 1)(x), op.ArgMin(x, axis=1), *reduced("ReduceProd", 0)(x)],
        lambda a, b: [(a, b + 1)],
    ),
    "running sum": (one("CumSum", axis=1, reverse=True), lambda a, b: [(a, b)]),
    "top": (one("TopK", axis=1, k=(2,), largest=True), lambda a, b: [(a, b + 2)]),
    "sort": (
        lambda x: apply("TopK", x, axis=1, k=x.shape[1:], largest=False),
        lambda a, b: [(a, b)],
    ),
    "layouts": (
        lambda x, y: [
            narrow(op.Concat(x, y, x, axis=1), 1, 1, x.shape[1] + 2).swap(0, 1),
            pad(x, (1, 0), (0, 2), 7),
            x.reshape(1, *x.shape).expand(x.shape[0], *x.shape),
        ],
        lambda a, b: [(a, b), (a, 2)],
    ),
    "loop": (looped, lambda a, b: [(a, 3), (4, a, 3)]),
    "loop of any length": (looped, lambda a, b: [(a, 3), (b + 1, a, 3)]),
    "branch": (
        lambda x: branch(x.sum((0, 1)) > 0, lambda: [op.Tanh(x)], lambda: [x * x / (x.size + 1)]),
        lambda a, b: [(a, b)],
    ),
}


def lowered(function, types, backend, **fields):
    return BACKENDS[backend].lower(program_of(function, types, **fields), Verifier())


def compiled(function, types, backend, **fields):
    return caller(BACKENDS[backend].open(lowered(function, types, backend, **fields)))


def image_for(case, backend):
    function, operands = CASES[case]
    types = [*map(type_of, operands(A, B)), Value((A, B), FLOAT32)]  # the last shows the sizes
    return lowered(lambda *xs: with_gradients(function)(*xs[:-1]), types, backend)


@pytest.mark.parametrize("backend", ["native", "standard"])
@pytest.mark.parametrize("case", CASES)
def test_every_size_gives_numpys_results(case, backend):
    (function, operands), random = CASES[case], np.random.default_rng(0)
    image = Image.from_bytes(image_for(case, backend).to_bytes())
    builds = instruction_sets()[: None if backend == "native" else 1]
    steps = [caller(CpuExecutable(image, 2, build)) for build in builds]
    for sizes in SIZES:
        arrays = [drawn(random, x) for x in operands(*sizes)]
        expected = on_numpy(with_gradients(function), arrays)
        for step in steps:
            for got, want in zip(step(*arrays, np.zeros(sizes, FLOAT32)), expected, strict=True):
                scale = np.abs(want[np.isfinite(want)]).max(initial=1) * (want.dtype == FLOAT32)
                assert_allclose(got, want, 1e-5, 1e-5 * scale, err_msg=f"at {sizes}", strict=True)


def test_every_kernel_takes_symbolic_sizes():
    models = b"".join(image_for(case, "native").model for case in CASES)
    names = {row.kernel.name for row in NATIVE.values()} | {"Fused"}
    assert [name for name in names if f"node_{name}_".encode() not in models] == []


def test_a_convolution_of_padding_alone_is_its_bias():
    function = one("Conv", group=1, **WINDOWS | {"pads": (2, 0, 2, 0)})
    step = compiled(function, [*map(type_of, [(1, 2, B, 5), (3, 2, 3, 2), (3,)])], "native")
    bias = np.arange(3, dtype=FLOAT32)
    (y,) = step(np.ones((1, 2, 0, 5), FLOAT32), np.ones((3, 2, 3, 2), FLOAT32), bias)
    assert_array_equal(y, np.broadcast_to(bias.reshape(3, 1, 1), (1, 3, 1, 4)), strict=True)


@pytest.mark.parametrize("flips", [(False, True), (True, False)])
def test_a_small_product_that_turns_out_large(flips):
    def shapes(rows, depth):
        return (rows, depth)[:: 1 - 2 * flips[0]], (depth, 50)[:: 1 - 2 * flips[1]], (50,)

    function, random = one("Gemm", transA=flips[0], transB=flips[1]), np.random.default_rng(0)
    image = lowered(function, [*map(type_of, shapes(A, B))], "native")
    assert b"Product" in image.model
    for sizes in (700, 30), (20, 9000):
        arrays = [drawn(random, shape) for shape in shapes(*sizes)]
        (got,), (want,) = caller(CpuExecutable(image, 2))(*arrays), on_numpy(function, arrays)
        assert_allclose(got, want, atol=3e-6 * np.abs(want).max())


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_long_sum_stays_accurate(backend):
    step = compiled(lambda x: [x.sum((0,)), x.sum((1,))], [Value((A, B, 2), FLOAT32)], backend)
    for axis, shape in enumerate([(10**6, 1, 2), (1, 10**6, 2)]):
        assert_allclose(step(np.full(shape, 0.1, FLOAT32))[axis], 1e5, rtol=1e-6)


def first_rows(x, count):
    y = narrow(x, 0, 0, current_interpreter().symbol_for(count))
    return [op.Tanh(y) * 2, (y + 1).sum((0,))]


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_size_from_data(backend):
    step = compiled(first_rows, [Value((A, 3), FLOAT32), Value((), INT64)], backend)
    x = drawn(np.random.default_rng(0), (9000, 3))
    results = {count: step(x, np.array(count)) for count in (4, 0, 9000, 1)}
    for count, (rows, total) in results.items():  # later calls have left them alone
        assert_allclose(rows, np.tanh(x[:count]) * 2, rtol=1e-5, strict=True)
        assert_allclose(total[0], (x[:count] + 1).sum(0, np.float64), rtol=1e-5)


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_failed_check_is_named_before_what_it_leads_to(backend):
    def function(x, count):
        size = current_interpreter().symbol_for(checked(count, op.Equal(count, 2), "it is not two"))
        pair = op.Gather(narrow(x, 0, 0, size), np.array([0, 1]), axis=0)
        return [pair, narrow(x, 0, 0, size).reshape(size, 1)]

    step = compiled(function, [Value((A,), FLOAT32), Value((), INT64)], backend)
    for count in (0, 9):
        with pytest.raises(Error) as caught:
            step(np.ones(4, FLOAT32), np.array(count))
        assert caught.value.message.endswith("it is not two")
    assert_array_equal(step(np.ones(4, FLOAT32), np.array(2))[0], [1, 1])


@pytest.mark.parametrize("backend", BACKENDS)
def test_device_iterations_split_the_first_axis(backend):
    step = compiled(
        lambda x: [x.mean((0,)) + x], [Value((2 * A, B), FLOAT32)], backend, iterations=3
    )
    for rows, columns in (2, 5), (4000, 3), (2, 1):
        x = drawn(np.random.default_rng(0), (3, rows, columns))
        assert_allclose(step(x.reshape(-1, columns))[0], x.mean(1, keepdims=True) + x, atol=1e-5)


def test_arguments_that_contradict_each_other_are_refused():
    step = compiled(lambda x, y: [x + y], [Value((A,), FLOAT32)] * 2, "native")
    with pytest.raises(Error, match="cannot take"):
        step(np.ones(3, FLOAT32), np.ones(1, FLOAT32))


def test_the_host_takes_any_size_and_must_keep_to_it():
    function = HostFunction("Cut", lambda x: [x[:4] * 2], [Value((A,), FLOAT32)])
    step = compiled(lambda x: [call_host(function, x)[0] + x], [Value((A,), FLOAT32)], "native")
    for size in (3, 0, 1):
        assert_array_equal(step(np.ones(size, FLOAT32))[0], np.full(size, 3, FLOAT32), strict=True)
    with pytest.raises(Error, match=r"declared to give \[float32\[a\]\], but gave \[float32\[4\]"):
        step(np.ones(5, FLOAT32))
