"""Mistakes give a clear `tilegrad.Error` and lose nothing. Sessions can be copied."""

import copy
import pickle

import numpy as np
import pytest

import tilegrad
import tilegrad.xl as xl
from runtime.xl.programs import Dense, assert_all_close, evaluate, fed, normal, spec
from tilegrad.xl import addons, ops

MISTAKES = {
    "x + None": "real numbers on the host, but got None",
    "xl.variable(x)": "no data on the host",
    "xl.variable([[1], [1, 2]])": "not a rectangular array",
    "i + 2**40": "do not fit int32",
    "i * float('inf')": "do not fit int32",
    "1 if ops.greater(x, 0) else 2": "no value until the program runs",
    "len(i[0])": "no length",
    "ops.softmax(i, 0)": "Use `ops.cast`",
    "ops.cast(x, 'real')": "not an element type",
    "x.reshape(12)": "sequence of whole numbers",
    "xl.h2d_stream((2.5,), xl.float32)": "sequence of whole numbers",
    "x[::0]": "a step other than 0",
    "ops.gather(x, [0])": "`constant` makes one",
    "ops.transpose(np.ones(2))": "`constant` makes one",
    "ops.maximum()": "at least one",
    "ops.layer_norm(x, x, x)": "for each feature",
    "ops.repeat(graph, x)": "count comes after the graph",
    "xl.transforms.autodiff(np.sin)": "create_graph",
    "xl.transforms.autodiff(graph, grads_required=graph.inputs[0])": "in lists",
    "addons.autodiff(graph)": "For a plain graph",
    "addons.Module().create_graph(x)": "must define `build`",
    "xl.Session(graph)": "Expected an Ir",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_a_mistake_is_named(ir, mistake):
    x, i = fed(normal(3, 4)), xl.variable([2, 0, 1])
    names = {"x": x, "i": i, "graph": ir.create_graph(lambda x: x * 2, x)}
    with pytest.raises(tilegrad.Error, match=MISTAKES[mistake]):
        eval(mistake, globals(), names)


def test_powers_and_their_gradient_at_zero_and_below(ir):
    x = np.array([-2, 0, 3], np.float32)
    graph = ir.create_graph(lambda x: x**2 / len(x), spec(3))
    info = xl.transforms.autodiff(graph)
    site = ops.call_with_info(graph, fed(x))
    [dx] = ops.call(info.graph, np.ones(3), inputs_dict=info.inputs_dict(site))
    assert_all_close(evaluate(site.outputs[0], dx), [x * x / 3, 2 * x / 3])


def trainer(device="cpu"):
    """A session that takes two steps a run, its stream of labels, and its variables."""
    ir = xl.Ir(replication=2)
    ir.num_host_transfers = 2
    with ir.main_graph:
        labels, table = xl.h2d_stream((2,), xl.int32), xl.constant(normal(3, 4))
        factories, forward = Dense().create_graph(spec(2, 4))
        backward = forward.autodiff(grads_required=[forward.args.w])
        weights, steps = factories.init(), xl.variable(0)

        def step(steps: xl.TensorByRef, w: xl.TensorByRef, b, table):
            steps += 1
            y = ops.host_load(labels)
            call = forward.graph, table[y], w, b
            site = ops.call_with_info(*call)
            _, dy = addons.ops.cross_entropy_with_grad(site.outputs[0], y)
            [dw] = backward.call(dy, args=backward.grad_graph_info.inputs_dict(site))
            ops.scaled_add_(w, ops.collectives.replicated_all_reduce(dw), b=-0.1)

        inputs = steps, weights.w, weights.b, table
        ops.repeat(ir.create_graph(step, *inputs), 2, *inputs)
    return xl.Session(ir, device), labels, [steps, weights.w]


def state(session, variables):
    return [session.get_tensor_data(t).tolist() for t in variables]


GOOD = np.array([0, 1, 1, 1, 0, 0, 1, 0]).reshape(2, 2, 2)


def ending_in(label):
    return np.append(GOOD.ravel()[:-1], label).reshape(GOOD.shape)


@pytest.mark.parametrize("device", ["cpu", "ipu_model"])
def test_a_failed_run_leaves_no_trace(device):
    session, labels, variables = trainer(device)
    with copy.copy(session) as undisturbed, session:
        for bad in (ending_in(2), ending_in(3), ending_in(-1), GOOD[0], GOOD * 0.5):
            with pytest.raises(tilegrad.Error, match=r"out of range|Shape mismatch|Convert it"):
                session.run({labels: bad})
            assert state(session, variables) == state(undisturbed, variables)
            for each in (session, undisturbed):
                each.run({labels: GOOD})
        assert state(session, variables) == state(undisturbed, variables)
        assert session.get_tensor_data(variables[0]) == 10


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copy_goes_on_from_the_same_values_and_shares_none(duplicate):
    session, labels, variables = original = trainer()
    with session:
        session.run({labels: GOOD})
        twin, its_labels, its_variables = duplicate(original)
        halfway = state(session, variables)
        session.run({labels: GOOD})
    assert not twin.is_attached and state(twin, its_variables) == halfway
    with twin, xl.Session(twin.ir) as recompiled:
        recompiled.write_variables_data(twin.get_tensors_data(its_variables))
        for each in (twin, recompiled):
            each.run({its_labels: GOOD})
            assert state(each, its_variables) == state(session, variables) != halfway
