"""One graph of a function serves every size for which its assumptions hold."""

import random
from functools import partial
from typing import NamedTuple

import numpy as np
import pytest
import torch

from compiler import operator_cases
from compiler.opinfo import OPERATORS
from compiler.resizing import Resizable, calls_in
from tilegrad_compiler.core.dtypes import FLOAT32, FLOAT64, INT64
from tilegrad_compiler.core.values import Array, RunTimeFloat, apply, op
from tilegrad_compiler.functions.registry import FUNCTIONS

aten = torch.ops.aten
ours = type("Functions", (), {"__getattr__": lambda _, name: FUNCTIONS[name].body})()
A, B, C = 5, 7, 11
"""The free sizes. All others are fixed."""


def floats(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(len(shape)))


def indices(high, *shape):
    return torch.randint(high, shape, generator=torch.Generator().manual_seed(0))


def mask(*shape):
    return indices(2, *shape).bool()


class Case(NamedTuple):
    name: str
    args: tuple
    judge: object = None
    function: object = None
    assumes: tuple = ()
    may_be_empty: bool = True
    learns: bool = True


def case(name, *args, **settings):
    return pytest.param(Case(name, args, **settings), id=name)


filled = partial(case, may_be_empty=False)


def recurrent(cell, gates, states):
    weights = [floats(gates * 2, 3), floats(gates * 2, 2), floats(gates * 2), floats(gates * 2)] * 2
    first = [floats(2, B, 2)] * 2 if states == 2 else floats(2, B, 2)
    settings = True, 1, 0.0, True, True, False
    return filled(f"{cell}.input", floats(A, B, 3), first, weights, *settings)


def ctc_loss(x, targets, *_):
    frames, lengths = [x.shape[0]] * x.shape[1], [targets.shape[1]] * x.shape[1]
    return torch.ctc_loss(x, targets, frames, lengths, 0, 1, True)


def our_ctc_loss(x, targets):
    frames, lengths = (ours.full(x.shape[1:2], n) for n in (x.shape[0], targets.shape[1]))
    return ours.ctc_loss(x, targets, frames, lengths, 0, 1, True)


def strided_convolution(x, w, transposed):
    return case(
        "convolution",
        *(x, w, None, [2, 3], [1, 1], [1, 1], transposed, [0, 0], 2),
        may_be_empty=False,
    )


