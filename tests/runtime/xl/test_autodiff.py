"""Automatic gradient graphs."""

import numpy as np
import pytest
import torch

import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, evaluate, fed, normal, spec
from tilegrad.xl import ops
from tilegrad.xl.transforms.autodiff import ExpectedConnectionType, GradGraphInfo

autodiff = xl.transforms.autodiff


def described(connections):
    return [(c.fwd_tensor.name, c.connection_type.name) for c in connections]


def gradients(info, inputs, seeds):
    site = ops.call_with_info(info.forward_graph, *map(fed, inputs))
    return evaluate(*ops.call(info.graph, *map(fed, seeds), inputs_dict=info.inputs_dict(site)))


def by_pytorch(function, inputs, seed):
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    return torch.autograd.grad(function(*leaves), leaves, torch.tensor(seed))


@pytest.mark.parametrize("dtype", [xl.float32, xl.float16])
@pytest.mark.parametrize("batch", [(4,), (2, 4)])
def test_the_gradient_graph_takes_only_the_tensors_it_needs(ir, dtype, batch):
    specs = [spec(*shape, dtype=dtype) for shape in [(*batch, 3), (3, 2), (2,)]]
    graph = ir.create_graph(lambda x, w, b: x @ w + b, *specs)
    info = autodiff(graph)
    assert isinstance(info, GradGraphInfo) and info.forward_graph is graph
    assert described(info.expected_inputs) == [("add_out", "FwdGrad"), ("x", "Fwd"), ("w", "Fwd")]
    assert {c.connection_type for c in info.expected_outputs} == {ExpectedConnectionType.FwdGrad}
    assert (info.inputs, info.outputs) == ((*graph.outputs, *graph.inputs[:2]), graph.inputs)
    assert [y.spec for y in info.graph.outputs] == specs


def test_only_needed_intermediates_become_outputs_and_only_once(ir):
    graph = ir.create_graph(lambda x: ops.exp(ops.tanh(x + 1) * 2), spec(3))
    for _ in range(2):
        info = autodiff(graph)
        assert [y.name for y in graph.outputs] == ["exp_out", "tanh_out"]
    x, dy = normal(3), normal(3, seed=1)
    expected = by_pytorch(lambda x: (torch.tanh(x + 1) * 2).exp(), [x], dy)
    assert_all_close(gradients(info, [x], [dy]), expected)


def test_provided_and_required_choose_and_order_the_gradients(ir):
    graph = ir.create_graph(lambda a, b, c: (a * b, b * c, a * c), spec(), spec(), spec())
    info = autodiff(graph, graph.outputs[:0:-1], graph.inputs[::-2])
    assert gradients(info, np.float32([2, 3, 5]), np.float32([10, 100])) == [320, 50]


def test_unreached_and_integer_inputs_get_zeros(ir):
    def body(x, unused, count):
        return x * ops.cast(count, xl.float32)

    inputs = [np.float32(2), normal(3), np.int32(7)]
    info = autodiff(ir.create_graph(body, *map(fed, inputs)))
    actual = gradients(info, inputs, [np.float32(1)])
    assert_all_close(actual, [7, np.zeros(3), 0])
    assert actual[2].dtype == np.int32


def test_gradients_add_up_where_a_tensor_is_passed_on_or_returned_twice(ir):
    def body(x):
        y = x.reshape(()) * 3
        return x, y, y

    info = autodiff(ir.create_graph(body, spec()))
    assert gradients(info, [np.float32(5)], np.float32([1, 10, 100])) == [331]


def test_called_graphs_are_differentiated_at_any_depth(ir):
    layer = ir.create_graph(lambda x, w: ops.tanh(x @ w) * x, spec(2, 3), spec(3, 3))
    pair = ir.create_graph(lambda x, w: ops.call(layer, *ops.call(layer, x, w), w), *layer.inputs)
    graph = ir.create_graph(lambda x, w: ops.call(pair, x * 2, w), *layer.inputs)

    def judge(x, w):
        h = torch.tanh(x * 2 @ w) * x * 2
        return torch.tanh(h @ w) * h

    inputs, dy = [normal(2, 3), normal(3, 3)], normal(2, 3, seed=1)
    infos = autodiff(graph, return_all_grad_graphs=True)
    assert set(infos) == {layer, pair, graph}
    for info in (infos[graph], autodiff(graph), autodiff(graph, None, None, {pair: infos[pair]})):
        assert_all_close(gradients(info, inputs, [dy]), by_pytorch(judge, inputs, dy))


