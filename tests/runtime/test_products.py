"""The kernels that multiply matrices, at sizes of several blocks, against PyTorch in float64."""

from collections import Counter

import numpy as np
import onnx
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

from graphs import caller, program_of
from tilegrad.backends import sessions
from tilegrad.backends.cpu.backend import Cpu
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.native._native import instruction_sets
from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.dtypes import BFLOAT16, FLOAT32
from tilegrad_compiler.core.symbols import Symbol
from tilegrad_compiler.core.values import Value, op
from tilegrad_compiler.operators.layout import narrow
from tilegrad_compiler.operators.windows import Windows


@pytest.fixture(autouse=True)
def many_cores(monkeypatch):
    monkeypatch.setattr(sessions, "allowed_cpus", lambda: 5)


def lowered(function, types):
    types = [Value(x.shape, x.dtype) for x in types]
    return Cpu().lower(program_of(function, types), lambda *_: None)


def kernels_in(image):
    return Counter(node.op_type for node in onnx.load_from_string(image.model).graph.node)


def everywhere(image, arrays):
    """The results on each instruction set, which five threads must not change."""
    for name in instruction_sets():
        alone, split = (caller(CpuExecutable(image, n, name))(*arrays) for n in (1, 5))
        for first, second in zip(alone, split, strict=True):
            assert_array_equal(first.astype(FLOAT32), second.astype(FLOAT32), err_msg=name)
        yield alone


def with_gradients(function, count):
    def whole(g, *inputs):
        def run(xs):
            return [function(*xs)]

        wanted = [i < count for i in range(len(inputs))]
        return [*run(inputs), *pull_back_function(run, inputs, [g], wanted)[:count]]

    return whole


def judged(function, count, g, *arrays):
    inputs = [torch.tensor(x.astype(np.float64), requires_grad=True) for x in arrays]
    y = function(*inputs)
    gradients = torch.autograd.grad(y, inputs[:count], torch.tensor(g.astype(np.float64)))
    return [x.detach().numpy() for x in (y, *gradients)]


def normal(*shapes):
    random = np.random.default_rng(0)
    return [random.normal(size=shape).astype(FLOAT32) for shape in shapes]


def products(a, b):
    return (y for (y,) in everywhere(lowered(lambda x, y: [x @ y], [a, b]), [a, b]))


@pytest.mark.parametrize(
    "scales", [(1, 1), (1e-36, 1e20), (1e-17, 1e-17), (1e30, 1e-30), (1e15, 1e15)]
)
def test_a_float32_product_is_as_accurate_as_pytorchs_at_any_scale(scales):
    a, b = (x * np.float32(s) for x, s in zip(normal((70, 1500), (1500, 90)), scales, strict=True))
    exact = a.astype(np.float64) @ b.astype(np.float64)
    allowed = 2 * np.linalg.norm((torch.tensor(a) @ torch.tensor(b)).numpy() - exact)
    assert all(np.linalg.norm(y - exact) < allowed for y in products(a, b))


def test_a_float32_product_loses_no_bit_of_an_operand():
    bits = np.random.default_rng(0).integers(0x6B000000, size=(300, 64), dtype=np.uint32)
    bits[:2] = np.arange(128).reshape(2, 64) + np.array([[0], [0x3FFFFFC0]])  # denormal; near 2
    for y in products(a := bits.view(FLOAT32), -np.eye(64, dtype=FLOAT32)):
        assert_array_equal(y, -a)


def test_infinities_in_a_product_keep_their_signs():
    a, b = normal((70, 80), (80, 90))
    a[3, 5], b[7, 11], b[5, :9], a[60, 0] = np.inf, -np.inf, 0, np.nan
    with np.errstate(all="ignore"):
        exact = (a[:, :, None].astype(np.float64) * b).sum(1)
    for y in products(a, b):
        assert_allclose(y, exact, atol=1e-4)


