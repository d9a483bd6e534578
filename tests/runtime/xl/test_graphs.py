"""Programs, graphs, tensors and their names."""

import subprocess
import sys

import numpy as np
import pytest
import torch

import tilegrad
import tilegrad.xl as xl
from runtime.xl.programs import assert_all_close, evaluate, fed, normal, spec
from tilegrad.xl import ops


def test_importing_does_not_load_pytorch():
    code = "import sys, tilegrad.xl.addons; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_the_innermost_open_graph_is_current(ir):
    assert (ir.replication_factor, ir.num_host_transfers) == (1, 1)
    with ir.create_empty_graph("inner") as graph:
        assert (xl.gcg(), xl.gir(), graph.name) == (graph, ir, "inner")
    assert xl.gcg() is ir.main_graph


def test_recording_needs_a_graph():
    with pytest.raises(ValueError, match="No graph is current") as caught:
        xl.constant(1)
    assert isinstance(caught.value, tilegrad.Error)


def test_counts_must_be_positive_integers(ir):
    with pytest.raises(ValueError, match="replication_factor must be a positive integer"):
        xl.Ir(replication=0)
    with pytest.raises(ValueError, match="num_host_transfers must be a positive integer"):
        ir.num_host_transfers = 1.5


def test_a_built_graph_takes_more_inputs_and_outputs(ir):
    graph = ir.create_graph(lambda x: -x, spec(2))
    with graph:
        extra = xl.graph_input((2,), xl.float32, "extra")
        xl.graph_output(extra)
    assert [t.name for t in graph.inputs] == ["x", "extra"]
    assert extra in graph and extra not in ir.main_graph and {graph: 1}[graph]
    outputs = ops.call(graph, fed(normal(2)), fed(normal(2, seed=1)))
    assert_all_close(evaluate(*outputs), [-normal(2), normal(2, seed=1)])


def test_a_tensor_describes_itself(ir):
    t = xl.variable(np.zeros((2, 3)), xl.float16, "t")
    assert (t.name, t.id, t.shape, t.dtype, t.meta_shape) == ("t", "t", (2, 3), xl.float16, ())
    assert t.spec == xl.TensorSpec([2, 3], xl.float16) != spec(2, 3)
    assert (t.T.shape, t.reshape((-1, 2)).shape, t.dtype.as_numpy()) == ((3, 2), (3, 2), np.float16)


def test_equality_means_the_same_tensor(ir):
    a, b = xl.constant(1.0), xl.constant(1.0)
    assert a == a and a != b and len({a, b, a}) == 2


def test_operators_broadcast_and_take_numbers_on_either_side(ir):
    def formulas(a, b):
        return [a + b, a - b, a * b, a / b, a @ b, -a, 2 + a, 2 - a, 2 * a, 2 / a, a / 2]

    a, b = normal(2, 3), normal(3)
    assert_all_close(evaluate(*formulas(fed(a), fed(b))), formulas(a, b))


def test_a_number_takes_the_dtype_of_the_tensor(ir):
    halves, integers = evaluate(fed(np.float16([1])) * 0.1, fed(np.int32([-7])) / 2)
    assert (halves.dtype, halves[0]) == (np.float16, np.float16(0.1))
    assert (integers.dtype, integers[0]) == (np.int32, -3)
    with pytest.raises(TypeError, match="mix float32 and int32"):
        xl.constant(1.0) + xl.constant(1)


def test_plus_equals_changes_the_tensor_under_every_name(ir):
    t = alias = xl.variable([1.0, 2.0])
    before = t * 1
    t += 10
    t += 100
    assert_all_close(evaluate(before, t, alias), [[1, 2], [111, 112], [111, 112]])
    with pytest.raises(ValueError, match="in place"):
        t += xl.constant(np.zeros((3, 2)))


def test_other_augmented_assignments_refuse_to_pass_for_updates(ir):
    weight = xl.variable(1.0)
    with pytest.raises(TypeError, match="Only `\\+=` works in place"):
        weight -= 1
    t = before = weight * 1
    t *= 3
    assert evaluate(t, before) == [3, 1]


def test_names_get_scopes_and_a_suffix_only_on_a_clash(ir):
    def body(x):
        with xl.name_scope("a"), xl.name_scope("b"):
            y = x @ x
        return x + x, y, y + y

    with xl.name_scope("ignored"):
        first, second = ir.create_graph(body, spec(2, 2)), ir.create_graph(body, spec(2, 2))
    for graph in (first, second):
        assert [t.name for t in graph.outputs] == ["add_out", "a/b/matmul_out", "add_out_1"]
    assert first.outputs[0].id != second.outputs[0].id


@pytest.mark.parametrize("make", [xl.variable, xl.constant])
def test_data_is_cast_or_else_narrowed(ir, make):
    made = [make(1.5), make([1]), make(np.uint64(1)), make(torch.ones(1)), make(True)]
    assert [t.dtype for t in made] == [xl.float32, xl.int32, xl.uint32, xl.float32, xl.bool]
    assert evaluate(make([2.75], xl.int64))[0].tolist() == [2]
    with pytest.raises(TypeError, match="do not fit int32"):
        make(2**40)


def test_data_is_copied(ir):
    data = np.ones(2, np.float32)
    tensors = xl.variable(data), xl.constant(data)
    data[:] = 5
    assert_all_close(evaluate(*tensors), [[1, 1], [1, 1]])


def test_constants_are_immutable(ir):
    def bump(x: xl.TensorByRef):
        x += 1

    with pytest.raises(ValueError, match="constants are immutable"):
        bump(xl.constant(1.0))
    with pytest.raises(ValueError, match="constants are immutable"):
        ops.call(ir.create_graph(bump, spec()), xl.constant(1.0))


def test_inputs_follow_the_signature_and_other_arguments_are_baked_in(ir):
    def body(a, parts, scale, *, z):
        late = xl.graph_input((), xl.float32, "late")
        return (t * scale for t in (a + parts[0], parts[1] + z + late))

    graph = ir.create_graph(body, z=spec(), scale=10, parts=[spec(), xl.constant(0.0)], a=spec())
    assert [t.name for t in graph.inputs] == ["a", "parts_0", "parts_1", "z", "late"]
    assert evaluate(*ops.call(graph, *map(fed, np.float32([1, 2, 3, 4, 5])))) == [30, 120]
    assert ir.create_graph(lambda: None).outputs == ()


def test_misuses_of_create_graph(ir):
    outer = xl.variable(1.0)
    with pytest.raises(ValueError, match="is not in the current Graph"):
        ir.create_graph(lambda x: x + outer, outer)
    with pytest.raises(ValueError, match="cannot initialise a variable tensor within a graph"):
        ir.create_graph(lambda: xl.variable(1.0))
    with pytest.raises(ValueError, match="do not match the signature"):
        ir.create_graph(lambda x: x, outer, outer)
    with pytest.raises(TypeError, match="result 1 is a float"):
        ir.create_graph(lambda x: (x, 1.0), outer)


def test_in_sequence_is_a_context_and_a_decorator(ir):
    @xl.in_sequence()
    def body(x: xl.TensorByRef):
        before = x * 1
        with xl.in_sequence(True):
            x += 1
        return before, x * 1

    t = xl.variable(1.0)
    assert evaluate(*ops.call(ir.create_graph(body, t), t), t) == [1, 2, 2]