def test_an_unused_output_of_a_callee_sends_no_nan_back(ir):
    callee = ir.create_graph(lambda x: (x * 2, ops.sqrt(x)), spec())
    info = autodiff(ir.create_graph(lambda x: ops.call(callee, x)[0], spec()))
    assert gradients(info, [np.float32(0)], [np.float32(1)]) == [2]


def test_a_given_pair_is_used_and_must_cover_the_gradients(ir):
    callee = ir.create_graph(lambda a, b: a * b, spec(), spec())
    graph = ir.create_graph(lambda a, b: ops.call(callee, a, b), spec(), spec())
    pairs = {callee: autodiff(callee, grads_required=callee.inputs[:1])}
    info = autodiff(graph, grads_required=graph.inputs[:1], called_graphs_grad_info=pairs)
    assert [node.callee for node in info.graph._nodes] == [pairs[callee].graph]
    assert gradients(info, np.float32([2, 3]), [np.float32(1)]) == [3]
    with pytest.raises(Exception, match=r"flows through b .* `grads_required`"):
        autodiff(graph, called_graphs_grad_info=pairs)


def test_a_gradient_graph_can_be_differentiated(ir):
    first = autodiff(ir.create_graph(lambda x: ops.sin(x), spec(3)))
    second = autodiff(first.graph, grads_required=first.graph.inputs[1:])
    x, ones = normal(3), np.ones(3, np.float32)
    assert_all_close(gradients(second, [ones, x], [ones]), [-np.sin(x)])


@pytest.mark.parametrize(("kind", "share"), [("add", 1), ("mean", 0.5)])
def test_an_all_reduce_shares_the_gradient_too(ir, kind, share):
    ir.replication_factor = 2
    x = ops.host_load(stream := xl.h2d_stream((), xl.float32))
    graph = ir.create_graph(lambda x: ops.collectives.replicated_all_reduce(x * x, kind), x)
    info = autodiff(graph)
    dx = ops.call(info.graph, x * 10, inputs_dict=info.inputs_dict(ops.call_with_info(graph, x)))
    expected = np.array([2, 6]) * 40 * share
    assert_all_close(evaluate(*dx, inputs={stream: [1.0, 3.0]}), [expected])


def test_gradients_map_back_to_forward_inputs(ir):
    graph, t = ir.create_graph(lambda a, b: a * b * 3, spec(), spec()), xl.variable(5.0)
    info = autodiff(graph)
    forward = ops.call_with_info(graph, t, t)
    backward = ops.call_with_info(info.graph, 1.0, inputs_dict=info.inputs_dict(forward))
    inside = info.fwd_graph_ins_to_grad_parent_outs(backward)
    assert inside == dict(zip(graph.inputs, backward.outputs, strict=True))
    assert evaluate(info.fwd_parent_ins_to_grad_parent_outs(forward, backward)[t]) == [30]
    with pytest.raises(TypeError, match="does not match the graph that was differentiated"):
        info.inputs_dict(backward)


def test_a_call_made_before_differentiating_still_serves(ir):
    graph = ir.create_graph(lambda x: ops.exp(x) * 2, spec())
    site = ops.call_with_info(graph, xl.variable(1.0))
    info = autodiff(graph)
    dx = ops.call(info.graph, 1.0, inputs_dict=info.inputs_dict(site))
    assert len(site.outputs) == 1
    assert_all_close(evaluate(*dx), [2 * np.e])


def test_a_modifying_op_is_refused_and_no_graph_is_changed(ir):
    bad = ir.create_graph(lambda x: ops.add_(x * 2, 1), spec())
    good = ir.create_graph(lambda x: ops.exp(x) * 2, spec())
    outer = ir.create_graph(lambda x: ops.call(good, *ops.call(bad, x)), spec())
    for graph in (bad, outer):
        with pytest.raises(Exception, match="contains a modifying op"):
            autodiff(graph)
    assert [len(graph.outputs) for graph in (bad, good, outer)] == [1, 1, 1]


def test_choices_that_misfit(ir):
    graph = ir.create_graph(lambda x: -x, spec())
    with pytest.raises(ValueError, match="`grads_provided` is not a output of `fwd_graph`"):
        autodiff(graph, grads_provided=graph.inputs)
    with pytest.raises(ValueError, match="`grads_required` is not a input of `fwd_graph`"):
        autodiff(graph, grads_required=graph.outputs)
    for choice in ({"grads_provided": graph.outputs * 2}, {"grads_required": graph.inputs * 2}):
        with pytest.raises(ValueError, match="more than once"):
            autodiff(graph, **choice)