CONVOLUTIONS = {  # windows, sizes, and the groups with the channels and filters of each
    "padded": (Windows((3, 2), (1, 1), (1,) * 4, (1, 1)), (9, 13), (1, 67, 70)),
    "Winograd's": (Windows((3, 3), (1, 1), (1,) * 4, (1, 1)), (21, 33), (1, 35, 70)),
    "Winograd's, far padded": (Windows((3, 3), (1, 1), (0, 3) * 2, (1, 1)), (14, 9), (1, 67, 33)),
    "Winograd's, few": (Windows((3, 3), (1, 1), (1,) * 4, (1, 1)), (7, 6), (1, 150, 139)),
    "mostly padding": (Windows((3, 3), (1, 1), (2,) * 4, (2, 2)), (3, 5), (1, 97, 300)),
    "padded beyond": (Windows((2, 3), (2, 1), (4, 5) * 2, (1, 1)), (5, 4), (1, 66, 130)),
    "halving": (Windows((3, 3), (2, 2), (1,) * 4, (1, 1)), (6, 53), (1, 259, 33)),
    "strided": (Windows((3, 4), (2, 3), (1, 0) * 2, (1, 2)), (14, 25), (2, 65, 65)),
    "with gaps": (Windows((2, 3), (3, 2), (0, 1) * 2, (1, 2)), (11, 12), (1, 49, 90)),
    "first": (Windows((5, 5), (1, 1), (2,) * 4, (1, 1)), (32, 35), (1, 3, 40)),
    "pointwise": (Windows((1,), (1,), (0, 0), (1,)), (203,), (1, 130, 129)),
    "skipping": (Windows((1, 1, 2), (2, 2, 1), (0,) * 6, (1, 1, 1)), (4, 5, 3), (1, 64, 64)),
    "depthwise": (Windows((7, 5), (1, 1), (3, 2) * 2, (1, 1)), (12, 15), (37, 1, 1)),
    "depthwise strided": (Windows((3, 2), (2, 3), (1, 0) * 2, (2, 1)), (10, 9), (16, 1, 1)),
    "depthwise square": (Windows((3, 3), (1, 1), (1,) * 4, (2, 1)), (5, 29), (19, 1, 1)),
    "depthwise long": (Windows((7,), (1,), (1, 1), (1,)), (300,), (17, 1, 1)),
    "stem": (Windows((4, 4), (4, 4), (0,) * 4, (1, 1)), (12, 20), (1, 3, 40)),
    "patches": (Windows((2, 3), (2, 3), (0,) * 4, (1, 1)), (10, 9), (1, 21, 40)),
    "narrow": (Windows((3, 5), (1, 1), (2, 1) * 2, (2, 1)), (2, 3), (2, 3, 2)),
}


def check_exactly(image, judge, count, arrays):
    """Float32 holds any sum of small whole numbers, so a result is exact before it is rounded."""
    dtype, wanted = arrays[0].dtype, judged(judge, count, *arrays)
    for results in everywhere(image, arrays):
        for got, want in zip(results, wanted, strict=True):
            assert_array_equal(got.astype(FLOAT32), want.astype(dtype).astype(FLOAT32))


def whole_numbers(dtype, *shapes):
    return [(x * 3).round().astype(dtype) for x in normal(*shapes)]


def checked_convolution(name, dtype, channels_last=False):
    windows, sizes, (groups, depth, filters) = CONVOLUTIONS[name]

    def shapes(batch):
        weight = groups * filters, depth, *windows.kernel_shape
        images = (weight[0], *windows.counts(sizes)), (groups * depth, *sizes)
        y, x = ((batch, *s[channels_last:], *s[:channels_last]) for s in images)
        return y, x, weight, weight[:1]

    def laid_out(convolve):
        if not channels_last:
            return convolve
        return lambda x, *rest: convolve(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)

    def judge(*operands):
        geometry = windows.strides, windows.before, windows.dilations
        return getattr(torch, f"conv{len(sizes)}d")(*operands, *geometry, groups)

    function = with_gradients(laid_out(lambda *xs: op.Conv(*xs, group=groups, **vars(windows))), 2)
    image = lowered(function, [Value(shape, dtype) for shape in shapes(Symbol.named("a"))])
    for batch in 5, 0:
        check_exactly(image, laid_out(judge), 2, whole_numbers(dtype, *shapes(batch)))
    return kernels_in(image)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_a_convolution_and_its_gradients_with_any_batch(name, dtype):
    kernels = checked_convolution(name, dtype)
    assert kernels["Convolution"] + kernels["ConvolutionGradWeight"] + kernels["Product"] == 3


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("name", ["depthwise", "depthwise strided", "depthwise square"])
def test_a_depthwise_convolution_keeps_its_channels_last(name, dtype):
    kernels = checked_convolution(name, dtype, channels_last=True)
    assert kernels["ConvolutionChannelsLast"] == 2
    assert not (kernels["Permutation"] or kernels["Transpose"])


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("name", ["stem", "patches"])
def test_a_convolution_over_patches_is_a_product(name, dtype):
    assert checked_convolution(name, dtype, channels_last=True)["Product"] == 3