IMAGES, PATCHES = floats(C, 2, A, B), floats(A, 2, 4, 4)
ONE_LAYER = False, 1, 0.0, True, False, False
CASES = [
    case("linear", floats(A, B, 3), floats(2, 3), floats(2)),
    case("bmm", floats(2, A, B), floats(2, B, C)),
    case("einsum", "bik,bjk->bij", [floats(A, B, 2), floats(A, C, 2)]),
    case("embedding", floats(3, 2), indices(3, A, B), 1),
    case("native_layer_norm", floats(A, B, 3), [3], floats(3), floats(3), 1e-5),
    filled("native_group_norm", floats(A, 4, B), floats(4), floats(4), A, 4, B, 2, 1e-5),
    case("_softmax", floats(A, B), 1, False),
    case("logsumexp", floats(A, B), [0]),
    case("mean", floats(A, B), [0]),
    case("var.correction", floats(A, B), [1]),
    filled("amax", floats(A, B), [1]),
    case("cumsum", floats(A, B), 1),
    case("sort", floats(A, B), 1),
    filled("median.dim", floats(A, B), 1),
    case("cross_entropy_loss", floats(A, 3), indices(3, A), None, 2, 1, 0.1),
    filled("cross_entropy_loss", floats(A, B), indices(B + 1, A), None, 2, B),
    filled(
        "ctc_loss",
        *(floats(C, B, 3).log_softmax(2), indices(2, B, A) + 1),
        judge=ctc_loss,
        function=our_ctc_loss,
    ),
    filled(
        "scaled_dot_product_attention",
        *(floats(C, 2, A, 4), floats(C, 2, B, 4), floats(C, 2, B, 4), None, 0.0, True),
    ),
    filled(
        "scaled_dot_product_attention",
        *(floats(C, 2, A, 4), floats(C, 2, B, 4), floats(C, 2, B, 4), floats(C, 1, 1, B)),
    ),
    filled("scaled_dot_product_attention", *[floats(2, A, B)] * 3),
    recurrent("lstm", 4, 2),
    recurrent("gru", 3, 1),
    recurrent("rnn_tanh", 1, 1),
    filled("slice", floats(A, B), 1, 1, None, 2),
    filled("slice", floats(A, B), 0, None, -1),
    filled("select", floats(A, B), 1, -1),
    case("cat", [floats(A, 2), floats(B, 2), floats(3, 2)]),
    case("stack", [floats(A, B), floats(A, B)], 1),
    case("repeat", floats(A, 2), [2, B]),
    case("flip", floats(A, B), [0, 1]),
    filled("roll", floats(A, B), [2], [1]),
    case("constant_pad_nd", floats(A, B), [1, 2, A, 0], 3.0),
    filled("replication_pad1d", floats(2, A), [2, 1]),
    case("tril", floats(A, B), 1),
    case("diag_embed", floats(A), 1),
    case("arange", 0, A, 2, learns=False),
    filled("arange", 0.5, A, 0.75, learns=False),
    case("linspace.default", -1, 1, A, learns=False),
    case("eye", A, B, learns=False),
    case("index_add", floats(A, 2), 0, indices(1, B), floats(B, 2)),
    case("index_select", floats(A, 2), 0, indices(2, B)),
    case("scatter_reduce", floats(A, 2), 0, indices(2, B, 2), floats(B, 2), "amax"),
    case("index", floats(A, B, 2), [indices(2, C), indices(2, C)]),
    case("index", floats(A, B, 2), [mask(A, B)]),
    case("index", floats(2, A, 3), [None, mask(A), indices(3, 1)]),
    case("index_put", floats(A, B, 2), [mask(A)], floats(2)),
    case("masked_select", floats(A, B), mask(B)),
    case("masked_scatter", floats(A, 2), mask(A, 2), floats(A, 3)),
    case("nonzero", mask(A, B)),
    case("repeat_interleave.Tensor", indices(3, A)),
    case("bincount", indices(6, A), floats(A), 3, learns=False),
    case("histc", floats(A, B), 4, learns=False),
    case("_unique2", indices(6, A, B), True, True, True),
    case("unique_dim", indices(2, C, 2), 0, True, True, True),
    case("unique_consecutive", indices(2, C), True, True),
    strided_convolution(IMAGES, floats(4, 1, 3, 3), False),
    strided_convolution(IMAGES, floats(2, 2, 3, 3), True),
    case("convolution", PATCHES, floats(3, 2, 3, 3), None, [1], [0], [1], False, [0], 1),
    filled("max_pool2d_with_indices", IMAGES, [3, 3], [2, 2], [1, 1], [1, 1], True),
    filled("max_pool2d_with_indices", IMAGES, [A, B]),
    filled("avg_pool2d", IMAGES, [3, 3], [2, 2], [1, 1], True, False),
    filled("avg_pool2d", IMAGES, [A, B]),
    filled("_adaptive_avg_pool2d", IMAGES, [3, 2]),
    filled("adaptive_max_pool2d", IMAGES, [3, 2]),
    filled("upsample_nearest2d", IMAGES, [B, 4]),
    filled("upsample_bilinear2d", IMAGES, [B, 4], True),
    filled("upsample_bicubic2d", IMAGES, [B, 4], False),
    filled("_upsample_bilinear2d_aa", IMAGES, [3, 4], False),
    filled("grid_sampler_2d", IMAGES, floats(C, 3, B, 2), 0, 2, True),
    filled("im2col", IMAGES, [3, 3], [1, 1], [1, 1], [2, 2]),
    # A batch from the data, such as a detector's proposals, may be empty.
    case("max_pool2d_with_indices", PATCHES, [2, 2]),
    case("avg_pool2d", PATCHES, [3, 3], [2, 2], [1, 1]),
    case("_adaptive_avg_pool2d", PATCHES, [3, 2]),
    case("upsample_bilinear2d", PATCHES, [6, 3], False),
    case("grid_sampler_2d", PATCHES, floats(A, 3, 3, 2), 0, 0, False),
    case("native_group_norm", floats(A, 4, 3), floats(4), floats(4), A, 4, 3, 2, 1e-5),
    case("convolution", PATCHES, floats(2, 3, 3, 3), floats(3), [2], [0], [1], True, [1], 1),
    case("scaled_dot_product_attention", PATCHES, PATCHES, PATCHES, None, 0.0, True),
    case("scaled_dot_product_attention", floats(2, A, 4), floats(2, 3, 4), floats(2, 3, 4)),
    case("topk", floats(A, 4), 2),
    case("argmax", floats(A, 4), 1),
    case("lstm.input", floats(3, A, 2), [floats(1, A, 2)] * 2, [floats(8, 2)] * 2, *ONE_LAYER),
    filled("slice", floats(A, B), 1, 0, 4, assumes=("s1 >= 4",)),
    filled("topk", floats(A, B), 2, assumes=("s1 >= 2",)),
    filled("squeeze", floats(A, B), 0, assumes=("s0 != 1",)),
    filled("unfold", floats(A, B), 1, 3, 2, assumes=("s1 >= 3",)),
    filled("max_pool2d_with_indices", IMAGES, [2, 1], assumes=("s1 >= 2",)),
    case("amax", floats(A, B), [1], assumes=("s1 != 0",)),
]


