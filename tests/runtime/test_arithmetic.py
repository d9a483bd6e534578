"""Operands on which a careless formula loses digits: flat rows, long sums, wide integers."""

import onnx
import pytest
import torch
from torch.nn import functional as F
from torch.testing import assert_close

import tilegrad
from judges import Model, check_training
from tilegrad import eager

BACK_ENDS = {
    "native": tilegrad.Options,
    "standard": lambda: tilegrad.Options().useNativeKernels(False),
    "simulator": lambda: tilegrad.Options().useIpuModel(True),
}


def compiled(function, back_end="native"):
    return tilegrad.inferenceModel(Model(lambda _, *x: function(*x)), BACK_ENDS[back_end]())


def with_gradients(functions):
    def all_of_them(x):
        results = {}
        for name, function in functions.items():
            with torch.enable_grad():
                y = function(leaf := x.detach().requires_grad_())
            slopes = (torch.arange(y.numel()) % 7 + 32).view(y.shape).to(y.dtype)
            results[name] = y.detach()
            results[f"gradient of {name}"] = torch.autograd.grad(y, leaf, slopes)[0]
        return results

    return all_of_them


def assert_near(found, exact, dtype, units):
    """Within so many units in the last place of each result's largest element, or of 1."""
    for name, y in exact.items():
        floor = 1 if dtype == torch.float32 else 0
        limit = units * torch.finfo(dtype).eps * max(y.abs().max().item(), floor)
        assert (found[name].double() - y).abs().max() <= limit, name


NORMS = {
    "layer": lambda x: F.layer_norm(x, x.shape[1:]),
    "batch": lambda x: F.batch_norm(x, None, None, training=True),
    "batch of rows": lambda x: F.batch_norm(x.view(-1, 4), None, None, training=True),
    "group": lambda x: F.group_norm(x, 2),
    "instance": F.instance_norm,
    "var": lambda x: x.var(2),
    "std": lambda x: x.std((0, 2)),
}


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_norms_of_flat_rows_and_of_rows_with_a_large_mean(back_end):
    step = compiled(norms := with_gradients(NORMS), back_end)
    for level in 1000.1, 1.1e10:  # a constant changes no norm, and zeros need no rounding
        x = torch.full((3, 4, 289), level)
        assert_near(step(x), norms(torch.zeros(x.shape).double()), torch.float32, 128)
    x = torch.randn(3, 4, 289) + 1000.1
    ours, theirs = step(x), norms(x)
    for name, y in norms(x.double()).items():
        limit = 2 * (theirs[name] - y).abs().max() + 1e-6 * y.abs().max()
        assert (ours[name] - y).abs().max() <= limit, name


SUMS = {
    "all": lambda x: x.sum(),
    "columns": lambda x: x.view(-1, 4).sum(0),
    "middle": lambda x: x.view(2, -1, 2).sum(1),
    "apart": lambda x: x.view(-1, 2, 7, 2).mean((0, 2)),
    "running": lambda x: x.cumsum(0),
}


@pytest.mark.parametrize("back_end", BACK_ENDS)
def test_long_sums_and_products(back_end):
    products = {"running product": lambda x: x[:20000].cumprod(0)}  # in float64, which IPUs lack
    sums = with_gradients(SUMS | products if back_end != "simulator" else SUMS)
    x = torch.full((28 * 2003,), 0.9999)
    assert_near(compiled(sums, back_end)(x), sums(x.double()), torch.float32, 8)


def test_a_running_product_overflows_only_where_pytorchs_does():
    x = torch.tensor([[0] + [1e30] * 39, [1e-30, 1e30, 1e30, 1e-30] * 10, [0, torch.inf] * 20])
    assert_close(compiled(lambda x: x.cumprod(1))(x), x.cumprod(1), equal_nan=True)


def test_our_eager_library_is_as_accurate():
    x = torch.full((28 * 2003,), 1000.1)
    ours = eager.from_numpy(x.numpy())
    found = {name: torch.from_dlpack(function(ours)) for name, function in SUMS.items()}
    assert_near(found, {name: f(x.double()) for name, f in SUMS.items()}, torch.float32, 2)
    rows = ours.view(28, -1)
    assert not rows.var(1).any() and not eager.nn.functional.layer_norm(rows, (2003,)).any()