@pytest.mark.parametrize("zeros", ["none", "of both", "of the deep one"])
@pytest.mark.parametrize(
    ("rows", "depth", "columns", "rank"),
    [(301, 700, 450, 8), (96, 3000, 90, 1), (530, 70, 333, 33)],
)
def test_a_product_takes_in_an_adapters(rows, depth, columns, rank, zeros):
    def adapted(linear):
        return lambda x, thin, up, w, bias: linear(x, w, bias) + linear(thin, up) * 2

    shapes = (rows, columns), (rows, depth), (rows, rank), (columns, rank), (columns, depth)
    arrays = whole_numbers(FLOAT32, *shapes, (columns,))
    arrays[1][::3] *= zeros == "none"
    arrays[2][::3] *= zeros != "of both"
    function = adapted(lambda *xs: op.Gemm(*xs, transA=False, transB=True))
    image = lowered(with_gradients(function, 3), arrays)
    assert kernels_in(image)["ProductAndTerm"]
    check_exactly(image, adapted(torch.nn.functional.linear), 3, arrays)


def test_an_adapters_gradient_joins_that_of_its_layer():
    def adapted(linear):
        return lambda x, down, up, w: linear(x, w) + linear(linear(x, down), up) * 0.5

    arrays = whole_numbers(FLOAT32, (200, 170), (200, 130), (4, 130), (170, 4), (170, 130))
    function = adapted(lambda *xs: op.Gemm(*xs, transA=False, transB=True))
    image = lowered(with_gradients(function, 3), arrays)
    assert kernels_in(image)["ProductAndTerm"] == 2
    check_exactly(image, adapted(torch.nn.functional.linear), 3, arrays)


def check_attention(causal, arrays):
    def judge(q, k, v, bias):
        hidden = torch.full((q.shape[1], k.shape[1]), -torch.inf if causal else 0.0).triu(1)
        return (q @ k.mT * 0.25 + bias + hidden).softmax(-1) @ v

    attributes = {"scale": 0.25, "causal": causal, "rate": 0.0, "stream": 0}
    image = lowered(with_gradients(lambda *xs: op.ScaledAttention(*xs, **attributes), 3), arrays)
    wanted, error = judged(judge, 3, *arrays), 3e-6 if arrays[0].dtype == FLOAT32 else 2**-7
    for results in everywhere(image, arrays):
        for got, want in zip(results, wanted, strict=True):
            assert_allclose(got.astype(np.float64), want, rtol=0, atol=error * np.abs(want).max())


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize(
    ("queries", "keys", "causal"), [(801, 530, True), (290, 600, True), (270, 777, False)]
)
def test_attention_over_several_blocks_of_keys(queries, keys, causal, dtype):
    shapes = (queries, 40), (queries, 25), (keys, 25), (keys, 40), (1, keys)
    arrays = [x.astype(dtype) for x in normal(*((2, *shape) for shape in shapes))]
    arrays[-1][0, :, 300:] += 3  # which raises the largest score
    arrays[-1][1, :, causal:260] = -np.inf  # and these hide a whole block
    check_attention(causal, arrays)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("lowest", [-np.inf, -3e38])
