"""Each native kernel against its standard-ONNX expansion, on every instruction set here."""

import os

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

from graphs import build, on_cpu, on_numpy
from tilegrad.backends.cpu.backend import image_of, lower_for_cpu
from tilegrad.backends.cpu.executable import CpuExecutable
from tilegrad.backends.cpu.fusion import INSTRUCTIONS
from tilegrad.backends.cpu.native import NATIVE
from tilegrad.native._native import instruction_sets
from tilegrad_compiler.autodiff.walk import pull_back_function
from tilegrad_compiler.core.values import Array, apply, op
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.updates import UPDATES
from tilegrad_compiler.operators.windows import Windows
from tilegrad_compiler.training.program import Program

SEEDS = int(os.environ.get("KERNEL_SEEDS", 8))
VECTOR_SETS = [x for x in instruction_sets() if x not in ("amx", "avx512_bf16")]
"""Those two are avx512 but for their products, which test_products.py runs."""
pytestmark = pytest.mark.parametrize("instruction_set", VECTOR_SETS)


def floats(random, *shape):
    return np.asarray(random.normal(size=shape), np.float32)


def ints(random, low, high, count):
    return tuple(random.integers(low, high, count).tolist())


def random_windows(random):
    rank = random.integers(1, 4)
    kernel = ints(random, 1, 4, rank)
    pads = tuple(int(random.integers(k // 2 + 1)) for k in kernel * 2)
    windows = Windows(kernel, ints(random, 1, 4, rank), pads, ints(random, 1, 3, rank))
    return windows, tuple(span + int(random.integers(6)) for span in windows.spans)


def conv_grad_weight(random):
    windows, sizes = random_windows(random)
    batch, group, depth = ints(random, 1, 4, 3)
    filters = int(random.choice([1, 1, 2, 3, 9, 16, 19, 33, 70]))
    x, g = (batch, group * depth, *sizes), (batch, group * filters, *windows.counts(sizes))
    return [floats(random, *x), floats(random, *g)], {"group": group, **vars(windows)}


def max_pooling(random):
    windows, sizes = random_windows(random)
    sizes = (*sizes[:-1], sizes[-1] + int(random.choice([0, 45])))
    x = floats(random, 2, 3, *sizes).round()  # with ties
    x.flat[random.integers(x.size, size=4)] = [np.nan, np.nan, -np.inf, -np.inf]
    return [x], vars(windows)


def max_pooling_grad(random):
    shape = ints(random, 1, 9, 4)
    return [floats(random, *shape), random.integers(35, size=shape)], {"sizes": (5, 7)}


def gather(random):
    x = floats(random, *ints(random, 4, 20, random.integers(1, 4)))
    return [x, np.asarray(random.integers(-4, 4, ints(random, 1, 9, random.integers(3))))], {
        "axis": x.ndim - 1
    }


def gather_grad(random):
    before, middle, after = (ints(random, 1, 20, random.integers(3)) for _ in range(3))
    g = floats(random, *before[:1], *middle, *after)
    return [g, np.asarray(random.integers(-4, 4, middle))], {"axis": len(before[:1]), "size": 4}


def convolution(transposed):
    def make(random):
        windows, sizes = random_windows(random)
        sizes = (*sizes[:-1], sizes[-1] + int(random.choice([80, 95, 104])))
        (batch, group), (depth, filters) = ints(random, 1, 4, 2), ints(random, 1, 11, 2)
        attributes, w = (
            {"group": group, **vars(windows)},
            (group * filters, depth, *windows.kernel_shape),
        )
        if not transposed:
            return [
                floats(random, batch, group * depth, *sizes),
                floats(random, *w),
                floats(random, w[0]),
            ], attributes
        g = floats(random, batch, group * filters, *windows.counts(sizes))
        leftovers = tuple(np.subtract(sizes, windows.covered(g.shape[2:])).tolist())
        return [g, floats(random, *w)], {**attributes, "output_padding": leftovers}

    return make


def reduce_sum(random):
    axes = [(0,), (0, 2), (2,), (0, 1)][random.integers(4)]
    is_small = random.integers(2)
    axes = (0, 1, 2) if axes == (2,) and random.integers(2) else axes
    return [floats(random, *ints(random, *((2, 16) if is_small else (17, 70)), 3))], {
        "axes": axes,
        "keepdims": bool(random.integers(2)),
    }


def gemm(random):
    (rows, depth, columns), flips = ints(random, 1, 49, 3), ints(random, 0, 2, 2)
    columns = int(random.choice([columns, 32]))
    if random.integers(4):  # in several blocks
        rows, depth, columns = (int(random.integers(24, most)) for most in (900, 600, 450))
    if random.integers(2):  # which may be read in place
        rows, depth = rows + -rows % 4, depth + -depth % 16
    shapes = [(rows, depth)[:: 1 - 2 * flips[0]], (depth, columns)[:: 1 - 2 * flips[1]], (columns,)]
    arrays = [floats(random, *shape) for shape in shapes[: random.integers(2, 4)]]
    return arrays, {"transA": bool(flips[0]), "transB": bool(flips[1])}


def matmul(random):
    batch, (rows, depth, columns) = ints(random, 1, 5, 2), ints(random, 24, 130, 3)
    left, right = [(batch, batch), (batch, ()), ((), batch)][random.integers(3)]
    return [floats(random, *left, rows, depth), floats(random, *right, depth, columns)], {}


def cross_entropy(with_gradient):
    def make(random):
        rows, classes = ints(random, 1, 300, 2)
        logits, labels = floats(random, rows, classes) * 9, random.integers(-1, classes, rows)
        logits[logits < -20] = -np.inf
        return [*[floats(random, rows)] * with_gradient, logits, labels], {"ignored": -1}

    return make


def normalization(with_gradient):
    def make(random):
        shape = n, g, c, d = ints(random, 2, 30, 4)
        axes, weights = [((0, 2, 3), (g, 1, 1)), ((2, 3), (g, c, 1)), ((2, 3), (c, d)), ((3,), ())][
            random.integers(4)
        ]
        x, scale = floats(random, *shape) + 5, floats(random, *weights)
        slope = floats(random, n, g, c, d) + (x - 4) / 3  # so that its sums do not cancel
        inputs = [slope, x, scale] if with_gradient else [x, scale, scale * 2]
        return [np.asarray(array) for array in inputs], {"axes": axes, "epsilon": 0.1}

    return make


def attention(with_gradient):
    def make(random):
        (queries, keys), (width, value_width) = ints(random, 1, 140, 2), ints(random, 1, 40, 2)
        keys += int(random.choice([0, 256]))  # a second block
        shapes = [(queries, value_width)] * with_gradient + [
            (queries, width),
            (keys, width),
            (keys, value_width),
        ]
        inputs = [floats(random, 2, 3, *shape) for shape in shapes]
        inputs += [
            floats(random, *[(2, 1, 1), (3, queries), ()][random.integers(3)], keys),
            random.integers(2**62, size=2),
        ]
        rate = float(random.choice([0, 0.25]))
        attributes = {"scale": 0.3, "causal": bool(random.integers(2)), "rate": rate, "stream": 3}
        return inputs if rate else inputs[: -1 - random.integers(2)], attributes

    return make


def seeded(**attributes):
    def make(random):
        x = floats(random, 3, int(random.integers(1, 20000)))
        return [x, random.integers(2**62, size=2)], {
            "stream": int(random.integers(99)),
            **attributes,
        }

    return make


MAKERS = {
    "ConvGradWeight": conv_grad_weight,
    "Equal": lambda random: ([random.integers(3, size=ints(random, 1, 40, 2)), np.array(1)], {}),
    "Gather": gather,
    "GatherGrad": gather_grad,
    "Gemm": gemm,
    "MatMul": matmul,
    "MaxPooling": max_pooling,
    "MaxPoolingGrad": max_pooling_grad,
    "Conv": convolution(transposed=False),
    "ConvTranspose": convolution(transposed=True),
    "SizedConvTranspose": convolution(transposed=True),
    "CrossEntropy": cross_entropy(with_gradient=False),
    "CrossEntropyGrad": cross_entropy(with_gradient=True),
    "NormBackward": normalization(with_gradient=True),
    "Normalization": normalization(with_gradient=False),
    "ReduceSum": reduce_sum,
    "ScaledAttention": attention(with_gradient=False),
    "ScaledAttentionGrad": attention(with_gradient=True),
    "SeededDropout": seeded(rate=0.3),
    "SeededUniform": seeded(),
}


def check(function, arrays, instruction_set):
    """Gives the native nodes that were used."""
    graph, _ = build(function, map(Array, arrays))
    lower_for_cpu(graph, True, lambda *_: None)
    native = on_cpu(function, arrays, instruction_set=instruction_set)
    for got, want in zip(native, on_cpu(function, arrays, native=False), strict=True):
        size = np.abs(want[np.isfinite(want)]).max(initial=1)
        assert_allclose(got, want, rtol=1e-5, atol=3e-6 * size, strict=True)
    for got, alone in zip(native, on_cpu(function, arrays, True, instruction_set, 1), strict=True):
        np.testing.assert_array_equal(got, alone)
    return [node.op_type for node in graph if node.domain]


@pytest.mark.parametrize("name", sorted(NATIVE.keys() - {"Recurrence", "RecurrenceGrad"}))
@pytest.mark.parametrize("seed", range(SEEDS))
def test_kernel_equals_its_expansion(name, seed, instruction_set):
    arrays, attributes = MAKERS[name](np.random.default_rng(seed))
    used = check(lambda *xs: apply(name, *xs, **attributes), arrays, instruction_set)
    assert used == ["ScaledAttention"] * (name == "ScaledAttentionGrad") + [
        NATIVE[name].kernel.name
    ]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_recurrence_and_its_gradient(seed, instruction_set):
    random, (cell, gates) = np.random.default_rng(seed), [("lstm", 4), ("gru", 3)][seed % 2]
    (time, batch, width), reverse = ints(random, 1, 40, 3), bool(random.integers(2))
    shapes = [
        (time, batch, gates * width),
        (gates * width, width),
        (gates * width,),
        *[(batch, width)] * (gates - 2),
    ]

    def run(xs):
        return apply("Recurrence", *xs[:3], None, *xs[3:], cell=cell, reverse=reverse)

    def function(*inputs):
        outputs = run(inputs)
        return [*outputs, *pull_back_function(run, inputs, outputs, [True] * len(inputs))]

    used = check(function, [floats(random, *shape) / 4 for shape in shapes], instruction_set)
    assert {"Recurrence", "RecurrenceGrad"} <= set(used)


@pytest.mark.parametrize("instruction", INSTRUCTIONS[INSTRUCTIONS.index("Add") :])
def test_each_fused_instruction_over_the_whole_range(instruction, instruction_set):
    name, _, approximate = instruction.partition(" ")
    attributes = {"approximate": approximate or "none"} if name.startswith("Gelu") else {}
    x = np.array([*np.linspace(-12, 12, 4001), 0, np.nan, 1e-8, 1e-3, -50, 95, -95], np.float32)
    arrays = [x[::-1].copy(), x] if name.endswith(("Grad", "Add", "Sub", "Mul", "Div")) else [x]

    def function(*inputs):
        return [-apply(name, *inputs, **attributes)[0]]

    exact = on_numpy(function, [array.astype(np.float64) for array in arrays])[0]
    floor = 4e-6 if name.startswith("Gelu") else 1e-37  # 1 + erf has no small relative error
    assert_allclose(
        on_cpu(function, arrays, True, instruction_set)[0], exact, rtol=1e-6, atol=floor
    )


def test_gelu_far_out_is_as_pytorchs(instruction_set):
    x = torch.tensor([-torch.inf, -1e30, -6.3, 6.3, 1e30, torch.inf], dtype=torch.float64)
    wanted = x * torch.special.ndtr(x), torch.ops.aten.gelu_backward(torch.ones_like(x), x)

    def function(g, x):
        return [-op.Gelu(x, approximate="none"), -op.GeluGrad(g, x, approximate="none")]

    results = on_cpu(function, [np.ones(6, np.float32), x.float().numpy()], True, instruction_set)
    assert_allclose(np.negative(results), torch.stack(wanted), rtol=1e-6, atol=1e-7)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_chains_with_broadcasts_and_branches(seed, instruction_set):
    random = np.random.default_rng(seed)
    a, b, c = shape = ints(random, 2, 40 if seed % 2 else 16, 3)
    arrays = [floats(random, *s) for s in (shape, shape, (c,), (b, 1), (a, 1, c), (1,))]
    picks = random.integers(1000, size=(40, 3))

    def function(*inputs):
        values = list(inputs)
        for kind, i, j in picks:
            x, y = values[-1 - i % 3], values[j % len(values)]
            ways = [
                x + y,
                x - y,
                op.Tanh(x) * op.Sigmoid(y),
                op.Relu(x + y),
                op.Sin(x),
                x.sum((0,)) / 99,
            ]
            is_inside = ~(x <= inputs[2]) & (y < 1) | op.Equal(x, y)
            ways += [
                op.Where(is_inside, x, y),
                is_inside.cast(x.dtype),
                op.Where(inputs[3] > 0, y, 2),
                y.expand(*shape),
                x.reshape(x.size).reshape(*x.shape),
            ]
            values.append(ways[kind % len(ways)])
        return [*values[len(inputs) :: 5], (inputs[0] + inputs[2] < 0).cast(np.dtype(int))]

    assert "Fused" in check(function, arrays, instruction_set)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_norm_takes_over_the_addition_and_the_relu_after_it(seed, instruction_set):
    arrays, attributes = MAKERS["Normalization"](random := np.random.default_rng(seed))

    def function(x, scale, bias, skipped):
        y = op.Normalization(x, scale, bias, **attributes)
        return [[op.Relu(y + skipped), skipped + y, op.Relu(y)][seed % 3]]

    used = check(function, [*arrays, floats(random, *arrays[0].shape)], instruction_set)
    assert used == ["Normalization"]


@pytest.mark.parametrize("gives_places", [False, True])
def test_pooling_goes_before_a_relu_unless_its_places_show(gives_places, instruction_set):
    random, geometry = np.random.default_rng(0), vars(Windows((3,), (2,), (1, 1), (1,)))
    arrays = [floats(random, 2, 3, 41).round() - 1, floats(random, 2, 3, 21)]
    arrays[0][0, 0, 5] = np.nan

    def function(x, g):
        y, places = apply("MaxPooling", rectified := op.Relu(x), **geometry)
        gradient = op.ReluGrad(op.MaxPoolingGrad(g, places, sizes=(41,)), rectified)
        return [y, gradient, *[places] * gives_places]

    used = check(function, arrays, instruction_set)
    assert (used[0], used[-1]) == ("Fused" if gives_places else "MaxPooling", "MaxPoolingGrad")


UPDATE_FORMS = {
    "SgdUpdate": (4, [(0, {"nesterov": False}), (1, {"nesterov": False}), (1, {"nesterov": True})]),
    "AdamUpdate": (5, [(2, {"decoupled": True}), (3, {"decoupled": False})]),
    "RmsPropUpdate": (5, [(n + c, {"centered": bool(c)}) for n in (1, 2) for c in (0, 1)]),
}


@pytest.mark.parametrize("name", sorted(UPDATES))
@pytest.mark.parametrize("size", [1, 37, 40001])
def test_update_in_place_equals_its_expansion(name, size, instruction_set):
    random, (settings, forms) = np.random.default_rng(size), UPDATE_FORMS[name]
    for moments, attributes in forms:
        arrays = [floats(random, size), floats(random, size), np.array(3, np.float32)]
        arrays += [np.array(random.uniform(0.3, 0.9)) for _ in range(settings)]
        arrays += [random.uniform(2, 3, size).astype(np.float32) / 4**i for i in range(moments)]
        state = [0, 2, *range(3 + settings, len(arrays))]

        def function(*inputs, attributes=attributes):
            return apply(name, *inputs, **attributes)

        expected = on_cpu(function, arrays, native=False)
        graph, _ = build(function, map(Array, arrays))
        for position, output in zip(state, graph.outputs, strict=True):
            output.name = f"x{position}.next"
        lower_for_cpu(graph, True, lambda *_: None)
        assert f"{name}InPlace" in [node.op_type for node in graph]
        executable = CpuExecutable(image_of(Program(graph)), 2, instruction_set)
        executable.bind({f"x{i}": x for i, x in enumerate(arrays)})
        executable.run([], None)
        for position, want in zip(state, expected, strict=True):
            assert_allclose(arrays[position], want, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "attributes"),
    [("GatherGrad", {"axis": 0, "size": 4}), ("MaxPoolingGrad", {"sizes": (4,)})],
)
@pytest.mark.parametrize("index", [4, -5, 2**40])
def test_an_index_out_of_range_is_an_error(name, attributes, index, instruction_set):
    arrays = [np.ones((1, 1, 2), np.float32), np.array([[[0, index]]])]
    with pytest.raises(Error, match="out of range"):
        on_cpu(lambda *xs: apply(name, *xs, **attributes), arrays, True, instruction_set)


@pytest.mark.parametrize("flips", [False, True])
@pytest.mark.parametrize("share", [0.3, 1])
def test_a_product_that_leaves_out_rows_of_zeros_still_spreads_a_nan(flips, share, instruction_set):
    random = np.random.default_rng(0)
    a, b = floats(random, 301, 150), floats(random, 301 if flips else 150, 131)
    a[random.random(301) < share], a[7] = 0, 0
    a[5, :-1], b[7, 3] = 0, np.inf
    attributes = {"transA": flips, "transB": False}
    used = check(
        lambda *xs: apply("Gemm", *xs, **attributes), [a, b, floats(random, 131)], instruction_set
    )
    assert used == ["Product"]