@pytest.mark.parametrize("native", [False, True], ids=["standard", "native"])
@pytest.mark.parametrize("case", CASES)
def test_common_functions_assume_only_what_pytorch_depends_on(case, native):
    name, _, overload = case.name.partition(".")
    judge = case.judge or getattr(getattr(aten, name), overload or "__call__")
    function = case.function or FUNCTIONS[case.name].body
    graph = Resizable(judge, function, case.args, {}, (A, B, C), case.may_be_empty, case.learns)
    graph.compile(native)
    assert tuple(map(str, graph.conditions)) == case.assumes
    draws, names = random.Random(0), list(graph.examples)
    smallest = [dict.fromkeys(names, 1), *(graph.examples | {name: 0} for name in names)]
    others = [graph.other_sizes(draws) for _ in range(4)]
    assert sum(graph.check(sizes) for sizes in [*filter(graph.allows, smallest), *others]) >= 2


def _can_be_resized(case):
    """Others have a judge for one size, or rely on their callers to ask about bounds."""
    fixed = ("Shape", "Recurrence", "ScaledAttention", "Cholesky", "GatherGrad")
    return case.name not in (*fixed, "Slice", "TopK")


@pytest.mark.parametrize("case", filter(_can_be_resized, operator_cases.CASES), ids=str)
def test_operators_at_other_sizes(case):
    def operator(*inputs):
        return apply(case.name, *inputs, **case.attributes)

    tensors, draws = list(map(torch.tensor, case.arrays(np.float32))), random.Random(0)
    graph = Resizable(case.judge, operator, tensors, {})
    graph.compile(native=True)
    assert graph.check(graph.examples)
    for _ in range(3):
        graph.check(graph.other_sizes(draws))


_LEFT_OUT = (
    *(
        "linalg",
        "cholesky",
        "sorted",
        "bucketize",
        "interpolate",
        "upsample",
    ),  # resizing spoils them
    *("nll_loss", "scatter_reduce"),  # PyTorch's values for what is not used are arbitrary
)
SAMPLED = [name for name in OPERATORS if not any(part in name for part in _LEFT_OUT)]


def test_pytorchs_samples_at_other_sizes():
    draws, compared = random.Random(0), 0
    for name in draws.sample(SAMPLED, 60):
        for call in list(calls_in(OPERATORS[name], 1))[-2:]:
            (graph := Resizable(*call)).compile(native=True)
            compared += sum(graph.check(graph.other_sizes(draws)) for _ in range(3))
    assert compared > 100


def test_a_float_that_a_step_computes_promotes_like_a_number():
    half = RunTimeFloat(Array(np.array(0.5, FLOAT64)))
    whole, scalar = Array(np.array([1, 4], INT64)), Array(np.array(3, FLOAT32))
    results = [
        ours.mul(whole, half),
        ours.add(scalar, scalar, alpha=half),
        ours.clamp(whole, None, half),
        ours.pow(whole, half),
        ours.full([1], half),
        op.Mul(scalar, half),
    ]
    assert [y.data.tolist() for y in results] == [[0.5, 2], 4.5, [0.5, 0.5], [1, 2], [0.5], 1.5]
    assert {y.dtype for y in results} == {FLOAT32}
    with pytest.raises(TypeError):
        ours.smooth_l1_loss(scalar, scalar, 1, half)