@pytest.mark.parametrize(("count", "causal"), [(130, False), (600, False), (300, True)])
def test_attention_skips_the_last_keys_that_a_bias_hides(count, causal, lowest, dtype):
    arrays = normal(*[(3, count, 40)] * 4, (3, count, count))
    reaches = np.stack(np.broadcast_arrays(np.arange(1, count + 1), 70, count - np.arange(count)))
    arrays[-1][np.arange(count) >= reaches[..., None]] = lowest
    arrays[-1][1, 5] = -3e38  # a query that sees nothing weighs all keys alike
    arrays = [x.astype(dtype) for x in arrays]
    check_attention(causal, arrays)


def test_an_infinity_in_an_image_keeps_its_sign_where_winograd_would_lose_it():
    windows = CONVOLUTIONS["Winograd's"][0]
    arrays = normal((2, 32, 16, 16), (2, 32, 16, 16), (32, 32, 3, 3))
    arrays[1][1, 5, 7, 8] = np.inf
    function = with_gradients(lambda *xs: op.Conv(*xs, group=1, **vars(windows)), 2)
    wanted = judged(lambda x, w: torch.conv2d(x, w, padding=1), 2, *arrays)
    for results in everywhere(lowered(function, arrays), arrays):
        for got, want in zip(results, wanted, strict=True):
            assert_allclose(got, want, atol=1e-4, equal_nan=False)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize(("rows", "width"), [(3001, 37), (70, 2500)])
def test_a_deep_product_is_cut_along_its_depth(rows, width, dtype):
    arrays = whole_numbers(dtype, (rows, 45), (rows, width), (45, width), (45,))
    arrays[0][::3] = arrays[1][1::4] = 0
    function = with_gradients(lambda *xs: op.Gemm(*xs, transA=False, transB=True), 2)
    check_exactly(lowered(function, arrays), torch.nn.functional.linear, 2, arrays)


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize(
    ("rows", "depth", "columns"),
    [(2500, 700, 170), (2404, 41, 80), (40, 333, 5000), (90, 700, 190)],
)
def test_threads_that_help_each_other_give_the_exact_product(rows, depth, columns, dtype):
    a, b = whole_numbers(dtype, (rows, depth), (depth, columns))
    exact = (a.astype(np.float64) @ b.astype(np.float64)).astype(dtype)
    for y in products(a, b):
        assert_array_equal(y.astype(FLOAT32), exact.astype(FLOAT32))


def test_kernels_read_a_value_in_other_shapes_with_any_batch():
    def function(x, w):
        y = x.reshape(x.shape[0] * 30, 40) @ w
        return [y.reshape(x.shape[0] * 50, 30) @ y.reshape(x.shape[0], 30, 50).sum((0,), False)]

    image = lowered(function, [Value((Symbol.named("a"), 1200), FLOAT32), *normal((40, 50))])
    assert not kernels_in(image)["Reshape"]
    for batch in 3, 1, 0:
        x, w = whole_numbers(FLOAT32, (batch, 1200), (40, 50))
        y = x.reshape(-1, 40) @ w
        for (got,) in everywhere(image, [x, w]):
            assert_array_equal(got, y.reshape(-1, 30) @ y.reshape(-1, 30, 50).sum(0))


@pytest.mark.parametrize("dtype", [FLOAT32, BFLOAT16])
@pytest.mark.parametrize("axis", range(3))
def test_slices_and_concatenations_with_any_batch(axis, dtype):
    def function(x):
        size = x.shape[axis]
        front, back = narrow(x, axis, 0, size // 3), narrow(x, axis, size // 3, size)
        return [op.Concat(back, x, front, axis=axis)]

    image = lowered(function, [Value((Symbol.named("a"), 130, 67), dtype)])
    assert b"node_Section" in image.model and b"node_Concatenation" in image.model
    for batch in 7, 1, 0:
        x = normal((batch, 130, 67))[0].astype(dtype)
        front, back = np.split(x, [x.shape[axis] // 3], axis)
        for (y,) in everywhere(image, [x]):
            assert_array_equal(y, np.concatenate([back, x, front], axis))
