"""Each operation against PyTorch, for its value and its gradient."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, evaluate, fed, normal
from tilegrad.xl import addons, ops

M, V, CUBE = (3, 4), (4,), (2, 3, 4)
ROWS = np.array([[2, 0], [2, 1]])


def same(formula, *shapes):
    """For a formula that reads alike in both, given `ops` or `torch`."""
    return lambda *xs: formula(ops, *xs), lambda *xs: formula(torch, *xs), *shapes


def plain(name, *shapes):
    return getattr(ops, name), getattr(torch, name), *shapes


CASES = {
    **{
        name: plain(name, M)
        for name in ["abs", "ceil", "cos", "exp", "floor", "relu", "sign", "sin", "tanh"]
    },
    **{name: plain(name, M, V) for name in ["add", "sub", "mul", "div", "maximum", "matmul"]},
    **{name: plain(name, M) for name in ["sum", "mean", "max", "min", "prod", "flatten"]},
    "log": same(lambda m, x: m.log(x * x + 1), M),
    "sqrt": same(lambda m, x: m.sqrt(x * x + 1), M),
    "pow": same(lambda m, x, y: m.pow(x * x + 1, y), M, V),
    "detach": same(lambda m, x: x.detach() * x, M),
    "negate": (ops.negate, torch.neg, M),
    "gelu": (ops.gelu, lambda x: F.gelu(x, approximate="tanh"), M),
    "swish": (ops.swish, F.silu, M),
    "softmax": same(lambda m, x: m.softmax(x, -2), CUBE),
    "sum-axes": same(lambda m, x: m.sum(x, [0, -1], True), CUBE),
    "mean-axis": same(lambda m, x: m.mean(x, 1), CUBE),
    "max-axis": (lambda x: ops.max(x, axis=1, keepdims=True), lambda x: x.amax(1, True), CUBE),
    "argmax": (lambda x: ops.argmax(x, dim=1), lambda x: x.argmax(1).int(), M),
    "argmin": (lambda x: ops.argmin(x, keepdim=True), lambda x: x.argmin(0, True).int(), M),
    "cast": (lambda x: ops.cast(x, xl.float64), torch.Tensor.double, M),
    "matmul-batched": plain("matmul", CUBE, (4, 5)),
    "greater": plain("greater", M, V),
    "equal": (lambda x: ops.equal(ops.sign(x), 1), lambda x: x > 0, M),
    "where": same(lambda m, x, y: m.where(m.greater(x, y), x, y * 2), M, V),
    "logical_and": same(lambda m, x, y: m.logical_and(m.greater(x, 0), m.greater(y, 0)), M, V),
    "logical_or": same(lambda m, x, y: m.logical_or(m.greater(x, 0), m.greater(y, 0)), M, V),
    "logical_not": same(lambda m, x: m.logical_not(m.greater(x, 0)), M),
    "reshape": same(lambda m, x: m.reshape(x, (-1, 2)), M),
    "transpose": (ops.transpose, lambda x: x.permute(2, 1, 0), CUBE),
    "transpose-given": (lambda x: x.transpose((1, 2, 0)), lambda x: x.permute(1, 2, 0), CUBE),
    "concat": same(lambda m, x, y: m.concat([x, y, x], 1), M, (3, 2)),
    "split": (lambda x: ops.split(x, np.int64(3))[1], lambda x: x[1:2], M),
    "split-sizes": same(lambda m, x: m.split(x, [1, 3], 1)[1], M),
    "slice": (lambda x: ops.slice(x, [1, 0], [3, -1], axis=[2, 1]), lambda x: x[:, :-1, 1:3], CUBE),
    "slice-rows": (lambda x: ops.slice(x, start=np.int64(1)), lambda x: x[1:], M),
    "slice-backwards": (lambda x: x[::-1, -2::-2], lambda x: x.flip(0, 1)[:, 1::2], M),
    "slice-subscript": same(lambda m, x: x[-1, None, ..., 1::2], CUBE),
    "gather": (lambda x: ops.gather(x, xl.constant(ROWS), axis=1), lambda x: x[:, ROWS], M),
    "gather-subscript": (lambda x: x[xl.constant(ROWS, xl.uint32)], lambda x: x[ROWS], M),
    "scaled_add": (lambda x, y: ops.scaled_add(x, y, 2, -0.5), lambda x, y: 2 * x - y / 2, M, M),
    "layer_norm": (ops.layer_norm, lambda x, w, b: F.layer_norm(x, V, w, b), M, V, V),
    "conv": (
        lambda x, w: ops.conv(x, w, stride=(2, 1), padding=(1, 0, 2, 1), dilation=(1, 2), groups=2),
        lambda x, w: F.conv2d(F.pad(x, (0, 1, 1, 2)), w, None, (2, 1), 0, (1, 2), 2),
        (2, 4, 5, 6),
        (6, 2, 3, 2),
    ),
}


def test_every_operation_has_a_row_or_a_test_elsewhere():
    elsewhere = "add_ scaled_add_ call call_with_info CallSiteInfo repeat host_load host_store"
    elsewhere += " average_pool max_pool dropout split_random_seed init"  # in test_phases.py
    elsewhere += " ipu_copy remote_load remote_store"
    rows = {name.partition("-")[0] for name in CASES}
    assert set(ops.__all__) - rows == {*elsewhere.split(), "collectives", "var_updates"}


@pytest.mark.parametrize("name", CASES)
def test_value_and_gradient_match_pytorch(ir, name):
    ours, theirs, *shapes = CASES[name]
    arrays = [normal(*shape, seed=i) for i, shape in enumerate(shapes)]
    leaves = [torch.tensor(array, requires_grad=True) for array in arrays]
    y, tensors = theirs(*leaves), list(map(fed, arrays))
    dy = normal(*y.shape, seed=9).astype(y.detach().numpy().dtype)
    if y.requires_grad:
        y.backward(torch.tensor(dy))
    graph = ir.create_graph(lambda *xs: ours(*xs), *tensors)
    info = xl.transforms.autodiff(graph)
    site = ops.call_with_info(graph, *tensors)
    gradients = ops.call(info.graph, fed(dy), inputs_dict=info.inputs_dict(site))
    actual = evaluate(site.outputs[0], *gradients)
    assert actual[0].dtype == dy.dtype
    assert_all_close(actual, [y, *(x * 0 if x.grad is None else x.grad for x in leaves)])


@pytest.mark.parametrize("dtype", ["i1", "i2", "i4", "i8", "u1", "u2", "u4", "f2", "f8"])
def test_arithmetic_keeps_every_dtype(ir, dtype):
    a = np.array([[1, 2], [3, 4]], dtype)
    t = fed(a)
    formulas = [t * 3 - t + 1, t * 2 / 2, t @ t, ops.sum(t, 0), ops.max(t), t[1], t.T]
    formulas += [ops.where(ops.greater(t, 2), t, 0), ops.maximum(t, t.T), ops.add_(t, 1)]
    expected = [a * 2 + 1, a, a @ a, a.sum(0), 4, a[1], a.T, a * (a > 2), np.maximum(a, a.T), a + 1]
    actual = evaluate(*formulas)
    assert {y.dtype for y in actual} == {a.dtype}
    assert_all_close(actual, expected, tolerance=0)


def test_uint64_has_no_wider_type_to_fall_back_on(ir):
    t = fed(np.uint64([2**63, 1]))
    assert evaluate(t + t[1])[0].tolist() == [2**63 + 1, 2]
    with pytest.raises(RuntimeError, match="ReduceMax on uint64"):
        evaluate(ops.max(t))


def test_summing_booleans_counts_them(ir):
    assert evaluate(ops.sum(fed([True, False, True]))) == [2]


def test_bad_operands_are_refused_when_recorded(ir):
    t = fed(normal(3, 4))
    for misuse, error, phrase in [
        (lambda: t @ t, RuntimeError, "cannot be multiplied"),
        (lambda: t.reshape((5, -1)), RuntimeError, "invalid for input of size 12"),
        (lambda: t[3], IndexError, "out of bounds"),
        (lambda: t[0, 0, 0], IndexError, "Too many indices"),
        (lambda: t[[0, 1]], TypeError, "ops.gather"),
        (lambda: t[t], TypeError, "Indices must be integers"),
        (lambda: ops.split(t, 2), ValueError, "equal parts"),
        (lambda: ops.relu(normal(3)), TypeError, "Expected a Tensor"),
    ]:
        with pytest.raises(error, match=phrase):
            misuse()


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("ignored", [None, 1])
def test_cross_entropy_scales_the_gradient_and_not_the_loss(ir, reduction, ignored):
    x, labels = torch.tensor(normal(2, 3, 4), requires_grad=True), np.array([[0, 1, 3], [2, 1, 0]])
    skipped = -100 if ignored is None else ignored
    loss = F.cross_entropy(x.mT, torch.tensor(labels), ignore_index=skipped, reduction=reduction)
    (loss.sum() * 8).backward()
    operands = xl.variable(x), xl.variable(labels, xl.uint32)
    for scaling in (8, xl.variable(8.0)):
        results = addons.ops.cross_entropy_with_grad(*operands, scaling, ignored, reduction)
        assert_all_close(evaluate(*results), [loss, x.grad])