def integer_arithmetic(a, b):
    return [
        *(a.sum(), a.sum(0), a.sum(1, dtype=a.dtype), a.cumsum(1), a[:0].sum(0), a.trace()),
        *((a | 1).prod(), (a | 1).prod(1), a.prod(0, dtype=a.dtype), a[:0].prod(0), a.cumprod(1)),
        *(a @ b.T, F.linear(a, b, b[:, 0]), F.conv1d(a[None], b[None, :, :3]), a**3),
        *(a.maximum(b), a.minimum(b), a.amax(1), a.min(), a.clamp(b[0], b[1]), a.relu()),
        *(a.abs(), a.sign(), a // (b | 1), a % 7, a >> 3),
    ]


@pytest.mark.parametrize("dtype", [torch.int64, torch.int32, torch.int16])
def test_integers_are_exact_and_wrap_around(dtype):
    step, limits = compiled(integer_arithmetic), torch.iinfo(dtype)
    for low, high in (limits.min, limits.max), (limits.max - 9, limits.max), (0, 2**32):
        operands = torch.randint(low, high, (2, 4, 11)).to(dtype)
        assert_close(step(*operands), integer_arithmetic(*operands), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_counts_beyond_16_bits(dtype):
    labels = torch.zeros(70_000, dtype=torch.int64)
    means = with_gradients(
        {
            "mean": torch.mean,
            "cross entropy": lambda x: F.cross_entropy(x, labels),
            "weighted nll": lambda x: F.nll_loss(x, labels, torch.ones(2, dtype=x.dtype)),
            "pool": lambda x: F.avg_pool2d(
                x.view(1, 350, 400) / 64, (350, 400), divisor_override=2
            ),
            "ties": lambda x: x.amax() + x.median(),
            "bag": lambda x: F.embedding_bag(torch.arange(70_000)[None], x, mode="mean"),
            "scatter": lambda x: x[0].detach().scatter_reduce(0, labels, x[:, 0], "mean"),
        }
    )
    x = torch.ones(70_000, 2, dtype=dtype)
    assert_near(compiled(means)(x), means(x.double()), dtype, 2)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32])
@pytest.mark.filterwarnings("ignore:.*is out of bounds")
def test_draws_keep_pytorchs_bounds_and_mean(dtype):
    def draws(x):
        near, coarse = x.clone().uniform_(0, 2), x.clone().uniform_(10_000, 10_128)
        return torch.rand_like(x), near, coarse, torch.randint_like(x, 4000, 4999)

    x = torch.zeros(400_000, dtype=dtype)
    for ours, theirs, bound in zip(compiled(draws)(x), draws(x), (1, 2, 10_128, 4999), strict=True):
        ours, theirs = ours.double(), theirs.double()
        assert ours.max() < bound
        assert abs(ours.mean() - theirs.mean()) < 5 * theirs.std() * (2 / len(x)) ** 0.5


def test_float64_draws_do_not_repeat():
    assert compiled(torch.rand_like)(torch.zeros(50_000).double()).unique().numel() == 50_000


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_first_minus_one_ends_a_rows_labels(reduction):
    def forward(m, labels):
        rows = F.multilabel_margin_loss(m.scores, labels, reduction=reduction)
        one = F.multilabel_margin_loss(m.scores[1], labels[1], reduction=reduction)
        return rows, one, tilegrad.identity_loss(rows.sum() + one, "none")

    labels = torch.tensor([[0, 2, -1, -1], [3, -1, 1, 0], [-1, 2, 2, 2], [1, 1, 0, 1]])
    twins = check_training(Model(forward, scores=torch.randn(4, 4)), labels)
    with pytest.raises(tilegrad.Error, match="out of range"):
        twins.step(labels - 1)


def test_a_files_integer_exponent_is_not_rounded(tmp_path):
    graph = "g (float16[2] x, int64[2] n) => (float16[2] y) { y = Pow(x, n) }"
    onnx.save(
        onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> {graph}'),
        path := tmp_path / "m.onnx",
    )
    x, n = eager.tensor([-1.0, -1.0]).half(), eager.tensor([2049, 2**24 + 1])
    module = eager.nn.OnnxModule(path)
    assert module(x, n).tolist() == tilegrad.inferenceModel(module)(x, n).tolist() == [-1, -1]
