"""Each native kernel against its standard-ONNX expansion, on every instruction set here."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from graphs import build, on_cpu
from tilegrad.backends import kernels
from tilegrad.backends.cpu import CpuExecutable, lower_for_cpu
from tilegrad_compiler.core.values import Array, apply
from tilegrad_compiler.errors import Error
from tilegrad_compiler.operators.updates import UPDATES
from tilegrad_compiler.operators.windows import Windows

pytestmark = pytest.mark.parametrize("instruction_set", kernels.instruction_sets())


def floats(random, *shape):
    return random.normal(size=shape).astype(np.float32)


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
    filters = int(random.choice([1, 3, 9, 16, 19, 33, 70]))
    x, g = (batch, group * depth, *sizes), (batch, group * filters, *windows.counts(sizes))
    return [floats(random, *x), floats(random, *g)], {"group": group, **vars(windows)}


def max_pooling(random):
    windows, sizes = random_windows(random)
    x = floats(random, 2, 3, *sizes).round()  # with ties
    x.flat[random.integers(x.size, size=4)] = [np.nan, np.nan, -np.inf, -np.inf]
    return [x], vars(windows)


def max_pooling_grad(random):
    shape = ints(random, 1, 9, 4)
    return [floats(random, *shape), random.integers(35, size=shape)], {"sizes": (5, 7)}


def gather_grad(random):
    before, middle, after = (ints(random, 1, 20, random.integers(3)) for _ in range(3))
    g = floats(random, *before[:1], *middle, *after)
    return [g, np.asarray(random.integers(-4, 4, middle))], {"axis": len(before[:1]), "size": 4}


def relu_grad(random):
    g, y = floats(random, 2, int(random.integers(2, 40000)))
    g[0], y[:2] = np.inf, (0, np.nan)
    return [g, y], {}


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
    "GatherGrad": gather_grad,
    "MaxPooling": max_pooling,
    "MaxPoolingGrad": max_pooling_grad,
    "ReluGrad": relu_grad,
    "SeededDropout": seeded(rate=0.3),
    "SeededUniform": seeded(),
}


@pytest.mark.parametrize("name", kernels.NATIVE)
@pytest.mark.parametrize("seed", range(8))
def test_kernel_equals_its_expansion(name, seed, instruction_set):
    arrays, attributes = MAKERS[name](np.random.default_rng(seed))

    def function(*inputs):
        return apply(name, *inputs, **attributes)

    graph, _ = build(function, map(Array, arrays))
    lower_for_cpu(graph, True, lambda *_: None)
    assert [node.op_type for node in graph] == [name]
    native = on_cpu(function, arrays, instruction_set=instruction_set)
    for got, want in zip(native, on_cpu(function, arrays, native=False), strict=True):
        assert_allclose(got, want, rtol=1e-5, atol=1e-4, strict=True)
    alone = on_cpu(function, arrays, instruction_set=instruction_set, threads=1)
    np.testing.assert_array_equal(native[0], alone[0])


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
        executable = CpuExecutable(graph, 2, instruction_set)
        executable.bind({f"x{i}": x for i, x in enumerate(arrays)})
        executable.run()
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
