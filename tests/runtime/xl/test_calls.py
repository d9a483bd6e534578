"""Calls and loops."""

import numpy as np
import pytest

import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, evaluate, fed, normal, spec
from tilegrad.backends import interface
from tilegrad.xl import ops


def test_only_inputs_by_reference_change_the_callers_tensor(ir):
    def bump(a, b: "xl.TensorByRef", c: list[xl.TensorByRef]):
        for t in (a, b, c[0], xl.graph_input((), xl.float32, by_ref=True)):
            t += 1
        return a

    tensors = [xl.variable(0.0) for _ in range(4)]
    (a,) = ops.call(ir.create_graph(bump, spec(), spec(), [spec()]), tensors)
    assert evaluate(a, *tensors) == [1, 0, 1, 1, 1]


def test_references_reach_through_nested_calls_and_see_each_other(ir):
    def inner(a: xl.TensorByRef, b: xl.TensorByRef):
        a += 1
        b += a

    def outer(x: xl.TensorByRef):
        ops.call(ir.create_graph(inner, x, x), x, x)

    t = xl.variable(1.0)
    ops.call(ir.create_graph(outer, t), t)
    assert evaluate(t) == [4]


def test_a_call_takes_names_and_gives_the_outputs_of_that_moment(ir):
    graph = ir.create_graph(lambda a, b: a - b, spec(), spec())
    early = ops.call(graph, xl.variable(5.0), inputs_dict={graph.inputs[1]: xl.variable(3.0)})
    with graph:
        xl.graph_output(graph.inputs[0] * 2)
    late = ops.call(graph, 7.0, 1.0)
    assert isinstance(early, tuple) and (len(early), len(late)) == (1, 2)
    assert evaluate(*early, *late) == [2, 6, 14]


def test_a_call_site_maps_tensors_both_ways(ir):
    graph, t = ir.create_graph(lambda x: (-x, x), spec()), xl.variable(1.0)
    site = ops.call_with_info(graph, t)
    assert (site.called_graph, site.inputs, len(site.outputs)) == (graph, (t,), 2)
    assert [site.graph_to_parent(y) for y in graph.outputs] == [site.outputs[0], t]
    assert [site.parent_to_graph(y) for y in (t, site.outputs[0])] == [*graph.outputs[::-1]]
    with pytest.raises(ValueError, match="neither an input nor an output"):
        site.graph_to_parent(t)


def test_calls_that_misfit(ir):
    graph, t = ir.create_graph(lambda x: x, spec()), xl.variable(1.0)
    with pytest.raises(ValueError, match="Too many inputs"):
        ops.call(graph, t, t)
    with pytest.raises(ValueError, match="Not enough inputs"):
        ops.call(graph)
    with pytest.raises(ValueError, match="specified twice"):
        ops.call(graph, t, inputs_dict={graph.inputs[0]: t})
    with pytest.raises(ValueError, match="does not match the input"):
        ops.call(graph, xl.variable([1.0]))
    with pytest.raises(ValueError, match="is not in the current Graph"):
        ops.call(graph, graph.inputs[0])
    with graph, pytest.raises(ValueError, match="would call itself"):
        ops.call(graph, graph.inputs[0])


def test_an_input_added_after_a_call_is_missed(ir):
    graph = ir.create_graph(lambda x: x, spec())
    ops.call(graph, 1.0)
    with graph:
        xl.graph_input((), xl.float32)
    with pytest.raises(ValueError, match="Not enough inputs"):
        xl.Session(ir)


@pytest.mark.parametrize("count", [0, 1, 5])
def test_repeat_carries_outputs_and_references_but_not_the_rest(ir, count):
    def body(x, w, total: xl.TensorByRef):
        w += 0.5
        total += ops.sum(x)
        return ops.tanh(x @ w)

    x, w, total = normal(2, 3), normal(3, 3), 1.0
    tensors = [fed(x), fed(w), xl.variable(total)]
    graph = ir.create_graph(body, *tensors)
    (y,) = ops.repeat(graph, count, *tensors[:2], inputs_dict={graph.inputs[2]: tensors[2]})
    for _ in range(count):
        x, total = np.tanh(x @ (w + 0.5)), total + x.sum()
    assert_all_close(evaluate(y, *tensors), [x, normal(2, 3), w, total])


def test_repeat_may_swap_what_it_carries(ir):
    graph = ir.create_graph(lambda a, b: (b, a + b), *[spec(dtype=xl.int32)] * 2)
    assert evaluate(*ops.repeat(graph, 10, xl.variable(0), xl.variable(1))) == [55, 89]


def test_a_carried_reference_is_written_back(ir):
    def body(x: xl.TensorByRef):
        x += 1
        return x * 2

    t = xl.variable(0.0)
    assert evaluate(*ops.repeat(ir.create_graph(body, t), 3, t), t) == [14, 7]


def test_a_loop_that_does_nothing_is_allowed(ir):
    t = xl.variable(1.0)
    assert ops.repeat(ir.create_graph(lambda x: None, t), 3, t) == ()
    assert evaluate(t) == [1]


def test_nested_loops_move_one_slice_per_execution(ir):
    ir.num_host_transfers, ir.replication_factor = 8, 2
    source, sink = xl.h2d_stream((3,), xl.float32), xl.d2h_stream((3,), xl.float32)

    def step(total: xl.TensorByRef):
        total += ops.collectives.replicated_all_reduce(ops.host_load(source))
        ops.host_store(sink, total)

    def epoch(total: xl.TensorByRef):
        ops.repeat(ir.create_graph(step, total), 3, total)

    total = xl.variable(np.zeros(3))
    step(total)
    ops.repeat(ir.create_graph(epoch, total), 2, total)
    step(total)
    data = normal(8, 2, 3)
    with xl.Session(ir) as session:
        stored = session.run({source: data})[sink]
    sums = data.sum(1).cumsum(0)
    assert_all_close([stored, session.get_tensor_data(total)], [np.stack([sums] * 2, 1), sums[-1]])


def test_the_graph_does_not_grow_with_the_count(monkeypatch):
    sizes = {}

    def run(count):
        def measure(stage, graph):
            sizes[count] = (
                len(list(graph.all_nodes())),
                sum(c.const_value.size for c in graph.initializers.values()),
            )

        monkeypatch.setattr(interface, "unobserved", measure)
        with xl.Ir().main_graph:
            t = xl.variable(0)
            return evaluate(*ops.repeat(xl.gir().create_graph(lambda x: x + 1, t), count, t))

    assert [run(10_000), run(50_000)] == [[10_000], [50_000]]
    assert sizes[10_000] == sizes[50_000] and max(sizes[10_000]) < 20


def test_loops_that_misfit(ir):
    t = xl.variable(1.0)
    with pytest.raises(ValueError, match="Repeat count must be >= 0"):
        ops.repeat(ir.create_graph(lambda x: x, t), -1, t)
    with pytest.raises(ValueError, match="number of inputs must be greater than or equal"):
        ops.repeat(ir.create_graph(lambda x: (x, -x), t), 2, t)
    with pytest.raises(ValueError, match="the input that it becomes"):
        ops.repeat(ir.create_graph(lambda x: x.reshape([1]), t), 2, t)
