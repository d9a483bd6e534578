"""Gradients through `repeat`, against PyTorch's through the same loop in Python."""

import numpy as np
import pytest
import torch

import tilegrad
import tilegrad.xl as xl
from runtime.xl.programs import DoublingDense, assert_all_close, evaluate, fed, normal, spec
from tilegrad.xl import addons, ops
from tilegrad.xl.transforms import autodiff


def repeated(L, body, count, *inputs):
    if L is ops:
        return ops.repeat(xl.gir().create_graph(lambda *xs: body(*xs), *inputs), count, *inputs)
    results = inputs[: len(body(*inputs))]
    for _ in range(count):
        results = body(*results, *inputs[len(results) :])
    return results


def recurrent(L, x, w, count=4):
    return repeated(L, lambda h, w: [L.tanh(h @ w)], count, x, w)[0]


def never(L, x, w):
    return recurrent(L, x, w, 0) * w


def swapped_and_repeated_outputs(L, x, w):
    def body(a, b, c):
        return (y := L.sin(b * c)), y, a

    return repeated(L, body, 3, x, w, x)[2]


def nested(L, x, w):
    return repeated(L, lambda h, w: [recurrent(L, h, w, 2) + h], 3, x, w)[0]


def with_a_counter(L, x, w):
    start = xl.constant(0) if L is ops else torch.tensor(0)
    return repeated(L, lambda i, h, w: [i + 1, L.sin(h) * w[i]], 3, start, x, w)[1]


def gradient_of(function, *inputs):
    graph = xl.gir().create_graph(lambda x, w: function(ops, x, w), *inputs[:2])
    info = autodiff(graph)
    site = ops.call_with_info(graph, *inputs[:2])
    return ops.call(info.graph, inputs[2], inputs_dict=info.inputs_dict(site))


def slope(L, x, w):
    """The gradient of a loop, to be differentiated again."""
    if L is ops:
        dx, dw = gradient_of(recurrent, x, w, x)
    else:
        dx, dw = torch.autograd.grad(recurrent(L, x * 1, w), [x, w], x, create_graph=True)
    return dx * dw


@pytest.mark.parametrize(
    "function", [recurrent, never, swapped_and_repeated_outputs, nested, with_a_counter, slope]
)
def test_a_loop_has_pytorchs_gradients(ir, function):
    x, w, dy = (normal(3, 3, seed=seed) / 2 for seed in range(3))
    leaves = [torch.tensor(a, requires_grad=True) for a in (x, w)]
    expected = torch.autograd.grad(function(torch, *leaves), leaves, torch.tensor(dy))
    assert_all_close(evaluate(*gradient_of(function, fed(x), fed(w), fed(dy))), expected)


def test_the_backward_pass_sees_what_each_pass_loaded_on_each_replica():
    ir = xl.Ir(replication=2)
    ir.num_host_transfers = 3
    with ir.main_graph:
        source = xl.h2d_stream((), xl.float32)

        def body(h):
            return [ops.collectives.replicated_all_reduce(h * ops.host_load(source))]

        def function(L, x, w):
            return repeated(L, body, 3, x)[0]

        dx, _ = gradient_of(function, *(xl.variable(1.0) for _ in range(3)))
        [found] = evaluate(dx, inputs={source: [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]})
    assert found[0].tolist() == [2 * 11 * 7 * 1, 2 * 11 * 7 * 2]


def test_a_loop_uses_the_hand_written_gradient_of_its_body(ir):
    factories, body = DoublingDense().create_graph(spec(3, 2))
    pairs = {body.graph: body.autodiff().grad_graph_info}
    graph = ir.create_graph(lambda *xs: ops.repeat(body.graph, 2, *xs), *body.graph.inputs)
    with pytest.raises(tilegrad.Error, match="unsafe to autodiff"):
        autodiff(graph)
    info = addons.autodiff(addons.GraphWithNamedArgs(graph), None, None, pairs).grad_graph_info
    weights, dy, w = factories.init(), normal(3, 2, seed=1), normal(2, 2)
    site = ops.call_with_info(graph, fed(normal(3, 2)), weights.w, weights.b)
    dx, _, db = evaluate(*ops.call(info.graph, fed(dy), inputs_dict=info.inputs_dict(site)))
    assert_all_close([dx, db], [4 * dy @ w.T @ w.T, np.sum(2 * dy + 4 * dy @ w.T, 0)])


def test_a_body_can_be_repeated_again_once_it_is_differentiated(ir):
    body = ir.create_graph(lambda x: ops.exp(x) * x, spec())
    autodiff(ir.create_graph(lambda x: ops.repeat(body, 2, x), spec()))
    assert len(body.outputs) > len(body.inputs)
    assert_all_close(evaluate(*ops.repeat(body, 2, xl.variable(1.0))), [np.e ** (np.e + 1)])
